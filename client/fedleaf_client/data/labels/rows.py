"""From a table's rows to photos with their classes, sides, crops and plots."""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fedleaf_client.data.labels.columns import Roles
from fedleaf_client.data.labels.file_index import Filed, FileIndex, Side, Skipped, some
from fedleaf_client.data.labels.finder import Finder
from fedleaf_client.data.labels.lab_folder import LabFolder
from fedleaf_client.data.labels.tables import Column, Table
from fedleaf_common.classes.names import normalise, words
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import sheets

_NAMES_FILE = re.compile("label|class|name|map|categor|disease", re.IGNORECASE)
_MAX_NAMES_BYTES = 2**20


def add_rows(file_index: FileIndex, table: Table, roles: Roles, lab: LabFolder, finder: Finder) -> None:
    """File the photos of a table that has one column of classes."""
    (label,) = roles.classes
    classes = _classes(table, label, lab)
    crops = _filled(table, roles.crop, "crop", lab)
    plots = roles.plot.cells if roles.plot else [""] * len(classes)
    folder_side = cache(lab.side_at)
    by_photo = defaultdict(list)
    for row, side in enumerate(sides_of(table, roles, lab)):
        photo = _one_photo(table, row, side, label.cells[row], lab, finder)
        by_photo[photo].append((row, side or folder_side(photo.parent) or "train"))
    for photo, rows in by_photo.items():
        row = next((row for row, _ in rows if classes[row]), rows[0][0])
        names = {normalise(name): name for row, _ in rows for name in classes[row]}
        if len(names) == 1:
            spelling = file_index.add_class(classes[row][0], crops[row] or None)
            file_index.photos += [
                Filed(photo, spelling, side, plots[row]) for side in dict.fromkeys(s for _, s in rows)
            ]
        else:
            why = (
                f"several diseases or classes ({some(names.values())}), and a model learns one" if names else "no class"
            )
            file_index.skipped.append(Skipped(photo, f"line {table.lines[row]} of {table.name} gives it {why}"))
            file_index.unlabelled[photo] = Filed(photo, "", rows[0][1], plots[row])
    for line, cell in table.missing:
        if cell:
            reason = f"line {line} of {table.name} lists it, but there is no such photo"
            file_index.skipped.append(Skipped(lab.top.path / cell, reason))
    file_index.leave_out(
        f"Rows of {table.name} that name no photo", [f"line {n}" for n, cell in table.missing if not cell]
    )
    again = [f"line {table.lines[row]}" for rows in by_photo.values() for row, _ in rows[1:]]
    file_index.leave_out(f"Rows of {table.name} that list a photo again, as the boxes of a detection export do,", again)


def own_side(table: Table, lab: LabFolder) -> Side | None:
    """The side that a worksheet's title, a table's name or its folder gives."""
    return lab.side(table.name.partition("#")[2]) or lab.side_at(table.path.with_suffix(""))


def sides_of(table: Table, roles: Roles, lab: LabFolder) -> list[Side | None]:
    """Each row's side: that in its split column, or else the table's own."""
    if not roles.split:
        return [own_side(table, lab)] * len(table.lines)
    written = _filled(table, roles.split, "split", lab)
    meanings = {value: lab.side(value) for value, _ in Counter(written).most_common()}
    if unknown := [value for value, side in meanings.items() if not side]:
        line = table.lines[min(map(written.index, unknown))]
        raise lab.refusal(
            f"{table.path}, line {line}: {roles.split.title} holds {some(unknown)}, and a split is train, val or test.",
            lab.as_sides(meanings) | {"It is no split": {"split_column": "none"}},
        )
    return [meanings[value] for value in written]


def _filled(table: Table, column: Column | None, role: str, lab: LabFolder) -> list[str]:
    if column is None:
        return [""] * len(table.lines)
    _require_legible(table, column)
    if "" in column.cells:
        raise lab.refusal(
            f"{table.path}, line {table.lines[column.cells.index('')]}: the {role} in {column.title} is blank, as "
            "merged cells leave it. Fill it in on every row, or do without it.",
            {f"The table gives no {role}": {f"{role}_column": "none"}},
        )
    return column.cells


def _require_legible(table: Table, column: Column) -> None:
    for line, cell in zip(table.lines, column.cells, strict=True):
        sheets.legible(cell, table.path, line)


