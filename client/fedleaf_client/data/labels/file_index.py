"""How a lab has filed its photos, whether in folders or in a table, before any of them is opened."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from fedleaf_client.data.labels.decision_file import Decision
from fedleaf_common.classes.class_list import MAX_CLASSES
from fedleaf_common.classes.names import words
from fedleaf_common.errors import FedleafError

Side = Literal["train", "validation", "test"]

_SIDES: dict[str, Side] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_FILLERS = {"images", "image", "imgs", "img", "photos", "set", "data", "dataset", "split", "labels"}
_CROP_MARK = "___"
_EXAMPLES = 3


class Filed(NamedTuple):
    """A photo's path with its label.

    `spelling` is the class as it is written here. Photos of one `plot` may show the same plant.
    """

    path: Path
    spelling: str
    side: Side
    plot: str | None = None


class Skipped(NamedTuple):
    """A file that is not used, and why."""

    path: Path
    reason: str


@dataclass
class FileIndex:
    """All that a lab has filed, before any photo is opened.

    `classes` gives each spelling's crop, if it has one, and its name. `given` are the sides that the user made.

    `reading` says where the labels came from, and `notes` what was not used, apart from the `skipped`.
    The `unlabelled` photos have an empty spelling, and the side and the plot that they would take with a label.
    `decisions` are those that were laid over the labels.
    """

    classes: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    photos: list[Filed] = field(default_factory=list)
    given: set[Side] = field(default_factory=set)
    skipped: list[Skipped] = field(default_factory=list)
    unlabelled: dict[Path, Filed] = field(default_factory=dict)
    reading: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    decisions: tuple[Decision, ...] = ()

    def leave_out(self, what: str, items: Sequence[str]) -> None:
        """Note that these items are not used, with their number and a few examples."""
        if items:
            more = ", ..." if len(items) > _EXAMPLES else ""
            self.notes.append(f"{what} are not used ({len(items):,}): {', '.join(items[:_EXAMPLES])}{more}")

    def add_class(self, name: str, crop: str | None = None) -> str:
        """Record a class.

        Returns the class's spelling, which names the `crop` if there is one, so that no two crops share it.
        """
        if crop is None or split_crop(name)[0]:
            spelling = name
            parts = split_crop(name)
        elif rest := without_crop(name, crop):
            spelling = name
            parts = (crop, rest)
        else:
            spelling = f"{crop}{_CROP_MARK}{name}"
            parts = (crop, name)
        self.classes.setdefault(spelling, parts)
        if len(self.classes) > MAX_CLASSES:
            raise FedleafError(
                f"There are over {MAX_CLASSES:,} classes, which is the limit, such as {spelling}. If those are no "
                "classes, give the right class_column or class_level under [labels] in lab.toml."
            )
        return spelling


def side_named(name: str) -> Side | None:
    """The side that `Train`, `valid`, `test_images` or `val_fold0` stands for."""
    telling = [word for word in words(re.sub(r"(subset|fold)_?\d+$", "", name)) if word not in _FILLERS]
    return _SIDES.get(telling[0]) if len(telling) == 1 else None


def split_crop(name: str) -> tuple[str | None, str]:
    """The crop, if any, and the class in a name.

    `Tomato___Late_blight` names a crop and a class; any other name is that of a class alone.
    """
    crop, _, rest = name.partition(_CROP_MARK)
    return (crop, rest) if _written(crop) and _written(rest) else (None, name)


def without_crop(name: str, crop: str) -> str | None:
    """A class's name without the crop that it starts with.

    `Late blight`, of `Tomato Late blight`. None unless the name starts with the crop's.
    """
    wanted = sorted(words(crop))
    for end in range(1, len(name)):
        if name[end] in " _-" and sorted(words(name[:end])) == wanted:
            return name[end:].strip(" _-") or None
    return None


def _written(part: str) -> bool:
    return bool(part.replace("_", "").replace("-", "").strip())


def toml(value: object) -> str:
    """A value as it is written in lab.toml."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def some(values: Iterable[str]) -> str:
    """A few of the distinct values, for a message."""
    distinct = [value[:60] for value in dict.fromkeys(values) if value]
    return ", ".join(distinct[:4]) + (f" and {len(distinct) - 4:,} more" if len(distinct) > 4 else "")
