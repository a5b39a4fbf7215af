"""Finding a CSV's separator, its header, and the columns that give each photo's file, class, side, crop and plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedleaf_client.photos.finder import Finder, looks_like_photo
from fedleaf_common import sheets
from fedleaf_common.errors import FedleafError
from fedleaf_common.names import normalise, words
from fedleaf_common.sheets import Row

_SAMPLE_BYTES = 2**16
_NAMING = {"id", "name", "code", "no", "nr", "num", "number", "type", "leaf"}
_PHOTO = {"photo", "image", "img", "file", "filename", "filepath", "path", "picture"}
_LABEL = {"label", "labels", "class", "classname", "disease", "diagnosis", "category", "condition", "target"}
_REVISED = {"corrected", "correction", "true", "correct", "new", "final", "predicted"}
_PLOTS = ({"plot", "plotid"}, {"plant", "plantid", "tree"})
"""The wider first: plants are often numbered anew in each plot."""


@dataclass(frozen=True)
class Table:
    """`photo` is a column's index. `header` is empty if the file has none."""

    path: Path
    header: list[str]
    rows: list[Row]
    photo: int

    def cells(self, column: int) -> list[str]:
        return [_cell(row, column) for _, row in self.rows]

    def named(self, names: set[str], beside: set[str] = _NAMING) -> list[int]:
        """The filled columns whose titles have one of these words, and no others than those `beside`."""
        titled = (i for i, title in enumerate(self.header) if _titled(title, names, beside))
        return [i for i in titled if i != self.photo and any(self.cells(i))]

    @property
    def label(self) -> int | None:
        """The column that is titled as the labels, or the only other one of a file without titles."""
        if not self.header:
            return self.only_other
        columns = self.named(_LABEL | {"corrected", "correction"}, _NAMING | _REVISED | {"plant"})
        for other in columns[1:]:
            if not self._agree(columns[0], other):
                raise FedleafError(
                    f"{self.path} is ambiguous: its columns {self.header[columns[0]]} and {self.header[other]} give "
                    "different classes. Put the right ones in a column named label, and rename or remove the other."
                )
        return min(columns, key=lambda i: all(cell.isdecimal() for cell in self.cells(i) if cell), default=None)

    def _agree(self, first: int, second: int) -> bool:
        """Whether two columns are the same, or a code and its name. A column of corrections is never a code."""
        a, b = ([normalise(cell) for cell in self.cells(column)] for column in (first, second))
        revised = _REVISED & {*words(self.header[first]), *words(self.header[second])}
        return a == b or (not revised and one_to_one(a, b) and [*map(bool, a)] == [*map(bool, b)])

    @property
    def only_other(self) -> int | None:
        known = {self.photo, self.side, self.crop, *(i for names in _PLOTS for i in self.named(names))}
        others = [i for i in range(max(len(row) for _, row in self.rows)) if i not in known and any(self.cells(i))]
        return others[0] if len(others) == 1 else None

    @property
    def side(self) -> int | None:
        return next(iter(self.named({"split", "set", "subset", "side", "partition"})), None)

    @property
    def crop(self) -> int | None:
        return next(iter(self.named({"crop", "species"})), None)

    @property
    def plot(self) -> int | None:
        column = next((i for names in _PLOTS for i in self.named(names)), None)
        if column is not None and words(self.header[column]) in (["plant"], ["plant", "name"], ["plant", "type"]):
            values = {cell for cell in self.cells(column) if cell}
            if all(len(value) > 2 and not any(map(str.isdigit, value)) for value in values):
                raise FedleafError(
                    f"{self.path} is ambiguous: its column {self.header[column]} holds words, such as {min(values)}. "
                    'Rename it to "crop" if they are crops, or to "plant id" if they tell single plants apart.'
                )
        return column


def read_table(path: Path, finder: Finder) -> Table | None:
    """None if no column names photos. That column is found by its content, so its title may be in any language."""
    sample = sheets.read_text(path, _SAMPLE_BYTES)
    fits = {
        (separator, column): fit
        for separator in sheets.SEPARATORS
        for column, fit in enumerate(_fits(sheets.rows_of(sample, separator, path), path, finder))
    }
    if not fits or not max(fits.values())[0]:
        return None
    if path.stat().st_size > sheets.MAX_BYTES:
        raise FedleafError(f"{path} is over {sheets.MAX_BYTES // 10**6} MB. Keep only the photo and label columns.")
    separator, column = max(fits, key=fits.__getitem__)
    rows = sheets.rows_of(sheets.read_text(path), separator, path)
    cells = (_cell(row, column) for _, row in rows)
    named = (looks_like_photo(c) or (not _titled(c, _PHOTO, _NAMING) and finder.candidates(c, path)) for c in cells)
    if (first := next((i for i, is_photo in enumerate(named) if is_photo), None)) is None:
        return None
    above = [i for i in range(first) if _cell(rows[i][1], column) and sum(map(bool, rows[i][1])) > 1]
    titled = [i for i in above if any(_titled(cell, _LABEL | _PHOTO, _NAMING) for cell in rows[i][1])]
    if not above:
        return Table(path, [], rows[first:], column)
    header = (titled or above)[-1]
    return Table(path, rows[header][1], [row for row in rows[header + 1 :] if row[1] != rows[header][1]], column)


def one_to_one(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns divide the rows alike."""
    pairs = {(normalise(a), normalise(b)) for a, b in zip(first, second, strict=True)}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _fits(rows: Sequence[Row], path: Path, finder: Finder) -> list[tuple[bool, int, bool, int, int]]:
    """For each column, how well it names photos. A row number may match files too, so endings and titles count."""
    fits, rows = [], rows[:200]
    for column in range(max((len(row) for _, row in rows), default=0)):
        cells = [_cell(row, column) for _, row in rows]
        found = {cell for cell in cells if finder.candidates(cell, path)}
        titled = any(_titled(cell, _PHOTO, _NAMING) for cell in cells[:20])
        width = max((len(row) for _, row in rows if _cell(row, column) in found), default=0)
        fits.append((bool(found), sum(map(looks_like_photo, found)), titled, len(found), width))
    return fits


def _titled(title: str, names: set[str], beside: set[str]) -> bool:
    written = set(words(title))
    return bool(written & names) and written <= names | beside


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""