def _classes(table: Table, label: Column, lab: LabFolder) -> list[list[str]]:
    """Each row's classes: none, one, or several."""
    _require_legible(table, label)
    distinct = set(label.cells) - {""}
    known = set(map(normalise, distinct))
    read = {number: [name] for number, name in _numbered_names(table, distinct, lab).items()}
    read[""] = []
    for line, cell in zip(table.lines, label.cells, strict=True):
        if cell not in read:
            names = _in_json(cell) if re.match(r"""[\[{]\s*["'{\[\]}]""", cell) else _in_text(cell, known)
            if names is None:
                raise FedleafError(
                    f"{table.path}, line {line}: {label.title} holds JSON that is more than a class, as the boxes of a "
                    "detection export are. Export one class for each photo."
                )
            read[cell] = names
    return [read[cell] for cell in label.cells]


def _in_text(cell: str, known: set[str]) -> list[str]:
    """`rust;scab` is two classes. So is `rust, scab` if either is a class by itself, and `rust scab` if both are."""
    for marks, enough in ((r"[,+&/]| and ", any), (r"\s", all)):
        parts = [part.strip() for part in re.split(marks, cell) if part.strip()]
        if len(parts) > 1 and enough(normalise(part) in known for part in parts):
            return parts
    return [" ".join(part.split()) for part in re.split("[;|]", cell) if part.strip()]


def _in_json(cell: str) -> list[str] | None:
    """The names in `["rust"]`, `{"choices": ["rust"]}` and the like. None for anything richer."""
    try:
        value = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    while isinstance(value, dict | list) and len(value) == 1:
        (value,) = value.values() if isinstance(value, dict) else value
    names = list(value) if isinstance(value, list) or value == {} else [value]
    return list(filter(normalise, names)) if all(isinstance(name, str) for name in names) else None


def _one_photo(table: Table, row: int, side: Side | None, name: str, lab: LabFolder, finder: Finder) -> Path:
    """Of several photos of one name, that in a folder named as its class, in the row's side, and under the table."""
    found = table.found[row]
    cell = table.photo.cells[row]
    if len(found) > 1:
        found = finder.in_folder(cell, name, table.path) or found
        found = [path for path in found if side and lab.side_at(path.parent) == side] or found
        found = [path for path in found if table.path.parent in path.parents] or found
    if len(found) > 1:
        raise FedleafError(
            f"{table.path}, line {table.lines[row]}: {cell} could be {found[0]} or {found[1]}. "
            "Write its folder and ending too."
        )
    return found[0]


def _numbered_names(table: Table, numbers: set[str], lab: LabFolder) -> dict[str, str]:
    """For numbered classes, the names in a JSON file beside the table or at the top."""
    if not all(number.isdecimal() for number in numbers):
        return {}
    near = (
        path for folder in lab.top.walk() if folder.path in (table.path.parent, lab.top.path) for path in folder.files
    )
    files = [
        path for path in near if path.suffix.casefold() == ".json" and _NAMES_FILE.search(" ".join(words(path.stem)))
    ]
    found = {path: names for path in files if path.stat().st_size < _MAX_NAMES_BYTES and (names := _names_in(path))}
    if not found:
        return {}
    path, names = next(iter(found.items()))
    if any(other != names for other in found.values()):
        raise FedleafError(f"{' and '.join(map(str, found))} name the classes differently. Move all but one away.")
    if missing := sorted(number for number in numbers if not normalise(names.get(number.lstrip("0"), ""))):
        raise FedleafError(f"{table.path} uses the class {missing[0]}, which {path} does not name. Add it there.")
    return {number: names[number.lstrip("0")] for number in numbers}


def _names_in(path: Path) -> dict[str, str]:
    """By number without leading zeros. The file may pair them either way round, or list the names."""
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FedleafError(f'{path} is not valid JSON: {error}. Write the classes as {{"0": "rust"}}.') from error
    pairs: Sequence[tuple[object, object]] = list(
        enumerate(data) if isinstance(data, list) else data.items() if isinstance(data, dict) else ()
    )
    for ordered in (pairs, [pair[::-1] for pair in pairs]):
        if all(str(number).strip().isdecimal() and isinstance(name, str) for number, name in ordered):
            return {str(number).strip().lstrip("0"): str(name).strip() for number, name in ordered}
    raise FedleafError(f'{path} does not pair numbers with names. Write it as {{"0": "rust"}}, or move it away.')
