"""Photos whose classes stand in a CSV."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.photos import folders
from fedleaf_client.photos.columns import Table
from fedleaf_client.photos.filing import Filed, Filing, Side, Skipped, side_named
from fedleaf_client.photos.finder import Finder
from fedleaf_common.errors import FedleafError
from fedleaf_common.names import normalise, words
from fedleaf_common.sheets import require_text

_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_NAMES_FILE = re.compile("label|class|name|map|categor|disease", re.IGNORECASE)
_MAX_NAMES_BYTES = 2**20


def from_tables(labelled: Sequence[tuple[Table, int]], finder: Finder) -> Filing:
    """Each table comes with its label column. Several must each be for one side, as train.csv and test.csv are."""
    sides = [_side_of(table.path, finder) for table, _ in labelled]
    if len(labelled) > 1 and (None in sides or len(set(sides)) < len(sides)):
        choices = " or ".join(str(table.path) for table, _ in labelled)
        raise FedleafError(f"{finder.folder} is ambiguous: several files label its photos. Give one: {choices}.")
    filing = Filing()
    for table, label in labelled:
        _add_rows(filing, table, label, finder)
    filing.photos = list(dict.fromkeys(filing.photos))
    filing.given = {photo.side for photo in filing.photos}
    filing.notes.append(f"Classes come from {' and '.join(folders.shown(t.path, finder.folder) for t, _ in labelled)}.")
    return filing


def plots_in(tables: Sequence[Table], finder: Finder) -> dict[Path, str]:
    """Each listed photo's plant or plot, for a lab whose classes come from its folders."""
    return {
        path: plot
        for table in tables
        if table.plot is not None
        for paths, plot in zip(
            finder.column(table.cells(table.photo), table.path), _column(table, table.plot), strict=True
        )
        for path in paths
        if plot
    }


def _add_rows(filing: Filing, table: Table, label: int, finder: Finder) -> None:
    labels, crops, plots = _column(table, label), _column(table, table.crop), _column(table, table.plot)
    names, own_side = _class_names(table.path, labels, finder), _side_of(table.path, finder)
    # A column such as "side" may well hold upper and lower.
    sides = _column(table, table.side) if any(map(side_named, _column(table, table.side))) else [""] * len(labels)
    counts = Counter(labels)
    if len(labels) > 20 and len(counts) > 0.8 * len(labels):
        raise FedleafError(f'{table.path} gives nearly every photo its own class. Title the classes\' column "label".')
    cells = [
        require_text(cell, table.path, row[0]) for cell, row in zip(table.cells(table.photo), table.rows, strict=True)
    ]
    for (line, _), cell, candidates, name, crop, plot, written in zip(
        table.rows, cells, finder.column(cells, table.path), labels, crops, plots, sides, strict=True
    ):
        where = f"line {line} of {table.path.name}"
        if written and not side_named(written):
            raise FedleafError(f"{table.path}, line {line}: {written} is no side. Write train, val or test.")
        side = side_named(written) or own_side
        found = _narrowed(candidates, side, name, finder)
        if len(found) > 1:
            raise FedleafError(
                f"{table.path}, line {line}: {cell} could be {found[0]} or {found[1]}. Write its folder and ending too."
            )
        if not found:
            filing.skipped += [Skipped(finder.folder / cell, f"{where} lists it, but there is no such photo")] * bool(
                cell
            )
        elif not name:
            filing.skipped.append(Skipped(found[0], f"{where} gives it no class"))
        else:
            spelling = filing.add_class(names.get(name, name), crop or None)
            filing.photos.append(Filed(found[0], spelling, side or _side_of(found[0].parent, finder) or "train", plot))


def _column(table: Table, column: int | None) -> list[str]:
    """Whole numbers lose the decimals that a spreadsheet gave them, and a cell that says "nothing" is empty."""
    if column is None:
        return [""] * len(table.rows)
    cells = [require_text(cell, table.path, row[0]) for cell, row in zip(table.cells(column), table.rows, strict=True)]
    return ["" if normalise(cell) in _BLANKS else re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in cells]


def _narrowed(found: list[Path], side: Side | None, name: str, finder: Finder) -> list[Path]:
    """Of several photos of one name, those in the row's side, and then those in a folder named as its class."""
    if len(found) > 1:
        found = [path for path in found if side and _side_of(path.parent, finder) == side] or found
        found = [path for path in found if normalise(path.parent.name) == normalise(name)] or found
    return found


def _side_of(path: Path, finder: Finder) -> Side | None:
    """The side that a file's or folder's own name gives, or else a folder between it and the lab's."""
    parts = path.with_suffix("").relative_to(finder.folder).parts if finder.folder in path.parents else ()
    return next(filter(None, map(side_named, reversed(parts))), None)


def _class_names(table: Path, labels: Sequence[str], finder: Finder) -> dict[str, str]:
    """For numbered classes, the names in a JSON file beside the table, written either way round or as a list."""
    numbers = set(labels) - {""}
    if not all(number.isdecimal() for number in numbers):
        return {}
    paths = {path for folder in (table.parent, finder.folder) for path in folders.files_in(folder)}
    files = sorted(p for p in paths if p.suffix.casefold() == ".json" and _NAMES_FILE.search(" ".join(words(p.stem))))
    found = {path: names for path in files if path.stat().st_size < _MAX_NAMES_BYTES and (names := _names_in(path))}
    if not found:
        return {}
    path, names = next(iter(found.items()))
    if any(other != names for other in found.values()):
        raise FedleafError(f"{' and '.join(map(str, found))} name the classes differently. Move all but one away.")
    if missing := sorted(number for number in numbers if not normalise(names.get(str(int(number)), ""))):
        raise FedleafError(f"{table} uses the class {missing[0]}, which {path} does not name. Add it there.")
    return {number: names[str(int(number))] for number in numbers}


def _names_in(path: Path) -> dict[str, str]:
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise FedleafError(
            f'{path} is not valid JSON in UTF-8: {error}. Write the classes as {{"0": "rust", "1": "healthy"}}.'
        ) from error
    pairs = list(enumerate(data) if isinstance(data, list) else data.items() if isinstance(data, dict) else ())
    for ordered in (pairs, [pair[::-1] for pair in pairs]):
        if all(str(number).strip().isdecimal() and isinstance(name, str) for number, name in ordered):
            return {str(int(number)): str(name).strip() for number, name in ordered}
    raise FedleafError(f'{path} does not pair numbers with names. Write it as {{"0": "rust"}}, or move it away.')
