"""A table that names photos: its header, its column of photos, and whether it is whole."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedleaf_client.data.labels import decision_file, folders
from fedleaf_client.data.labels.file_index import FileIndex, some
from fedleaf_client.data.labels.finder import Finder, is_file_name
from fedleaf_client.data.labels.lab_folder import Choices, LabFolder
from fedleaf_common.classes.names import normalise, words
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import sheets
from fedleaf_common.storage.sheets import Row, Sheet

_PHOTO_WORDS = {"photo", "image", "img", "file", "filename", "filepath", "path", "picture", "foto", "imagen"}
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_TITLE_ROWS = 10
_NUMBER = re.compile(r"[\d.,]+")


@dataclass(frozen=True, eq=False)
class Column:
    """A table's column, over the rows whose photo was found.

    `key` names it in lab.toml: its title, or its number if that is blank or taken. Several titles are one-hot.
    """

    key: str | int | list[str]
    number: int
    cells: list[str]

    @property
    def title(self) -> str:
        return f"the 0/1 columns {some(self.key)}" if isinstance(self.key, list) else f"the column {self.key}"

    def is_named(self, wanted: str | int) -> bool:
        """Whether lab.toml means this column by a title or a number."""
        return wanted == self.number or normalise(str(self.key)) == normalise(str(wanted))


@dataclass(frozen=True, eq=False)
class Table:
    """Only the rows whose photo was `found` are in `lines` and in the columns. The others are `missing`."""

    name: str
    path: Path
    lines: list[int]
    photo: Column
    found: list[list[Path]]
    others: list[Column]
    missing: list[tuple[int, str]]


def find_tables(lab: LabFolder, given: Path | None, finder: Finder, unused: FileIndex) -> list[Table]:
    """The tables that name photos, out of the `given` file, or those that lab.toml chooses, or all in the folder."""
    chosen = None if given and not lab.lab_file.labels.table else lab.lab_file.labels.table
    names = {normalise(name.replace("\\", "/")) for name in chosen or ()}
    with_sheet = {name.partition("#")[0] for name in names if "#" in name}
    found = []
    idle = []
    stale = {}
    for path in [given] if given else _table_files(lab):
        name = folders.shown(path, lab.lab_file_path.parent)
        is_chosen = bool(given) or normalise(name) in names | with_sheet
        if not is_chosen and (chosen is not None or _holds_no_labels(path)):
            idle.append(name)
            continue
        for sheet in _sheets(path, unused, needed=is_chosen):
            title = f"{name}#{sheet.title}" if sheet.title else name
            if normalise(name) in with_sheet and normalise(title) not in names:
                idle.append(title)
            elif table := _read_table(sheet, title, lab, finder):
                found.append(table)
            elif sheet.rows:
                idle.append(title)
                stale[title] = sheet
    unused.leave_out("Tables that name no photo here, or are not chosen,", idle)
    if not (found or given or names):
        _require_folders_meant(stale, lab)
    if not given and len(found) < len(names):
        raise FedleafError(
            f"{lab.lab_file_path}: table is {some(chosen or ())}. Give tables here that name its photos."
        )
    return found


def _holds_no_labels(path: Path) -> bool:
    """Whether a table is a competition's answers, or a copy of the file of decisions."""
    return "submission" in words(path.stem) or decision_file.STEM in path.stem.casefold()


def _table_files(lab: LabFolder) -> Iterator[Path]:
    """Spreadsheets also save tables as .txt, which are told from notes by their rows."""
    stems = {photo.stem for photo in lab.top.all_photos()}
    for path in lab.top.all_files():
        if path.name.casefold() == decision_file.NAME:
            continue
        if path.suffix.casefold() in sheets.SUFFIXES:
            yield path
        elif path.suffix.casefold() == ".txt" and path.stem not in stems:
            with suppress(FedleafError, OSError):
                if path.is_file() and _file_names(sheets.read(path)[0]):
                    yield path


