"""A lab's classes and photos, as found on disk."""

import hashlib
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from fedleaf_client.photos import folders, naming
from fedleaf_client.photos.decode import UnreadablePhotoError, decode
from fedleaf_client.photos.folders import Side
from fedleaf_common import names
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

_CHECK_SIZE = 16


class PhotoChangedError(FedleafError):
    pass


@dataclass(frozen=True)
class LeafClass:
    """`label` is the folder's own spelling, `folders` every spelling found, and `key` the identity across labs."""

    label: str
    folders: tuple[str, ...]
    crop: str
    key: str


@dataclass(frozen=True)
class Photo:
    """`label` indexes the lab's classes. `digest` is the SHA-256 of the file."""

    path: Path
    digest: str
    label: int
    side: Side

    def open(self, size: int) -> Image.Image:
        content = self.path.read_bytes() if self.path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise PhotoChangedError(f"{self.path} changed during the run. Put it back, or start a new run.")
        return decode(self.path, size, io.BytesIO(content))


@dataclass(frozen=True)
class Collection:
    """`given` holds the sides for which the user made a folder. `notes` tell of anything passed over.

    `keeps_validation` forbids training on validation photos even if they are few and we drew them.
    """

    name: str
    root: Path
    classes: tuple[LeafClass, ...]
    photos: tuple[Photo, ...]
    given: frozenset[Side]
    recipe: str | None
    notes: tuple[str, ...]
    keeps_validation: bool = False

    def on(self, side: Side) -> list[Photo]:
        return [photo for photo in self.photos if photo.side == side]


def lab_name(root: Path) -> str:
    """A lab is named after its folder as the user typed it, not after the target of a link."""
    return folders.named(Path(os.path.abspath(root))).name  # noqa: PTH100


def read_collection(root: Path, progress: Progress, *, name: str | None = None, crop: str | None = None) -> Collection:
    """Read every photo once. Photos are ordered by content, so renaming one changes nothing.

    `name` replaces the folder's, and `crop` serves where lab.toml gives none.
    """
    sides = folders.side_folders(root)
    if "train" not in sides:
        raise FedleafError(f"{root} has no train folder. Add one, with a folder of photos for each class.")
    name, lab_file = name or lab_name(root), naming.read_lab_file(root, crop)
    class_folders = [(side, folder) for side in _train_first(sides) for folder in folders.subfolders(sides[side])]
    classes = _classes([folder.name for _, folder in class_folders], lab_file, root, name)
    labels = {folder: label for label, leaf_class in enumerate(classes) for folder in leaf_class.folders}
    found = [(path, labels[f.name], side) for side, f in class_folders for path in folders.photos_in(f)]
    notes = [
        f"Photos that lie directly in {folder.name} have no class and are not used ({len(loose)})."
        for folder in sides.values()
        if (loose := folders.loose_photos(folder))
    ]
    photos = []
    with progress.bar(f"Reading {lab_name(root)}", len(found)) as advance:
        outcomes = _digests([path for path, _, _ in found], advance)
    for (path, label, side), outcome in zip(found, outcomes, strict=True):
        if isinstance(outcome, UnreadablePhotoError):
            notes.append(f"Skipped {folders.printable(path.relative_to(root))}: {outcome.reason}.")
        else:
            photos.append(Photo(path, outcome, label, side))
    _require_two_classes(root, [classes[photo.label].label for photo in photos if photo.side == "train"], notes)
    photos.sort(key=lambda photo: (photo.digest, photo.label, photo.side))
    return Collection(name, root, classes, tuple(photos), frozenset(sides), lab_file.recipe, tuple(notes))


def _train_first(sides: dict[Side, Path]) -> list[Side]:
    return sorted(sides, key=lambda side: side != "train")


def _classes(folder_names: Sequence[str], lab_file: naming.LabFile, root: Path, lab: str) -> tuple[LeafClass, ...]:
    agreed = naming.agreed_names(folder_names, lab_file, root)
    spellings: dict[str, list[str]] = {}
    for folder, (crop, name) in agreed.items():
        spellings.setdefault(names.class_key(crop, name, lab=lab), []).append(folder)
    return tuple(LeafClass(same[0], tuple(same), agreed[same[0]][0], key) for key, same in sorted(spellings.items()))


def _digests(paths: Sequence[Path], advance: Callable[[], None]) -> list[str | UnreadablePhotoError]:
    def digest(path: Path) -> str | UnreadablePhotoError:
        try:
            decode(path, _CHECK_SIZE)
            return hashlib.sha256(path.read_bytes()).hexdigest()
        except UnreadablePhotoError as error:
            return error
        finally:
            advance()

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(digest, paths))


def _require_two_classes(root: Path, training_labels: Sequence[str], notes: Sequence[str]) -> None:
    if not training_labels:
        hint = f" {notes[0]}" if notes else ""
        raise FedleafError(
            f"{root} has no class folder with readable photos.{hint} "
            f"Give each class its own folder, as in {root / 'rust' / 'photo.jpg'}."
        )
    if len(set(training_labels)) < 2:
        raise FedleafError(
            f"{root} has training photos of only one class, {training_labels[0]}. "
            "Add a folder of photos of a second class, such as healthy leaves."
        )
