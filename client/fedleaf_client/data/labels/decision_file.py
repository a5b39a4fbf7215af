"""The file in which `fedleaf review` keeps a person's decisions on labels. It may be edited in a spreadsheet."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files, sheets

Kind = Literal["relabel", "label", "new class", "confirm", "leave out"]

STEM = "fedleaf-review"
NAME = f"{STEM}.csv"
_TITLES = ("photo", "decision", "label", "was", "fingerprint")
_KINDS: dict[str, Kind] = {normalise(kind): kind for kind in get_args(Kind)}
_SAMPLE_BYTES = 2**16
_ROW_IN_CELL = re.compile(f"\\n.*[{sheets.SEPARATORS}]({'|'.join(_KINDS.values())})[{sheets.SEPARATORS}]")


class Decision(NamedTuple):
    """One row. `was` is the class under which the lab had filed the photo, and `others` are the user's own cells.

    A row has no `kind` once the user has cleared its decision and its label. It then only holds their notes.
    """

    photo: str
    kind: Kind | None
    label: str = ""
    was: str = ""
    fingerprint: str = ""
    others: tuple[str, ...] = ()
    line: int = 0


class Decisions(NamedTuple):
    """A file's rows, with what the user added: the titles of `other_columns`, and any rows `above` the header."""

    rows: Sequence[Decision] = ()
    other_columns: Sequence[str] = ()
    above: Sequence[Sequence[str]] = ()


def fingerprint_of(photo: Path) -> str:
    """A file's size and a digest of its middle, by which it is known when moved. Empty if it cannot be read."""
    with suppress(OSError), photo.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLE_BYTES) // 2)
        return f"{size}x{hashlib.sha256(file.read(_SAMPLE_BYTES)).hexdigest()[:16]}"
    return ""


def read(path: Path) -> Decisions:
    """The decisions in a file, which need not exist."""
    rows = sheets.read(path)[0].rows if path.exists() else []
    if not rows:
        return Decisions()
    header_at = next((at for at, row in enumerate(rows) if {"photo", "label"} <= {*map(normalise, row.cells)}), None)
    if header_at is None:
        raise FedleafError(f"{path} has lost its header. Make its first row: {', '.join(_TITLES)}.")
    header = rows[header_at].cells
    titles = list(map(normalise, header))
    if repeated := [title for title in _TITLES if titles.count(title) > 1]:
        raise FedleafError(f"{path} has two columns titled {repeated[0]}. Rename one.")
    body = [row for row in rows[header_at + 1 :] if row.cells != header]
    others = [title for title in header if normalise(title) not in _TITLES]
    return Decisions([_decision(row, titles, path) for row in body], others, [row.cells for row in rows[:header_at]])


def write(path: Path, decisions: Decisions) -> None:
    """Replace a file of decisions. It starts with the mark by which spreadsheets know UTF-8."""
    rows = ([row.photo, row.kind or "", row.label, row.was, row.fingerprint, *row.others] for row in decisions.rows)
    text = sheets.csv_text([*decisions.above, [*_TITLES, *decisions.other_columns], *rows])
    files.write_atomically(path, text.encode("utf-8-sig"))


def _decision(row: sheets.Row, titles: Sequence[str], path: Path) -> Decision:
    where = f"{path}, line {row.line}"
    if any(row.cells[len(titles) :]):
        raise FedleafError(f"{where}: this row has more cells than the header. Give each column a title.")
    cells = row.cells[: len(titles)] + [""] * (len(titles) - len(row.cells))
    named = dict(zip(titles, cells, strict=True))
    photo, written, label, was, fingerprint = (named.get(title, "") for title in _TITLES)
    if any(_ROW_IN_CELL.search(cell) for cell in cells):
        raise FedleafError(f"{where}: a quote is not closed, and hides the next rows. Close it.")
    others = tuple(cell for title, cell in zip(titles, cells, strict=True) if title not in _TITLES)
    if not (written or label):
        return Decision(photo, None, "", was, fingerprint, others, row.line)
    kind = _KINDS.get(normalise(written) or "relabel")
    if kind is None:
        raise FedleafError(f"{where}: {written} is no decision. Write one of: {', '.join(_KINDS.values())}.")
    if kind == "leave out" and label:
        raise FedleafError(f"{where}: the photo is both left out and labelled {label}. Clear one of the two cells.")
    if not label and kind not in ("leave out", "confirm"):
        raise FedleafError(f"{where}: the label is blank. Fill it in, or delete the row.")
    if kind == "new class":
        sheets.legible(label, path, row.line)
    return Decision(photo, kind, label, was, fingerprint.casefold(), others, row.line)
