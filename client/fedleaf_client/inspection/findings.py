"""`fedleaf inspect`: what a lab's photos are, and what in them would mislead training."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedleaf_client.data import near_misses, split
from fedleaf_client.data.dataset import Dataset, Photo, collect, grouped, training_problem
from fedleaf_client.data.labels import folders
from fedleaf_client.data.labels.file_index import Side
from fedleaf_client.data.labels.layout import read_layout
from fedleaf_client.inspection.background import check_background
from fedleaf_common.classes.class_list import AgreedClass
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.results import Background
from fedleaf_common.storage.files import Record, Stored

TINY_SIDE = 100
_DARK = 50
_BLURRED = 0.42


class SkippedFile(Record):
    """A file that is not used, and why."""

    path: str
    reason: str


class Findings(Stored):
    """What an inspection found.

    Paths start at the lab's folder. `sides` counts each class's photos as a run of this lab would split them.

    `conflicts` are the `duplicates` that are filed under several classes. `imbalance` is the largest class over the
    smallest that has photos. `reading` says where the labels came from.
    `problem` says why the lab cannot train, if it cannot.
    """

    lab: str
    crops: list[str]
    classes: dict[str, int]
    sides: dict[str, dict[Side, int]]
    imbalance: float
    plots: int
    skipped: list[SkippedFile]
    duplicates: list[list[str]]
    conflicts: list[list[str]]
    dark: list[str]
    blurred: list[str]
    tiny: list[str]
    background: Background | None
    names: list[str]
    reading: list[str]
    notes: list[str]
    problem: str | None


@dataclass(frozen=True)
class Inspection:
    """The findings, and the photos that they speak of."""

    findings: Findings
    dataset: Dataset


def inspect(path: Path, crop: str | None, agreed: Sequence[AgreedClass], progress: Progress) -> Inspection:
    """Read a lab's photos and check them. `agreed` are the federation's published classes, if it has any."""
    source, file_index = read_layout(path)
    read = collect(source, file_index, progress, crop=crop)
    problem = training_problem(read, source)
    if not read.photos and not read.skipped:
        raise FedleafError(problem)
    seen = [photo.look for photo in read.photos if photo.look is not None]
    light, sharpness, sides = (
        np.array([look[name] for look in seen]) for name in ("light", "sharpness", "shorter_side")
    )
    (dataset,) = grouped([read])
    (drawn,), _ = split.separate([split.split(dataset)], set())

    def paths(photos: Sequence[Photo]) -> list[str]:
        return sorted(folders.shown(photo.path, dataset.root) for photo in photos)

    def flagged(flags: np.ndarray) -> list[str]:
        return paths([read.photos[index] for index in np.flatnonzero(flags)])

    copies = _copies(dataset.photos)
    counts = Counter(p.label for p in dataset.photos)
    placed = Counter((p.label, p.side) for p in drawn.photos)
    findings = Findings(
        lab=dataset.name,
        crops=sorted({leaf_class.crop for leaf_class in dataset.classes}),
        classes={c.label: counts[i] for i, c in enumerate(dataset.classes)},
        sides={
            c.label: {"train": placed[i, "train"], "validation": placed[i, "validation"], "test": placed[i, "test"]}
            for i, c in enumerate(dataset.classes)
        },
        imbalance=max(counts.values(), default=1) / min(counts.values(), default=1),
        plots=len({photo.plot for photo in dataset.photos if photo.plot}),
        skipped=[SkippedFile(path=folders.shown(s.path, dataset.root), reason=s.reason) for s in dataset.skipped],
        duplicates=sorted(map(paths, copies)),
        conflicts=sorted(paths(same) for same in copies if len({photo.label for photo in same}) > 1),
        dark=flagged(light < _DARK),
        blurred=flagged((sharpness < _BLURRED) & (sides >= TINY_SIDE) & (light >= _DARK)),
        tiny=flagged(sides < TINY_SIDE),
        background=check_background(dataset.photos),
        names=[*near_misses.within(dataset), *near_misses.against(dataset, agreed)],
        reading=list(read.reading),
        notes=list(drawn.notes),
        problem=problem,
    )
    return Inspection(findings, dataset)


def _copies(photos: Sequence[Photo]) -> list[list[Photo]]:
    by_picture = defaultdict(list)
    for photo in photos:
        by_picture[photo.original].append(photo)
    return [same for same in by_picture.values() if len(same) > 1]
