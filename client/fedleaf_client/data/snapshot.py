"""The stored lists of a run's photos, by which a resumed or later run knows them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.labels import decision_file
from fedleaf_client.data.labels.decision_file import Decision, Decisions
from fedleaf_client.data.labels.file_index import Side
from fedleaf_client.data.labels.folders import shown
from fedleaf_common.storage import files

PHOTOS_FILE = "photos.json"
TRAINED_FILE = "trained-photos.json"
_DECISIONS_FILE = "decisions.csv"
_MAY_BECOME: dict[Side, tuple[Side, ...]] = {
    "train": ("train", "validation", "test"),
    "validation": ("validation",),
    "test": ("test", "validation"),
}
"""The sides that a split can give a photo, by the side under which it is filed."""


class _ListedPhoto(files.Record):
    path: str
    sha256: str
    label: str
    side: Side


class _PhotoList(files.Checksummed):
    format: int = 2
    photos: list[_ListedPhoto]


class _Trained(files.Checksummed):
    format: int = 2
    sha256: list[str]


def fingerprint(lab: Dataset) -> str:
    """A digest of a lab's classes, photos and sides."""
    classes = [(leaf_class.key, leaf_class.label) for leaf_class in lab.classes]
    photos = [(photo.digest, photo.label, photo.side) for photo in lab.photos]
    return hashlib.sha256(ascii((classes, photos, sorted(lab.given))).encode()).hexdigest()


def save_photos(folder: Path, lab: Dataset) -> None:
    """Store the list of a lab's photos, with their classes and sides."""
    files.save(folder / PHOTOS_FILE, _list_photos(lab))


def save_decisions(folder: Path, lab: Dataset) -> None:
    """Store the decisions of `fedleaf review` that a lab's labels rest on."""
    decision_file.write(folder / _DECISIONS_FILE, Decisions(_bare(lab.decisions)))


def stored_decisions(folder: Path) -> Sequence[Decision]:
    """The decisions that `save_decisions` stored. A run of 0.3.0 or earlier had none."""
    return decision_file.read(folder / _DECISIONS_FILE).rows


def has_decisions_of(folder: Path, lab: Dataset) -> bool:
    """Whether the decisions stored in `folder` are those that the lab has now."""
    return _bare(stored_decisions(folder)) == _bare(lab.decisions)


def as_stored(lab: Dataset, found: Sequence[Photo], folder: Path, trained: Set[str]) -> Dataset:
    """The lab with the photos and sides that the list in `folder` gives it, whatever the split would be today.

    `found` are all photos of the lab's folder, before any split. `trained` is the run's list of trained photos.
    """
    if not is_listed(folder, lab):
        sides = defaultdict(list)
        for entry in files.load(_PhotoList, folder / PHOTOS_FILE).photos:
            sides[entry.sha256, entry.label].append(entry.side)
        photos = []
        for photo in found:
            free = sides[photo.digest, lab.classes[photo.label].label]
            if side := next((side for side in _MAY_BECOME[photo.side] if side in free), None):
                free.remove(side)
                photos.append(replace(photo, side=side))
        note = "This run keeps the photos and the split that it began with. Any others wait for a new run."
        lab = replace(lab, photos=tuple(photos)).noting(note)
    return replace(lab, trains_on_validation=any(photo.digest in trained for photo in lab.on("validation")))


def stored_sides(folders: Iterable[Path]) -> dict[str, Side]:
    """Each photo's side, by digest, in the last of these folders' lists that holds it."""
    return {photo.sha256: photo.side for photo in _stored(folders)}


def stored_classes(folders: Iterable[Path]) -> set[str]:
    """The classes in these folders' lists."""
    return {photo.label for photo in _stored(folders)}


def is_listed(folder: Path, lab: Dataset) -> bool:
    """Whether the list in `folder` holds the lab's photos, classes and sides, under whatever names."""
    return _content(files.load(_PhotoList, folder / PHOTOS_FILE).photos) == _content(_list_photos(lab).photos)


def what_changed(folder: Path, lab: Dataset) -> str:
    """How a lab differs from the list in `folder`, for a message."""
    path = folder / PHOTOS_FILE
    now = _list_photos(lab).photos
    then = files.load(_PhotoList, path).photos if path.exists() else now
    paths = sorted({photo.path for photo in set(now) ^ set(then)})
    if not paths:
        return "its classes or its lab.toml"
    return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else paths[0]


def only_listed(lab: Dataset, digests: Set[str]) -> Dataset:
    """The lab with only the photos of these digests.

    A run that has begun goes on without the photos that it did not begin with.
    """
    kept = tuple(photo for photo in lab.photos if photo.digest in digests)
    note = f"Photos that this run did not begin with wait for the next ({len(lab.photos) - len(kept)})."
    return lab if len(kept) == len(lab.photos) else replace(lab, photos=kept).noting(note)


def save_trained(folder: Path, digests: Set[str]) -> None:
    """Store the digests of the photos that a run's backbones train on."""
    files.save(folder / TRAINED_FILE, _Trained(sha256=sorted(digests)))


def load_trained(folder: Path) -> frozenset[str]:
    """The digests that `save_trained` stored."""
    return frozenset(files.load(_Trained, folder / TRAINED_FILE).sha256)


def _bare(decisions: Iterable[Decision]) -> list[Decision]:
    return [row._replace(others=(), line=0) for row in decisions if row.kind]


def _stored(folders: Iterable[Path]) -> list[_ListedPhoto]:
    paths = [folder / PHOTOS_FILE for folder in folders if (folder / PHOTOS_FILE).exists()]
    return [photo for path in paths for photo in files.load(_PhotoList, path).photos]


def _content(photos: Sequence[_ListedPhoto]) -> list[tuple[str, str, Side]]:
    return sorted((photo.sha256, photo.label, photo.side) for photo in photos)


def _list_photos(lab: Dataset) -> _PhotoList:
    listed = (
        _ListedPhoto(
            path=shown(photo.path, lab.root),
            sha256=photo.digest,
            label=lab.classes[photo.label].label,
            side=photo.side,
        )
        for photo in lab.photos
    )
    return _PhotoList(photos=sorted(listed, key=lambda photo: photo.path))