def _file_names(sheet: Sheet) -> list[str]:
    """Each row's first file name, if most rows have one beside other cells."""
    names = [next(filter(is_file_name, cells), "") for _, cells in sheet.rows if len(cells) > 1]
    return list(filter(None, names)) if 2 * sum(map(bool, names)) > len(sheet.rows) else []


def _require_folders_meant(stale: dict[str, Sheet], lab: LabFolder) -> None:
    """A table whose photos were renamed gives way only to folders that it agrees with."""
    holders = {folder.name for folder in lab.top.walk() if folder.photos}
    if len(holders) < 2 or lab.lab_file.labels.class_level or any(map(lab.is_class, holders)):
        return
    folder_names = set(map(normalise, holders))
    for name, sheet in stale.items():
        photos = _file_names(sheet)
        if photos and folder_names.isdisjoint(map(normalise, {cell for row in sheet.rows for cell in row.cells})):
            raise lab.refusal(
                f"{name} lists photos ({some(photos)}), but {lab.top.path} holds none of those names. "
                "If it has their labels, make the names agree.",
                {"The folders give the classes": {"table": "none"}},
            )


def _sheets(path: Path, unused: FileIndex, *, needed: bool) -> list[Sheet]:
    try:
        return sheets.read(path)
    except FedleafError as error:
        if needed:
            raise
        if not isinstance(error, sheets.NoTableError):
            raise FedleafError(f"{error} If it holds no labels, move it out of the folder.") from error
        unused.notes.append(f"A table is not used: {error}")
        return []


def _read_table(sheet: Sheet, name: str, lab: LabFolder, finder: Finder) -> Table | None:
    """None if no column names photos. That column is found by its content, so its title may be in any language."""
    _require_closed_quotes(sheet, finder)
    width = max((len(row.cells) for row in sheet.rows), default=0)
    grid = [row.cells + [""] * (width - len(row.cells)) for row in sheet.rows]
    if not (found := _photo_columns(grid, sheet.path, finder)):
        return None
    header_at = _header_row(grid, *next(iter(found.items())))
    header = [""] * width if header_at is None else grid[header_at]
    counts = Counter(header)
    keys: list[str | int] = [
        title if title and counts[title] == 1 else number for number, title in enumerate(header, 1)
    ]
    chosen = lab.lab_file.labels.photo_column
    rivals = [i for i in found if chosen and Column(keys[i], i + 1, []).is_named(chosen)] or _rivals(found, header)
    if len(rivals) > 1:
        choices: Choices = {}
        for i in rivals:
            examples = some(row[i] for row, photos in zip(grid, found[i], strict=True) if photos)
            choices[f"The column {keys[i]} names the photos ({examples})"] = {"photo_column": keys[i]}
        raise lab.refusal(f"{sheet.path} is ambiguous: several of its columns name photos.", choices)
    (photo,) = rivals
    body = [i for i in range(0 if header_at is None else header_at + 1, len(grid)) if grid[i] != header]
    if not (held := [i for i in body if found[photo][i]]):
        return None
    if not sheet.title:
        _require_width(sheet, [sheet.rows[i] for i in body], None if header_at is None else sheet.rows[header_at])
    others = (Column(key, n + 1, [_value(grid[i][n]) for i in held]) for n, key in enumerate(keys) if n != photo)
    return Table(
        name=name,
        path=sheet.path,
        lines=[sheet.rows[i].line for i in held],
        photo=Column(keys[photo], photo + 1, [grid[i][photo] for i in held]),
        found=[found[photo][i] for i in held],
        others=[column for column in others if any(column.cells)],
        missing=[(sheet.rows[i].line, grid[i][photo]) for i in body if not found[photo][i]],
    )


