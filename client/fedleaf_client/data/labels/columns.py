"""Which of a table's columns give the class, the side, the crop and the plot. What lab.toml says comes first."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fedleaf_client.data.labels.file_index import some
from fedleaf_client.data.labels.lab_folder import Choices, LabFolder
from fedleaf_client.data.labels.tables import Column, Table
from fedleaf_common.classes.names import normalise, words
from fedleaf_common.errors import FedleafError

_FILLERS = {"id", "name", "code", "no", "nr", "num", "number", "type", "leaf", "image", "photo"}
_LABEL = {"label", "labels", "disease", "diseases", "diagnosis", "enfermedad", "maladie", "doença", "etiqueta"}
_CLASS = _LABEL | {"class", "classname", "target", "choice", "clase", "classe", "corrected", "correction"}
_BESIDE_CLASS = {"true", "correct", "new", "final", "predicted", "plant"}
_NAMES = _CLASS | {
    "category",
    "species",
    "scientific",
    "common",
    "english",
    "description",
    "text",
    "nombre",
    "nom",
    "nome",
}
_YES = {"1", "true", "yes", "x"}
_NO = {"0", "false", "no", ""}
_FEW_ROWS = 20


class Roles(NamedTuple):
    """What a table's columns stand for.

    `classes` holds each column that could give the class. They are `titled` as that, or only look the part.
    """

    classes: list[Column]
    titled: bool
    split: Column | None
    crop: Column | None
    plot: Column | None


def roles_of(table: Table, lab: LabFolder) -> Roles:
    """Find the roles of a table's columns."""
    chosen = {key: _chosen(table, wanted) for key, wanted in lab.lab_file.labels if key.endswith("_column") and wanted}
    free = [column for column in table.others if column not in chosen.values()]
    split = chosen.get("split_column", next((column for column in free if _is_split(column, lab)), None))
    crop = chosen.get("crop_column", _first(free, {"crop", "species"}))
    # The wider first: plants are often numbered anew in each plot.
    plot = chosen.get("plot_column", _first(free, {"plot", "plotid"}) or _first(free, {"plant", "plantid", "tree"}))
    if plot and "plot_column" not in chosen and _title(plot) == ["plant"] and _holds_words(plot):
        choices: Choices = {
            "They are crops": {"crop_column": plot.key},
            "They tell plants apart": {"plot_column": plot.key},
        }
        raise lab.refusal(f"{table.path} is ambiguous: {plot.title} holds words, such as {some(plot.cells)}.", choices)
    if "class_column" in chosen:
        column = chosen["class_column"]
        return Roles([column] if column else [], True, split, crop, plot)
    classes, titled = _class_columns([column for column in free if column not in (split, plot)], crop)
    if known := [column for column in classes if all(map(lab.is_class, set(column.cells) - {""}))]:
        classes = known
        titled = True
    return Roles(classes, titled, split, None if crop in classes else crop, plot)


def _class_columns(columns: Sequence[Column], crop: Column | None) -> tuple[list[Column], bool]:
    """The columns that could give the class, and whether more than their looks says so."""
    flags = _flags(columns)
    one_hot = [_one_hot(flags)] if flags else []
    plain = [column for column in columns if column not in flags]
    titled = [column for column in plain if _is_titled_class(column)]
    if len(flags) > 2:  # Two, such as sun and shade, exclude each other too easily.
        titled += [c for c in one_hot if sum(cell != "" and ";" not in cell for cell in c.cells) >= 0.8 * len(c.cells)]
    classes = _distinct(titled)
    if len(classes) == 1 and (names := [c for c in plain if _sorts_photos(c) and _spells_out(c, classes[0])]):
        # A farm or a photographer can go with the numbers too.
        return [column for column in names if _NAMES.issuperset(_title(column))] or [*classes, *names], True
    if classes:
        return classes, True
    return _distinct([column for column in (*one_hot, *plain) if column is not crop and _sorts_photos(column)]), False


