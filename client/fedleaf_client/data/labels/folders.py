"""Walking folders: what in them is a photo, and what is clutter."""

import os
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from fedleaf_client.data.decoding.decode import SUFFIXES, is_picture
from fedleaf_common.errors import FedleafError

MAX_DEPTH = 100
_CLUTTER = {
    *("__macosx", "@eadir", "$recycle.bin", "#recycle", "@recycle", "recycler", "system volume information"),
    *("lost+found", "found.000", "__pycache__"),
}
_NO_PHOTOS = {".txt", ".xml", ".json", ".csv", ".db", ".thm", ".dng", ".nef", ".cr2", ".arw", ".orf", ".pef", ".rw2"}
"""Not opened to see if they are pictures. Camera raw files would pass for TIFF, and give only their thumbnail."""


@dataclass(eq=False)
class Folder:
    """A folder as it was found: the photos and other files that lie directly in it, and the folders inside."""

    path: Path
    photos: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    inner: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def count(self) -> int:
        """Its photos at any depth."""
        return sum(len(folder.photos) for folder in self.walk())

    @property
    def only_inner(self) -> "Folder | None":
        """The one folder inside that holds photos, unless more of them lie loose beside it."""
        holders = [folder for folder in self.inner if folder.count and not means_unlabelled(folder.name)]
        return holders[0] if len(holders) == 1 and holders[0].count >= len(self.photos) else None

    @property
    def is_nested(self) -> bool:
        """Whether most of its photos lie in folders of its own."""
        return self.count > 2 * len(self.photos)

    def walk(self) -> Iterator["Folder"]:
        """This folder and all below it, each before those inside it."""
        waiting = [self]
        while waiting:
            yield (folder := waiting.pop())
            waiting += reversed(folder.inner)

    def all_photos(self) -> list[Path]:
        """The photos at any depth."""
        return [photo for folder in self.walk() for photo in folder.photos]

    def all_files(self) -> list[Path]:
        """The files at any depth that are no photos."""
        return [path for folder in self.walk() for path in folder.files]

    def remove_photos(self, photos: Set[Path]) -> None:
        """Forget these photos, and any folder that they leave empty."""
        held = {folder for folder in self.walk() if folder.count}
        for folder in self.walk():
            folder.photos = [photo for photo in folder.photos if photo not in photos]
        for folder in self.walk():
            folder.inner = [inner for inner in folder.inner if inner.count or inner not in held]

    def remove_folders(self, names: Sequence[str]) -> list[Path]:
        """Forget the folders whose paths end in one of these names, unless one holds all photos. Returns theirs."""
        ends = tuple("/" + name.replace("\\", "/").strip("/").casefold() for name in names)
        removed = []
        for folder in self.walk():
            for inner in list(folder.inner):
                if f"/{inner.path.as_posix()}".casefold().endswith(ends) and inner.count < self.count:
                    removed += inner.all_photos()
                    folder.inner.remove(inner)
        return removed


def scan(path: Path) -> Folder:
    """Everything in a folder, in name order. A link is followed unless it leads back up, or to a folder already met.

    Two classes or sides may still be links to one folder.
    """
    top = Folder(path)
    depths = dict.fromkeys([path.resolve(), *path.resolve().parents], 0)
    level = [top]
    for depth in range(1, MAX_DEPTH + 2):
        for folder in level:
            with os.scandir(folder.path) as listed:
                entries = sorted((entry for entry in listed if _visible(entry.name)), key=lambda entry: entry.name)
            for entry in entries:
                found = folder.path / entry.name
                if not (found.is_dir() if entry.is_symlink() else entry.is_dir()):
                    (folder.photos if _is_photo(found) else folder.files).append(found)
                elif (real := found.resolve()) not in depths or depths[real] == depth <= 2:
                    depths[real] = depth
                    folder.inner.append(Folder(found))
        if not (level := [inner for folder in level for inner in folder.inner]):
            return top
    raise FedleafError(
        f"{path} holds folders more than {MAX_DEPTH} deep, which is the limit. "
        "Move the photos up, and the deep folders away."
    )


def means_unlabelled(name: str) -> bool:
    """Whether a folder's name says that its photos have no class yet."""
    return name.casefold() in ("unlabelled", "unlabeled")


def absolute(path: Path) -> Path:
    """A path from the root, without `..` and with its links as they are."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def named(name: str) -> str:
    """Require that a folder which names a lab or a class has a name that is text."""
    if printable(name) != name:
        raise FedleafError(f"The name of the folder {printable(name)} is not valid UTF-8. Rename it.")
    return name


def printable(path: Path | str) -> str:
    """A path as text that can be stored, even if an old archive left other bytes in it."""
    return os.fsencode(path).decode(errors="replace")


def shown(path: Path, root: Path) -> str:
    """A photo's path from its lab's folder. A CSV may name photos outside it."""
    return printable((path.relative_to(root) if path.is_relative_to(root) else path).as_posix())


def expand(paths: Iterable[Path]) -> list[Path]:
    """Files as they are, and each folder's photos."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FedleafError(f"{path} does not exist. Give a photo, or a folder of photos.")
        photos = scan(path).all_photos() if path.is_dir() else [path]
        if not photos:
            raise FedleafError(f"{path} holds no photos. Give a folder with JPEG, PNG, WebP, TIFF or BMP files.")
        found += photos
    return found


def _visible(name: str) -> bool:
    """A file named just `.jpg` lost its stem, and is no hidden file."""
    return name.casefold() in SUFFIXES or not (name.startswith((".", "~$")) or name.casefold() in _CLUTTER)


def _is_photo(path: Path) -> bool:
    suffix = (path.suffix or path.name).casefold()
    if suffix in SUFFIXES:
        return path.is_file() or not path.exists()  # A broken link is named; a pipe would block its reader.
    return suffix not in _NO_PHOTOS and path.is_file() and is_picture(path)
