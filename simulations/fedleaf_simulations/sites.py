"""From the photo folders on the command line to the labs of one run."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from fedleaf_client.data import near_misses, split
from fedleaf_client.data.dataset import Dataset, grouped, lab_name, read_dataset
from fedleaf_client.data.labels.file_index import some
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_common.config.ensemble_spec import EnsembleSpec, spec_for
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.updates import MAX_LABS
from fedleaf_simulations import hold_out, partition, sampling
from fedleaf_simulations.run_folder import Earlier, Manifest

Resplit = Callable[[Dataset], Dataset]


def read_labs(sites: Sequence[Path], settings: Settings, progress: Progress) -> list[Dataset]:
    """The labs that take part in name order, with their photos split."""
    taking_part, _ = hold_out.set_apart(read_sites(sites, settings, progress), settings.hold_out)
    return make_labs(taking_part, settings, split.split)


def read_sites(
    sites: Sequence[Path], settings: Settings, progress: Progress, classes: Set[str] = frozenset()
) -> list[Dataset]:
    """Each folder's photos as they are filed, with the copies among all of them found."""
    count = (len(sites) - len(settings.hold_out)) * settings.labs_per_site
    if settings.masking and count == 1:
        raise FedleafError("One lab has nobody to mask its values with. Add a lab, or leave out --masking.")
    if count > MAX_LABS:
        raise FedleafError(f"A run takes at most {MAX_LABS} labs. Give fewer folders, or lower --labs-per-site.")
    read = [read_dataset(site, progress, classes=classes) for site in sites]
    _require_distinct_names([site.root for site in read])
    read = partition.of_crops(read, settings.crops) if settings.crops else read
    return grouped(read)


def make_labs(read: Sequence[Dataset], settings: Settings, resplit: Resplit) -> list[Dataset]:
    """The labs in name order: each folder's photos are split by `resplit`, and then dealt to its labs."""
    misses = near_misses.between(read)
    named = (replace(site, name_notes=tuple(misses[site.name])) for site in read)
    labs = [lab for site in named for lab in partition.deal(resplit(partition.drawn(site, settings)), settings)]
    return sorted(labs, key=lambda lab: lab.name)


def specs_for(
    labs: Sequence[Dataset],
    settings: Settings,
    given: Recipe | None,
    earlier: Earlier | None,
    begun: Manifest | None,
    usual: str,
) -> tuple[Recipe, dict[str, EnsembleSpec]]:
    """The federation's recipe, and each lab's ensemble.

    A lab takes the first that there is of: the `given` recipe, the one it had in the `earlier` run, the one in its
    lab.toml, the one with which this run has `begun`, and the `usual` one.
    """

    def recipe_of(lab: Dataset) -> Recipe:
        if earlier and (lab.name in earlier.own or not (earlier.own and lab.recipe)):
            recipe = earlier.own.get(lab.name, earlier.recipe)
        elif lab.recipe:
            return checked_recipe(lab.recipe)
        else:
            recipe = checked_recipe(usual)
        return begun.own.get(lab.name, begun.recipe) if begun else recipe

    recipes = {lab.name: given or recipe_of(lab) for lab in labs}
    first = recipes[labs[0].name]
    if settings.common and settings.common.casefold() == "none":
        federation = None
    elif settings.common:
        federation = checked_recipe(settings.common)
    elif earlier and earlier.own and not given:
        federation = earlier.recipe
    elif len(set(recipes.values())) > 1:
        federation = begun.recipe if begun else checked_recipe(usual)
    else:
        federation = first
    specs = {lab: spec_for(recipe, federation) for lab, recipe in recipes.items()}
    return federation or first, specs