def _photo_columns(grid: Sequence[list[str]], path: Path, finder: Finder) -> dict[int, list[list[Path]]]:
    """Each row's photos by each column that names some, the best first. Numbers name none beside file names."""
    columns = [["" if cell.casefold() in _PHOTO_WORDS else cell for cell in cells] for cells in zip(*grid, strict=True)]
    with_endings = [
        i for i, cells in enumerate(columns) if 2 * sum(map(is_file_name, cells)) >= sum(map(bool, cells)) > 0
    ]
    found = {i: finder.column(columns[i], path) for i in with_endings}
    if not any(map(any, found.values())):
        titled = [i for row in grid[:_TITLE_ROWS] for i, cell in enumerate(row) if _is_photo_title(cell)]
        for i in set(range(len(columns))) - found.keys():
            may_be_numbers = not with_endings and (i in titled or not titled)
            found[i] = finder.column(
                [c if may_be_numbers or not _NUMBER.fullmatch(c) else "" for c in columns[i]], path
            )
    return dict(sorted(((i, column) for i, column in found.items() if any(column)), key=lambda item: -_count(item[1])))


def _is_photo_title(cell: str) -> bool:
    title = set(words(cell)) - {"id", "name"}
    return bool(title) and title <= _PHOTO_WORDS


def _count(found: Sequence[list[Path]]) -> int:
    return len({photos[0] for photos in found if photos})


def _rivals(found: dict[int, list[list[Path]]], header: Sequence[str]) -> list[int]:
    """The columns that could be the photos', less those that only say the same as a better one."""
    most = max(map(_count, found.values()))
    rivals = [i for i in found if 2 * _count(found[i]) >= most]
    best, *others = [i for i in rivals if _PHOTO_WORDS.intersection(words(header[i]))] or rivals
    pairs = {i: zip(found[best], found[i], strict=True) for i in others}
    return [best, *(i for i in others if any(len(a) == len(b) == 1 and a != b for a, b in pairs[i]))]


def _header_row(grid: Sequence[list[str]], photo: int, found: Sequence[list[Path]]) -> int | None:
    """The last row above the photos that has several cells, and none that could be one of the rows' own."""
    first = next(i for i, row in enumerate(grid) if found[i] or is_file_name(row[photo]))
    values = {cell for row, photos in zip(grid, found, strict=True) if photos for cell in enumerate(row) if cell[1]}
    above = [i for i in range(first) if sum(map(bool, grid[i])) >= min(2, len(grid[i]))]
    titles = [i for i in above if values.isdisjoint(enumerate(grid[i]))] or above
    return next(reversed([i for i in titles if not any(map(str.isdigit, grid[i][photo]))] or titles), None)


def _require_closed_quotes(sheet: Sheet, finder: Finder) -> None:
    """A note may run over several lines, but not over lines that name photos."""
    for line, cells in sheet.rows if not sheet.title else ():
        inner = (
            re.split(f"[{sheets.SEPARATORS}]", text) for cell in cells if "\n" in cell for text in cell.split("\n")[1:]
        )
        rows = (p for p in inner if len(p) > 1 and (len(p) >= len(cells) or any(map(is_file_name, p))))
        swallowed = [part.strip(' "') for parts in rows for part in parts]
        if swallowed and any(finder.column(swallowed, sheet.path)):
            raise FedleafError(f"{sheet.path}, line {line}: a quote is not closed, and hides the next rows. Close it.")


def _require_width(sheet: Sheet, rows: Sequence[Row], header: Row | None) -> None:
    """A spare separator at a row's end is harmless, unless other rows show that the last column may be blank."""
    width = len(header.cells) if header else Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    may_end_blank = any(len(cells) == width and not cells[-1] for _, cells in rows)
    for line, cells in rows:
        if any(cells[width:]) or (may_end_blank and len(cells) > width):
            raise FedleafError(
                f"{sheet.path}, line {line}: this row has {len(cells)} cells, and the table {width} columns. "
                'Put "quotes" round a cell that holds a comma or another separator, or add the missing title.'
            )


def _value(cell: str) -> str:
    """Whole numbers lose the decimals that a spreadsheet gave them, and a cell that says "nothing" is empty."""
    return "" if cell.strip("-_ ").casefold() in _BLANKS else re.sub(r"^(\d+)[.,]0+$", r"\1", cell)
