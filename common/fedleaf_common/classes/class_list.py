"""The class names on which a federation has agreed. A coordinator publishes them; no lab answers."""

import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from fedleaf_common.classes.names import normalise
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import sheets
from fedleaf_common.storage.files import Record, Stored

MAX_CLASSES = 2000
_MAX_BYTES = 2**20
_NAME = r"^[^\x00-\x1f\x7f-\x9f]{1,200}$"
_TITLES = {"class", "classes", "classname", "label", "disease", "name"}


class AgreedClass(Record):
    """A class on the coordinator's list. One without a crop fits any."""

    crop: str | None = Field(pattern=_NAME)
    name: str = Field(pattern=_NAME)


class ClassList(Stored):
    """The coordinator's list of classes."""

    classes: tuple[AgreedClass, ...] = Field((), max_length=MAX_CLASSES)


def read_class_list(path: Path) -> ClassList:
    """Read the list that a coordinator wrote.

    A table with the columns crop and class, or a class on each line, alone or as `Crop___class`.
    """
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise FedleafError(
            f"{path} is no class list. Give a CSV or .xlsx file of at most 1 MB, with the columns crop and class."
        )
    book = sheets.read(path)
    for sheet in book:
        for start, (_, header) in enumerate(sheet.rows):
            titles = [normalise(title) for title in header]
            if known := {"class"}.intersection(titles) or _TITLES.intersection(titles):
                name = min(map(titles.index, known))
                crop = titles.index("crop") if "crop" in titles else -1
                rows = [(line, dict(enumerate(row))) for line, row in sheet.rows[start + 1 :] if row != header]
                for line, row in rows if not sheet.title else ():
                    if any(row[column] for column in row if column >= len(header)):
                        raise FedleafError(
                            f'{path}, line {line}: more cells than titles. Put "quotes" round a name with a comma.'
                        )
                return _checked([(line, row.get(crop, ""), row.get(name, "")) for line, row in rows], path)
    lines = [(line, list(filter(None, row))) for sheet in book for line, row in sheet.rows]
    if lines and all(len(row) > 1 for _, row in lines):
        raise FedleafError(f"{path} has several columns but no titles. Add a first line that says crop,class.")
    return _checked([(line, "", ", ".join(row)) for line, row in lines], path)


def _checked(written: Sequence[tuple[int, str, str]], path: Path) -> ClassList:
    classes = {}
    for line, crop, name in written:
        if "\n" in crop + name:
            raise FedleafError(
                f"{path}, line {line}: a name runs over several lines. Look for a quote that is not closed."
            )
        crop, name = (" ".join(sheets.legible(cell, path, line).split()) for cell in (crop, name))
        if "___" in name:
            crop, _, name = name.partition("___")
        if any(cell and not re.match(_NAME, cell) for cell in (crop, name)):
            raise FedleafError(f"{path}, line {line}: a name is too long or holds a control character. Type it again.")
        if normalise(name):
            classes[normalise(crop), normalise(name)] = {"crop": crop or None, "name": name}
    if not classes:
        raise FedleafError(f"{path} names no class. Write crop,class on its first line, and a class on each other.")
    return validate(ClassList, {"classes": list(classes.values())}, str(path))
