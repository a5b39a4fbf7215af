"""From the photo folders on the command line to the labs of one run."""

import textwrap
from collections.abc import Sequence, Set
from pathlib import Path

from fedleaf_client.photos import split
from fedleaf_client.photos.collection import Collection, lab_name, read_collection
from fedleaf_client.photos.naming import UNSPECIFIED
from fedleaf_common.config import Recipe, Settings, load_recipe, locate_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.updates import MAX_LABS


def read_labs(
    sites: Sequence[Path], labs_per_site: int, trained_before: Set[str], progress: Progress
) -> tuple[list[Collection], set[str]]:
    """The labs in name order with their photos split, and the digests of all photos that the backbones will have seen.

    No lab validates or tests on a file that any lab trains on, in this run or in one that it continues.
    """
    if len(sites) * labs_per_site > MAX_LABS:
        raise FedleafError(f"A run takes at most {MAX_LABS} labs. Give fewer folders, or lower --labs-per-site.")
    _require_distinct_names(sites)
    labs = [lab for site in sites for lab in split.deal(split.split(read_collection(site, progress)), labs_per_site)]
    known = {photo.digest for lab in labs for photo in lab.on("train")} | set(trained_before)
    labs = [split.retire(lab, known) for lab in sorted(labs, key=lambda lab: lab.name)]
    trained = known | _spent(labs)
    labs = [split.keep_out(lab, "test", trained, "also trained on") for lab in labs]
    used = trained | {photo.digest for lab in labs for photo in lab.on("test")}
    labs = [
        lab if split.spends_validation(lab) else split.keep_out(lab, "validation", used, "also trained or tested on")
        for lab in labs
    ]
    return labs, trained | _spent(labs)


def shared_recipe(labs: Sequence[Collection], settings: Settings, earlier: Recipe | None) -> Recipe:
    """The recipe that the settings give, or else the earlier run's, or else the one on which the labs agree."""
    if settings.recipe:
        return load_recipe(settings.recipe)
    if earlier:
        return earlier
    recipes = {load_recipe(locate_recipe(lab.recipe or "default", lab.root)): lab.name for lab in labs}
    if len(recipes) > 1:
        raise FedleafError(
            f"The labs {' and '.join(recipes.values())} ask for different recipes, and a run has one. "
            "Choose it with --recipe."
        )
    return next(iter(recipes))


def partners(labs: Sequence[Collection]) -> dict[str, list[str]]:
    """For each lab, the others that have a class in common with it."""
    keys = {lab.name: {leaf_class.key for leaf_class in lab.classes} for lab in labs}
    return {name: [other for other in keys if other != name and own & keys[other]] for name, own in keys.items()}


def overview(labs: Sequence[Collection]) -> list[str]:
    lines, shared = [], partners(labs)
    for lab in labs:
        crops = ", ".join(sorted({leaf_class.crop for leaf_class in lab.classes}))
        sizes = f"{len(lab.on('train'))} train, {len(lab.on('validation'))} validation, {len(lab.on('test'))} test"
        common = f"classes in common with {', '.join(shared[lab.name])}" if shared[lab.name] else "no class in common"
        labels = textwrap.shorten(", ".join(leaf_class.label for leaf_class in lab.classes), 100, placeholder=" ...")
        lines += [f"{lab.name}: crop {crops}; {sizes}; {common}", f"  {len(lab.classes)} classes: {labels}"]
        lines += [f"  {note}" for note in lab.notes]
    guessed = [lab.name for lab in labs if shared[lab.name] and any(c.crop == UNSPECIFIED for c in lab.classes)]
    if guessed:
        lines += [
            f'Labs without a crop count as one: {", ".join(guessed)}. If they differ, put crop = "..." in lab.toml.'
        ]
    return lines


def _spent(labs: Sequence[Collection]) -> set[str]:
    return {photo.digest for lab in labs if split.spends_validation(lab) for photo in lab.on("validation")}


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
