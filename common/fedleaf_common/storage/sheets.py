"""Tables as spreadsheets save them, and cells that a spreadsheet will not run."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from fedleaf_common.errors import FedleafError

SUFFIXES = {".csv", ".tsv", ".xlsx", ".xlsm"}
SEPARATORS = "\t;|,"
"""In the order of preference: a comma is the likeliest to stand inside cells."""
MAX_BYTES = 200_000_000
MAX_ROWS = 500_000
MAX_COLUMNS = 2_500
_SAMPLE_CHARACTERS = 2**16
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    """A row's cells, and the line of the file on which it starts."""

    line: int
    cells: list[str]


class Sheet(NamedTuple):
    """A CSV file, or the worksheet of this `title`. It has the rows that hold anything, with their cells trimmed."""

    path: Path
    title: str
    rows: list[Row]


class NoTableError(FedleafError):
    """A file is not what its ending says."""


def read(path: Path) -> list[Sheet]:
    """The sheets of a workbook, or the one of a CSV file."""
    if path.stat().st_size > MAX_BYTES:
        raise FedleafError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Keep only the columns that matter.")
    if path.suffix.casefold().startswith(".xls"):
        return _worksheets(path)
    decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100).best()
    if decoded is None:
        raise NoTableError(f'{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it again as "CSV UTF-8".')
    text = str(decoded)
    sample = text[:_SAMPLE_CHARACTERS]
    separator = max(SEPARATORS, key=lambda mark: sum(len(row.cells) > 1 for row in _csv_rows(sample, mark, path)))
    return [_sheet(path, "", _csv_rows(text, separator, path))]


def legible(name: str, path: Path, line: int) -> str:
    """Refuse a name of which a spreadsheet saved letters as question marks."""
    if re.search(r"\?(\s*\?|\w)", name):
        raise FedleafError(
            f"{path}, line {line}: {name} has question marks for letters that the file's encoding lacks. "
            'Save the original again as "CSV UTF-8" or as .xlsx.'
        )
    return name


def csv_text(rows: Iterable[Sequence[str]]) -> str:
    """The rows as CSV, in which no cell is a formula."""
    lines = []
    for row in rows:  # Row by row: the writer quotes a carriage return only if its own lines end in one.
        line = io.StringIO()
        csv.writer(line).writerow(map(guarded, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def guarded(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip("'").startswith(_FORMULA_STARTS) else cell


def _csv_rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise FedleafError(f"{path}, line {line}: a cell does not end. Look for a quote that is not closed.") from error


def _worksheets(path: Path) -> list[Sheet]:
    import openpyxl

    sheets = []
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            closing(openpyxl.load_workbook(path, True, data_only=True)) as book,
        ):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs store a wrong size.
                cells = (["" if value is None else str(value) for value in row] for row in sheet.values)
                sheets.append(_sheet(path, sheet.title, itertools.starmap(Row, enumerate(cells, 1))))
    except FedleafError:
        raise
    except Exception as error:  # openpyxl passes on the errors of its zip and XML readers.
        raise NoTableError(f"{path} is damaged or has a password. Save it again as .xlsx or CSV.") from error
    return sheets


def _sheet(path: Path, title: str, rows: Iterable[Row]) -> Sheet:
    kept: list[Row] = []
    for line, cells in rows:
        if len(kept) >= MAX_ROWS or any(cells[MAX_COLUMNS:]):
            raise FedleafError(f"{path} is over the limit of {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. Split it.")
        if any(trimmed := [_unguarded(cell.strip()) for cell in cells[:MAX_COLUMNS]]):
            kept.append(Row(line, trimmed))
    return Sheet(path, title, kept)


def _unguarded(cell: str) -> str:
    return cell.removeprefix("'") if cell.lstrip("'").startswith(_FORMULA_STARTS) else cell
