"""From a table's cell to the photo that it means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fedleaf_client.data.decoding.decode import SUFFIXES
from fedleaf_common.classes.names import normalise

_MAX_CELL = 1000
_HASH = re.compile(r"^[0-9a-f]{8}(?:-?[0-9a-f]{4}){0,6}[-_]|_[a-z]{3,4}\.rf\.[0-9a-f]+$")
_PUNCTUATION = re.compile(r"[\s_(),']+")
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_FILE_NAME = re.compile(f"(?:{'|'.join(map(re.escape, SUFFIXES))})(?=$|\\?)", re.IGNORECASE)


class _Match(NamedTuple):
    """`looseness` is 0 for a name as it is on disk. `placed` tells if a folder that the cell names holds the photos."""

    photos: list[Path]
    looseness: int = 0
    placed: bool | None = None


class Finder:
    """Looks up the photos that a table's cells name.

    A cell may be a path from the table's folder or from here, or the end of a photo's path, down to the stem.
    """

    def __init__(self, folder: Path, photos: Sequence[Path]) -> None:
        self._folder = folder
        self._photos = photos
        self._by_folders = cache(self._index_folders)

    def column(self, cells: Sequence[str], table: Path) -> list[list[Path]]:
        """Each cell's photo: none if it is gone, and several if the cell does not tell them apart.

        A row whose photo is gone takes no namesake: none that another row names more exactly, and none in another
        folder, unless all the table's folders are out of date.
        """
        matches = {cell: self._match(cell, table) for cell in set(cells)}
        closest = {m.photos[0]: m.looseness for m in sorted(matches.values(), key=lambda m: -m.looseness) if m.photos}
        folders_hold = any(match.placed for match in matches.values())
        for cell, match in matches.items():
            if match.photos and (
                match.looseness > closest[match.photos[0]] or (folders_hold and match.placed is False)
            ):
                matches[cell] = _Match([])
        return [matches[cell].photos for cell in cells]

    def in_folder(self, cell: str, folder: str, table: Path) -> list[Path]:
        """The photos of this name in a folder of that name."""
        match = self._match(f"{folder}/{cell}", table)
        return match.photos if match.placed else []

    def _match(self, cell: str, table: Path) -> _Match:
        if len(cell) > _MAX_CELL or "\0" in cell or not cell.strip("/\\."):
            return _Match([])
        ending = _FILE_NAME.search(cell)
        *above, name = re.split(r"[/\\]+", unquote(cell[: ending.end()] if ending else cell).rstrip("/\\"))
        if ending:
            for start in (table.parent, self._folder, Path()) if above else (table.parent, self._folder):
                if photo := self._at(start / cell):
                    return _Match([photo], placed=bool(above) or None)
        stem, plain, unhashed = _spellings(_FILE_NAME.sub("", name))
        for looseness, key in enumerate(
            [name_key(name) if ending else stem, stem, f"/{plain}", f"/{unhashed}", f"#/{plain}"]
        ):
            if key in self._by_name:
                index = self._by_folders(key)
                folders = tuple(normalise(part) for part in above if part != ".")
                end = next(folders[start:] for start in range(len(folders) + 1) if folders[start:] in index)
                return _Match(index[end], looseness, bool(end) if folders else None)
        return _Match([])

    def _at(self, path: Path) -> Path | None:
        """The photo at a path, spelt as the walk through the folder spells it."""
        with suppress(OSError):  # Such as a name too long for the file system.
            if path not in self._known and path.is_file():
                full = path.parent.resolve() / path.name
                if not full.is_relative_to(self._folder.resolve()):
                    return path
                path = self._folder / full.relative_to(self._folder.resolve())
        return path if path in self._known else None

    @cached_property
    def _known(self) -> set[Path]:
        return set(self._photos)

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """A key that starts with / is a stem without its punctuation, and one with #/ also lacks a tool's hash."""
        names = defaultdict(list)
        for path in self._photos:
            stem, plain, unhashed = _spellings(unquote(path.stem))
            for key in {name_key(path.name), stem, f"/{plain}", f"#/{unhashed}"}:
                names[key].append(path)
        return names

    def _index_folders(self, key: str) -> dict[tuple[str, ...], list[Path]]:
        """The photos of one name, by every end of their folders' paths."""
        index = defaultdict(list)
        for path in self._by_name[key]:
            folders = tuple(map(normalise, path.parts[:-1]))
            for start in range(len(folders) + 1):
                index[folders[start:]].append(path)
        return index


def is_file_name(cell: str) -> bool:
    """Whether a cell holds a picture's ending."""
    return bool(_FILE_NAME.search(cell))


def name_key(name: str) -> str:
    """A name as it is compared. A spreadsheet turns the name 007 into 7, or into 7.0."""
    number = _WHOLE_NUMBER.fullmatch(name)
    return number[1] if number else unicodedata.normalize("NFC", name).casefold()


def _spellings(stem: str) -> tuple[str, str, str]:
    """A stem's key, that as survey tools store it (`leaf_1_b` for `leaf 1 (b)`), and that without a tool's hash."""
    key = name_key(stem)
    plain = _PUNCTUATION.sub("_", key).strip("_")
    return key, plain, name_key(_HASH.sub("", plain))
