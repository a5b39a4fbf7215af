"""From the photo folders on the command line to the labs of one run."""

import textwrap
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

from fedleaf_client.photos import split
from fedleaf_client.photos.collection import Collection, lab_name, read_collection
from fedleaf_client.photos.naming import UNSPECIFIED
from fedleaf_common.config import Recipe, Settings, load_recipe, locate_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.updates import MAX_LABS


def read_labs(
    sites: Sequence[Path], settings: Settings, trained_before: Set[str], progress: Progress
) -> tuple[list[Collection], set[str]]:
    """The labs in name order with their photos split, and the digests of all that the backbones will have seen."""
    labs_per_site = settings.labs_per_site
    if settings.masking and len(sites) * labs_per_site < 2:
        raise FedleafError("One lab has nobody to mask its values with. Add a lab, or leave out --masking.")
    if len(sites) * labs_per_site > MAX_LABS:
        raise FedleafError(f"A run takes at most {MAX_LABS} labs. Give fewer folders, or lower --labs-per-site.")
    _require_distinct_names(sites)
    labs = [lab for site in sites for lab in split.deal(split.split(read_collection(site, progress)), labs_per_site)]
    labs = [replace(lab, keeps_validation=settings.epsilon is not None) for lab in labs]
    return split.separate(sorted(labs, key=lambda lab: lab.name), trained_before)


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
