"""Finding class folders and the photos in them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from fedleaf_client.photos.decode import SUFFIXES
from fedleaf_common.errors import FedleafError

Side = Literal["train", "validation", "test"]

_SIDES: dict[str, Side] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_CLUTTER = {"__macosx", "@eadir", "$recycle.bin"}


def side_folders(root: Path) -> dict[Side, Path]:
    """The folder of class folders for each side that the user made. Without `train/`, that is `root` itself."""
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise FedleafError(f"{root} {problem}. Give a folder that holds one folder of photos for each class.")
    folders = subfolders(root)
    splits = [folder for folder in folders if folder.name.casefold() in _SIDES]
    if not splits:
        if labs := [folder for folder in folders if _holds_a_lab(folder)]:
            raise FedleafError(
                f"{labs[0]} looks like a lab's folder, not a class of {root}. "
                f"Give each lab's own folder, as in {' '.join(map(str, labs[:2]))}."
            )
        return {"train": root}
    sides = {_SIDES[folder.name.casefold()]: folder for folder in splits}
    others = [folder for folder in folders if folder not in splits and any(photos_in(folder))]
    if others or len(sides) < len(splits):
        raise FedleafError(
            f"{root} is ambiguous: it holds {', '.join(folder.name for folder in splits + others)}. "
            "Keep either class folders, or one each of train, val and test with the class folders inside."
        )
    return sides


def subfolders(folder: Path) -> list[Path]:
    return sorted(named(path) for path in folder.iterdir() if _visible(path.name) and path.is_dir())


def named(folder: Path) -> Path:
    """Require that a folder which names a lab or a class has a name that is text."""
    if printable(folder.name) != folder.name:
        raise FedleafError(f"The name of the folder {printable(folder)} is not valid UTF-8. Rename it.")
    return folder


def printable(path: Path | str) -> str:
    """A path as text that can be stored, even if an old archive left other bytes in it."""
    return os.fsencode(path).decode(errors="replace")


def loose_photos(folder: Path) -> list[Path]:
    """Photos that lie beside the class folders, and so have no class."""
    return sorted(path for path in folder.iterdir() if _is_photo(path.name) and not path.is_dir())


def photos_in(folder: Path) -> Iterator[Path]:
    """Every photo at any depth, in name order. Linked folders are followed, each once."""
    visited = {folder.resolve(), *folder.resolve().parents}
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        targets = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True) if _visible(name)}
        folders[:] = sorted(name for target, name in targets.items() if target not in visited)
        visited.update(targets)
        yield from (Path(parent, name) for name in sorted(files) if _is_photo(name))


def expand(paths: Iterable[Path]) -> list[Path]:
    """Files as they are, and each folder's photos."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FedleafError(f"{path} does not exist. Give a photo, or a folder of photos.")
        photos = list(photos_in(path)) if path.is_dir() else [path]
        if not photos:
            raise FedleafError(f"{path} holds no photos. Give a folder with JPEG, PNG, WebP, TIFF or BMP files.")
        found += photos
    return found


def _holds_a_lab(folder: Path) -> bool:
    return any(path.name.casefold() in ("lab.toml", *_SIDES) for path in folder.iterdir())


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.casefold() not in _CLUTTER


def _is_photo(name: str) -> bool:
    return _visible(name) and Path(name).suffix.casefold() in SUFFIXES


def _raise(error: OSError) -> None:
    raise error