def require_sharing(specs: Mapping[str, EnsembleSpec], settings: Settings, min_labs: int) -> None:
    """Refuse a run in which no backbone is cut alike, and so can be averaged, in `min_labs` labs."""
    is_private = bool(settings.epsilon or settings.local_heads)
    if is_private and all(len(spec.solved) == len(spec.backbones) for spec in specs.values()):
        raise FedleafError(
            "Nothing would be shared: with --epsilon or --local-heads, labs keep solved members to themselves. "
            "Give --recipe tuned, or another with a member that trains."
        )
    by_cut = Counter(
        (name, member.size, member.tail_stages, member.whole, member.max_weights, member.joined)
        for spec in specs.values()
        for name, member in spec.backbones.items()
        if member.tail_stages or member.solved
    )
    if len(specs) > 1 and max(by_cut.values(), default=0) < min_labs:
        raise FedleafError(
            f"Nothing would be shared: no backbone is trained by {min_labs} of these labs. "
            "Give them common members with --common default, or simulate each lab by itself."
        )


def require_turns(labs: Sequence[str], settings: Settings, min_labs: int) -> None:
    """Refuse a run with too few rounds for every lab to be sampled."""
    each = len(sampling.sampled(labs, settings, min_labs, 1))
    if each * settings.rounds < len(labs):
        raise FedleafError(
            f"With {each} of {len(labs)} labs in a round, some would never train. Raise --share or --rounds."
        )


def partners(labs: Sequence[Dataset]) -> dict[str, list[str]]:
    """For each lab, the others that have a class in common with it."""
    keys = {lab.name: {leaf_class.key for leaf_class in lab.classes} for lab in labs}
    return {name: [other for other in keys if other != name and own & keys[other]] for name, own in keys.items()}


def show_overview(labs: Sequence[Dataset], held_out: Sequence[Dataset], progress: Progress) -> None:
    """Log the overview, with the things to check as warnings."""
    for line, is_warning in (*overview(labs), *_held_out_overview(held_out, labs)):
        if is_warning:
            progress.warn(line)
        else:
            progress.note(line)


def overview(labs: Sequence[Dataset]) -> Iterator[tuple[str, bool]]:
    """The lines with which a run starts, each with whether it is a warning: the labs' photos, classes and partners."""
    shared = partners(labs)
    for lab in labs:
        named = sorted({leaf_class.crop for leaf_class in lab.classes} - {UNSPECIFIED})
        crops = f"crop {', '.join(named)}" if named else "no crop named"
        sizes = f"{len(lab.on('train'))} train, {len(lab.on('validation'))} validation, {len(lab.on('test'))} test"
        common = f"classes in common with {', '.join(shared[lab.name])}" if shared[lab.name] else "no class in common"
        labels = textwrap.shorten(", ".join(leaf_class.label for leaf_class in lab.classes), 100, placeholder=" ...")
        remarks = [*lab.remarks, *(f"Check the names: {line}" for line in lab.name_notes)]
        # The remarks do not name their lab, so the line that does goes wherever they go.
        yield f"{lab.name}: {crops}; {sizes}; {common}", bool(remarks)
        yield f"  {len(lab.classes)} classes: {labels}", False
        for remark in remarks:
            yield f"  {remark}", True
    guessed = ", ".join(
        lab.name
        for lab in labs
        if shared[lab.name] and any(leaf_class.crop == UNSPECIFIED for leaf_class in lab.classes)
    )
    if guessed:
        yield f'Labs without a crop count as one: {guessed}. If they differ, put crop = "..." in lab.toml.', True


def _held_out_overview(held_out: Sequence[Dataset], labs: Sequence[Dataset]) -> Iterator[tuple[str, bool]]:
    trained = {lab.classes[photo.label].key for lab in labs for photo in lab.on("train")} if held_out else set()
    for lab in held_out:
        classes = [lab.classes[label] for label in sorted({photo.label for photo in lab.photos})]
        remarks = lab.remarks
        if unknown := [leaf_class.label for leaf_class in classes if leaf_class.key not in trained]:
            remarks.append(f"No other lab has {some(unknown)} under that name, so those photos count as wrong.")
        yield f"{lab.name}: takes no part; {len(lab.photos)} test", bool(remarks)
        for remark in remarks:
            yield f"  {remark}", True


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
