"""From the photo folders on the command line to the labs of one run."""

import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from fedleaf_client.data import near_misses, split
from fedleaf_client.data.dataset import Dataset, grouped, lab_name, read_dataset
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_common.config.ensemble_spec import EnsembleSpec, spec_for
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.updates import MAX_LABS
from fedleaf_simulations import partition, sampling
from fedleaf_simulations.run_folder import Earlier

Resplit = Callable[[Dataset], Dataset]


def read_labs(sites: Sequence[Path], settings: Settings, progress: Progress) -> list[Dataset]:
    """The labs in name order, with their photos split."""
    return make_labs(read_sites(sites, settings, progress), settings, split.split)


def read_sites(
    sites: Sequence[Path], settings: Settings, progress: Progress, classes: Set[str] = frozenset()
) -> list[Dataset]:
    """Each folder's photos as they are filed, with the copies among all of them found."""
    count = len(sites) * settings.labs_per_site
    if settings.masking and count < 2:
        raise FedleafError("One lab has nobody to mask its values with. Add a lab, or leave out --masking.")
    if count > MAX_LABS:
        raise FedleafError(f"A run takes at most {MAX_LABS} labs. Give fewer folders, or lower --labs-per-site.")
    read = [read_dataset(site, progress, classes=classes) for site in sites]
    _require_distinct_names([site.root for site in read])
    read = partition.of_crops(read, settings.crops) if settings.crops else read
    return grouped(read)


def make_labs(read: Sequence[Dataset], settings: Settings, resplit: Resplit) -> list[Dataset]:
    misses = near_misses.between(read)
    named = (replace(site, name_notes=tuple(misses[site.name])) for site in read)
    labs = [lab for site in named for lab in partition.deal(resplit(partition.drawn(site, settings)), settings)]
    return sorted(labs, key=lambda lab: lab.name)


def specs_for(
    labs: Sequence[Dataset], settings: Settings, given: Recipe | None, earlier: Earlier | None
) -> tuple[Recipe, dict[str, EnsembleSpec]]:
    """The federation's recipe, and each lab's ensemble. A lab takes the `given`, its earlier or its own recipe."""

    def recipe_of(lab: Dataset) -> Recipe:
        if earlier and (lab.name in earlier.own or not (earlier.own and lab.recipe)):
            return earlier.own.get(lab.name, earlier.recipe)
        return checked_recipe(lab.recipe or "default")

    recipes = {lab.name: given or recipe_of(lab) for lab in labs}
    common, first = settings.common, recipes[labs[0].name]
    if common and common.casefold() == "none":
        federation = None
    elif common:
        federation = checked_recipe(common)
    elif earlier and earlier.own and not given:
        federation = earlier.recipe
    else:
        federation = checked_recipe("default") if len(set(recipes.values())) > 1 else first
    specs = {lab: spec_for(recipe, federation) for lab, recipe in recipes.items()}
    return federation or first, specs


def require_sharing(specs: Mapping[str, EnsembleSpec], min_labs: int) -> None:
    held = (item for spec in specs.values() for item in spec.backbones.items())
    by_cut = Counter((name, m.size, m.tail_stages, m.whole, m.max_weights) for name, m in held if m.tail_stages)
    if len(specs) > 1 and max(by_cut.values(), default=0) < min_labs:
        raise FedleafError(
            f"Nothing would be shared: no backbone is trained by {min_labs} of these labs. "
            "Give them common members with --common default, or simulate each lab by itself."
        )


def require_turns(labs: Sequence[str], settings: Settings, min_labs: int) -> None:
    if (each := len(sampling.sampled(labs, settings, min_labs, 1))) * settings.rounds < len(labs):
        raise FedleafError(
            f"With {each} of {len(labs)} labs in a round, some would never train. Raise --share or --rounds."
        )


def partners(labs: Sequence[Dataset]) -> dict[str, list[str]]:
    """For each lab, the others that have a class in common with it."""
    keys = {lab.name: {leaf_class.key for leaf_class in lab.classes} for lab in labs}
    return {name: [other for other in keys if other != name and own & keys[other]] for name, own in keys.items()}


def overview(labs: Sequence[Dataset]) -> list[str]:
    lines, shared = [], partners(labs)
    for lab in labs:
        crops = ", ".join(sorted({leaf_class.crop for leaf_class in lab.classes}))
        sizes = f"{len(lab.on('train'))} train, {len(lab.on('validation'))} validation, {len(lab.on('test'))} test"
        common = f"classes in common with {', '.join(shared[lab.name])}" if shared[lab.name] else "no class in common"
        labels = textwrap.shorten(", ".join(leaf_class.label for leaf_class in lab.classes), 100, placeholder=" ...")
        lines += [f"{lab.name}: crop {crops}; {sizes}; {common}", f"  {len(lab.classes)} classes: {labels}"]
        lines += [f"  {note}" for note in (*lab.remarks, *(f"Check the names: {line}" for line in lab.name_notes))]
    guessed = [lab.name for lab in labs if shared[lab.name] and any(c.crop == UNSPECIFIED for c in lab.classes)]
    if guessed:
        lines += [
            f'Labs without a crop count as one: {", ".join(guessed)}. If they differ, put crop = "..." in lab.toml.'
        ]
    return lines


def _require_distinct_names(sites: Sequence[Path]) -> None:
    seen: dict[str, Path] = {}
    for site in sites:
        name = lab_name(site)
        if name.casefold() in seen:
            raise FedleafError(
                f"Two labs would be named {name}: {seen[name.casefold()]} and {site}. "
                "A lab is named after its folder, so rename one, or give it only once."
            )
        seen[name.casefold()] = site
