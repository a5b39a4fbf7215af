"""Walking folders: what in them is a photo, and what is clutter."""

import os
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from fedleaf_client.photos.decode import SUFFIXES, is_picture
from fedleaf_common.errors import FedleafError

MAX_DEPTH = 100
_CLUTTER = {
    *("__macosx", "@eadir", "$recycle.bin", "#recycle", "@recycle", "recycler", "system volume information"),
    *("lost+found", "found.000", "__pycache__"),
}
_NO_PHOTOS = {".txt", ".xml", ".json", ".csv", ".db", ".thm", ".dng", ".nef", ".cr2", ".arw", ".orf", ".pef", ".rw2"}
"""Not opened to see if they are pictures. Camera raw files would pass for TIFF, and give only their thumbnail."""


def subfolders(folder: Path) -> list[Path]:
    """Without links that lead back up."""
    here = folder.resolve()
    found = (path for path in _listed(folder, folders=True) if not here.is_relative_to(path.resolve()))
    return [named(path) for path in found]


def files_in(folder: Path) -> list[Path]:
    return _listed(folder, folders=False)


def named(folder: Path) -> Path:
    """Require that a folder which names a lab or a class has a name that is text."""
    if printable(folder.name) != folder.name:
        raise FedleafError(f"The name of the folder {printable(folder)} is not valid UTF-8. Rename it.")
    return folder


def printable(path: Path | str) -> str:
    """A path as text that can be stored, even if an old archive left other bytes in it."""
    return os.fsencode(path).decode(errors="replace")


def shown(path: Path, root: Path) -> str:
    """A photo's path from its lab's folder. A CSV may name photos outside it."""
    return printable((path.relative_to(root) if path.is_relative_to(root) else path).as_posix())


def loose_photos(folder: Path) -> Iterator[Path]:
    """The photos that lie directly in a folder."""
    return filter(_is_photo, files_in(folder))


def photos_in(folder: Path, apart: Set[Path] = frozenset()) -> Iterator[Path]:
    """Every photo at any depth, in name order. Linked folders are followed, each once, unless they lead to `apart`."""
    visited = {folder.resolve(), *folder.resolve().parents, *apart}
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        require_shallow(folder, len(Path(parent).parts) - len(folder.parts))
        targets = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True) if _visible(name)}
        folders[:] = sorted(name for target, name in targets.items() if target not in visited)
        visited.update(targets)
        yield from filter(_is_photo, (Path(parent, name) for name in sorted(files) if _visible(name)))


def require_shallow(folder: Path, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FedleafError(
            f"{folder} holds folders more than {MAX_DEPTH} deep, which is the limit. "
            "Move the photos up, and the deep folders away."
        )


def has_photos(folder: Path) -> bool:
    return any(photos_in(folder))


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


def _listed(folder: Path, *, folders: bool) -> list[Path]:
    _, inner, files = next(os.walk(folder, onerror=_raise))
    return [folder / name for name in sorted(inner if folders else files) if _visible(name)]


def _visible(name: str) -> bool:
    """A file named just `.jpg` lost its stem, and is no hidden file."""
    return name.casefold() in SUFFIXES or not (name.startswith((".", "~$")) or name.casefold() in _CLUTTER)


def _is_photo(path: Path) -> bool:
    suffix = (path.suffix or path.name).casefold()
    if suffix in SUFFIXES:
        return path.is_file() or not path.exists()  # A broken link is named; a pipe would block its reader.
    return suffix not in _NO_PHOTOS and path.is_file() and is_picture(path)


def _raise(error: OSError) -> None:
    raise error
