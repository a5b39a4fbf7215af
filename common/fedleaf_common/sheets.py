"""CSV files as spreadsheets save them, and cells that a spreadsheet will not run."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedleaf_common.errors import FedleafError

SUFFIXES = {".csv", ".tsv"}
SEPARATORS = ",;\t|"
MAX_BYTES = 200_000_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Row = tuple[int, list[str]]
"""A line number and its cells."""


def read_text(path: Path, limit: int = -1) -> str:
    """A byte that is not Unicode becomes U+FFFD, and `require_text` refuses the cells that have one."""
    with path.open("rb") as file:
        data = file.read(limit)
    return data.decode(json.detect_encoding(data), errors="replace")


def rows_of(text: str, separator: str, path: Path) -> list[Row]:
    """The rows that hold anything, with their cells trimmed."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_unguarded(cell.strip()) for cell in row]) for row in reader]
    except csv.Error as error:
        raise FedleafError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from error
    return [row for row in rows if any(row[1])]


def require_text(cell: str, path: Path, line: int) -> str:
    if "\ufffd" in cell:
        raise FedleafError(f'{path} is not UTF-8 text (line {line}: {cell}). Save it again as "CSV UTF-8".')
    if "\n" in cell:
        raise FedleafError(f"{path}, line {line}: a name runs over several lines. Look for a quote that is not closed.")
    return cell


def csv_text(rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for row in rows:  # Row by row: the writer quotes a carriage return only if its own lines end in one.
        csv.writer(line := io.StringIO()).writerow(map(guarded, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def guarded(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip("'").startswith(_FORMULA_STARTS) else cell


def _unguarded(cell: str) -> str:
    return cell.removeprefix("'") if cell.lstrip("'").startswith(_FORMULA_STARTS) else cell
