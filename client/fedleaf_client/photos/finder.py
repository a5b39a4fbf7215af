"""From a CSV's cell to the photo that it means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from fedleaf_client.photos import folders
from fedleaf_client.photos.decode import SUFFIXES

_MAX_CELL = 1000


class Finder:
    """A cell may be a path from the CSV's folder or from here, or the end of a path in `folder`, down to the stem."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def photos(self) -> list[Path]:
        return list(folders.photos_in(self.folder))

    def candidates(self, cell: str, table: Path) -> list[Path]:
        """Several if the cell does not tell them apart."""
        return self._match(cell, table)[0]

    def column(self, cells: Sequence[str], table: Path) -> list[list[Path]]:
        """Each cell's candidates. Folders may all be another machine's, but if some are right, a wrong one counts.

        Cameras reuse their names, so a deleted day1/IMG_1.jpg must not lend its class to day2/IMG_1.jpg.
        """
        matches = [self._match(cell, table) for cell in cells]
        strict = any(placed for _, placed in matches)
        return [[] if strict and placed is False else paths for paths, placed in matches]

    def _match(self, cell: str, table: Path) -> tuple[list[Path], bool | None]:
        """The candidates, and whether they lie in the folder that the cell names, if it names one."""
        parts = [part for part in re.split(r"[/\\]", cell) if part not in ("", ".")]
        if not parts or len(cell) > _MAX_CELL or "\0" in cell:
            return [], None
        if looks_like_photo(cell):
            places = (table.parent / cell, self.folder / cell, *[Path(cell)][: len(parts) > 1])
            if found := next((place for place in places if _is_file(place)), None):
                return [self._respelt(found)], len(parts) > 1 or None
        name = _key(parts[-1])
        named = self._by_name.get(name) or self._by_name.get(_key(Path(parts[-1]).stem) * looks_like_photo(cell), [])
        depths = [_common_end(parts[:-1], path.parent.parts) for path in named]
        best = [path for path, depth in zip(named, depths, strict=True) if depth == max(depths)]
        return best, any(depths) if len(parts) > 1 else None

    def _respelt(self, path: Path) -> Path:
        """As a walk through the folder spells it, so that both know a photo as the same one."""
        if (
            path.is_relative_to(self.folder)
            and ".." not in path.parts
            and path.is_absolute() == self.folder.is_absolute()
        ):
            return path
        full, folder = path.parent.resolve() / path.name, self.folder.resolve()
        return self.folder / full.relative_to(folder) if full.is_relative_to(folder) else path

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        names = defaultdict(list)
        for path in self.photos:
            for name in {_key(path.name), _key(path.stem)}:
                names[name].append(path)
        return names


def looks_like_photo(cell: str) -> bool:
    return f".{cell.rpartition('.')[2]}".casefold() in SUFFIXES and "." in cell


def _key(name: str) -> str:
    """A spreadsheet turns the name 007 into 7, or into 7.0."""
    name = unicodedata.normalize("NFC", name).casefold()
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", name)


def _common_end(first: Sequence[str], second: Sequence[str]) -> int:
    same = [_key(a) == _key(b) for a, b in zip(reversed(first), reversed(second), strict=False)]
    return [*same, False].index(False)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Such as a name too long for the file system.
        return False
