"""The stored lists of a run's photos, by which a resumed or later run knows them."""

import hashlib
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from fedleaf_client.photos.collection import Collection
from fedleaf_client.photos.filing import Side
from fedleaf_client.photos.folders import shown
from fedleaf_common import files

PHOTOS_FILE = "photos.json"
TRAINED_FILE = "trained-photos.json"


class _ListedPhoto(files.Record):
    path: str
    sha256: str
    label: str
    side: Side


class _PhotoList(files.Stored):
    photos: list[_ListedPhoto]


class _Trained(files.Stored):
    sha256: list[str]


def fingerprint(lab: Collection) -> str:
    classes = [(leaf_class.key, leaf_class.label) for leaf_class in lab.classes]
    photos = [(photo.digest, photo.label, photo.side) for photo in lab.photos]
    return hashlib.sha256(ascii((classes, photos, sorted(lab.given))).encode()).hexdigest()


def save_photos(folder: Path, lab: Collection) -> None:
    files.save(folder / PHOTOS_FILE, _list_photos(lab))


def what_changed(folder: Path, lab: Collection) -> str:
    """How a lab differs from the list in `folder`, for a message."""
    path, now = folder / PHOTOS_FILE, _list_photos(lab).photos
    then = files.load(_PhotoList, path).photos if path.exists() else now
    paths = sorted({photo.path for photo in set(now) ^ set(then)})
    if not paths:
        return "its classes or its lab.toml"
    return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else paths[0]


def listed_digests(folder: Path) -> set[str]:
    return {photo.sha256 for photo in files.load(_PhotoList, folder / PHOTOS_FILE).photos}


def only_listed(lab: Collection, digests: Set[str]) -> Collection:
    """A run that has begun goes on without the photos that it did not begin with."""
    kept = tuple(photo for photo in lab.photos if photo.digest in digests)
    note = f"Photos that this run did not begin with wait for the next ({len(lab.photos) - len(kept)})."
    return lab if len(kept) == len(lab.photos) else replace(lab, photos=kept).noting(note)


def save_trained(folder: Path, digests: Set[str]) -> None:
    files.save(folder / TRAINED_FILE, _Trained(sha256=sorted(digests)))


def load_trained(folder: Path) -> frozenset[str]:
    return frozenset(files.load(_Trained, folder / TRAINED_FILE).sha256)


def _list_photos(lab: Collection) -> _PhotoList:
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