def one_to_one(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two columns divide the rows alike."""
    pairs = {(normalise(a), normalise(b)) for a, b in set(zip(first, second, strict=True))}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _chosen(table: Table, wanted: str | int | tuple[str, ...]) -> Column | None:
    """None for "none", and where this table lacks the column."""
    if isinstance(wanted, tuple):
        columns = [column for title in wanted if (column := _chosen(table, title))]
        return _one_hot(columns) if columns else None
    return next((column for column in table.others if column.is_named(wanted)), None)


def require_chosen(tables: Sequence[Table], lab: LabFolder) -> None:
    """Refuse a column in lab.toml that no table has."""
    columns = [column for table in tables for column in (table.photo, *table.others)]
    for key, wanted in lab.lab_file.labels:
        if key.endswith("_column") and wanted and str(wanted).casefold() != "none":
            for title in wanted if isinstance(wanted, tuple) else [wanted]:
                if not any(column.is_named(title) for column in columns):
                    raise FedleafError(
                        f"{lab.lab_file_path}: {key} is {title}, but no table that names photos has such a column. "
                        f"Choose from: {', '.join(dict.fromkeys(str(column.key) for column in columns))}."
                    )


def _is_titled_class(column: Column) -> bool:
    """As `Disease name` and `image_class_label` are, and `disease severity` and a yes-or-no `has disease` are not."""
    ends_as_label = _LABEL.intersection(_title(column)[-1:]) and not _is_flag(column)
    return bool(ends_as_label) or _is_titled(column, _CLASS, _BESIDE_CLASS)


def _is_flag(column: Column) -> bool:
    return isinstance(column.key, str) and {cell.casefold() for cell in set(column.cells)} <= _YES | _NO


def _flags(columns: Sequence[Column]) -> list[Column]:
    """The 0/1 columns, if there are several, less any that says yes to every row beside others that vary."""
    flags = [column for column in columns if _is_flag(column) and not _is_titled(column, _CLASS, _BESIDE_CLASS)]
    if any(len(set(column.cells)) > 1 for column in flags):
        flags = [column for column in flags if not {cell.casefold() for cell in column.cells} <= _YES]
    return flags if len(flags) > 1 else []


def _one_hot(columns: Sequence[Column]) -> Column:
    """One column from a 0/1 column for each class. A survey tool titles those `disease/rust`."""
    titles = [str(column.key) for column in columns]
    rows = zip(*(column.cells for column in columns), strict=True)
    names = [title.rpartition("/")[2] for title in titles] if all("/" in title for title in titles) else titles
    marked = ([name for name, cell in zip(names, row, strict=True) if cell.casefold() in _YES] for row in rows)
    return Column(titles, 0, [";".join(own) for own in marked])


def _distinct(columns: Sequence[Column]) -> list[Column]:
    """Without the columns that only repeat another, or give codes for it."""
    unique = {tuple(map(normalise, column.cells)): column for column in reversed(columns)}.values()
    return [column for column in columns if column in unique and not any(_spells_out(c, column) for c in unique)]


def _spells_out(names: Column, codes: Column) -> bool:
    return _holds_codes(codes) and not _holds_codes(names) and one_to_one(names.cells, codes.cells)


def _holds_codes(column: Column) -> bool:
    return all(cell.isdecimal() for cell in column.cells if cell) or "code" in words(str(column.key))


def _sorts_photos(column: Column) -> bool:
    """Whether a column has values that recur, or may in so few rows, and are no dates or measurements."""
    counts = Counter(filter(None, column.cells))
    recur = len(counts) <= 0.8 * counts.total() or (len(column.cells) <= _FEW_ROWS and not _holds_codes(column))
    measured = all(re.match(r"-?\d+[-/.:,]\d", value) for value in counts)
    return len(counts) > 1 and recur and not measured


def _is_split(column: Column, lab: LabFolder) -> bool:
    """By its title, or by its values. The title "side" alone is not enough: that may be a leaf's upper or lower."""
    values = set(filter(None, column.cells))
    by_values = 1 < len(set(column.cells)) < 10 and 2 * sum(bool(lab.side(value)) for value in values) >= len(values)
    return by_values or _is_titled(column, {"split", "set", "subset", "partition"}, {"data", "dataset"})


def _holds_words(column: Column) -> bool:
    is_identifier = {"id", "code", "no"}.intersection(words(str(column.key)))
    return not is_identifier and all(len(cell) > 2 and not any(map(str.isdigit, cell)) for cell in column.cells if cell)


def _first(columns: Sequence[Column], names: set[str]) -> Column | None:
    return next((column for column in columns if _is_titled(column, names, set())), None)


def _is_titled(column: Column, names: set[str], beside: set[str]) -> bool:
    title = set(_title(column))
    return bool(title & names) and title <= names | beside


def _title(column: Column) -> list[str]:
    """The telling words of a title, without the group that a survey tool puts before it."""
    parts = ([word for word in words(part) if word not in _FILLERS] for part in re.split(r"[/:.\-]", str(column.key)))
    return next(filter(None, reversed(list(parts))), [])
