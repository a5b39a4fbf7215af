"""Labs that take no part in a run, and on whose photos its models are tested."""

from collections.abc import Collection, Sequence, Set
from dataclasses import replace
from pathlib import Path

from fedleaf_client.data.dataset import Dataset, lab_name
from fedleaf_client.data.other_labs import crops_of
from fedleaf_common.config.experiment import Experiment
from fedleaf_common.errors import FedleafError
from fedleaf_simulations import partition


def set_apart(sites: Sequence[Dataset], names: Collection[str]) -> tuple[list[Dataset], list[Dataset]]:
    """The folders that take part, and those that `names` hold out. A name may be given as the folder's path."""
    by_name = {name.casefold(): site.name for site in sites for name in (lab_name(site.root), site.name)}
    held = set()
    for name in names:
        found = by_name.get(lab_name(Path(name)).casefold())
        if found is None:
            raise FedleafError(
                f"--hold-out names {name}, which is not among the folders: {', '.join(site.name for site in sites)}. "
                "Name one of them, or give its folder too."
            )
        held.add(found)
    if len(held) == len(sites):
        raise FedleafError("--hold-out leaves no lab to train. Add a folder, or hold out fewer.")
    return [site for site in sites if site.name not in held], [site for site in sites if site.name in held]


def for_testing(site: Dataset, labs: Sequence[Dataset], trained: Set[str], experiment: Experiment) -> Dataset:
    """A held-out folder with only its photos to test on: its test side, or all its photos if it has none.

    Those of other crops than the `labs`' are left out, and so are copies of photos that they validate on or that are
    `trained` on, now or in an earlier run.
    """
    crops = crops_of([leaf_class for lab in labs for leaf_class in lab.classes])
    labels = {label for label, leaf_class in enumerate(site.classes) if crops_of([leaf_class]) <= crops}
    if not labels:
        raise FedleafError(
            f"No lab that takes part has the crop of {site.name}, so no model can be tested on it. "
            "Hold out another lab, or give its crop in lab.toml as the others spell it."
        )
    seen = {photo.group for lab in labs for photo in lab.photos if photo.side != "test"}
    seen |= {photo.group for photo in site.photos if photo.digest in trained}
    if 2 * sum(photo.group in seen for photo in site.on("train")) > len(site.on("train")):
        raise FedleafError(
            f"{site.name} cannot be held out: most of its photos are trained on, by another lab or in the --from run. "
            "Hold out a lab that has photos of its own and has never taken part."
        )
    drawn = partition.drawn(site, experiment) if experiment.test_per_class else site
    offered = [photo for photo in drawn.on("test") or drawn.photos if photo.label in labels]
    photos = tuple(replace(photo, side="test") for photo in offered if photo.group not in seen)
    if not photos:
        raise FedleafError(f"{site.name} has no test photo that the other labs have not seen. Hold out another lab.")
    tested = replace(site, photos=photos)
    note = f"Photos of which a copy is trained or validated on are not scored ({len(offered) - len(photos)})."
    return tested.noting(note) if len(photos) < len(offered) else tested
