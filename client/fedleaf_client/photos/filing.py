"""How a lab has filed its photos, whether in folders or in a CSV, before any of them is opened."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from fedleaf_common.names import words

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


class Filed(NamedTuple):
    """`spelling` is the class as it is written here. Photos of one `plot` may show the same plant."""

    path: Path
    spelling: str
    side: Side
    plot: str | None = None


class Skipped(NamedTuple):
    path: Path
    reason: str


@dataclass
class Filing:
    """`classes` gives each spelling's crop, if it has one, and its name. `given` are the sides that the user made.

    `folders` lead from the one that the user named down through its wrappers.
    """

    classes: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    photos: list[Filed] = field(default_factory=list)
    given: set[Side] = field(default_factory=set)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)

    def add_class(self, name: str, crop: str | None = None) -> str:
        """Returns the class's spelling, which names the `crop` if there is one, so that no two crops share it."""
        if crop is None or split_crop(name)[0]:
            spelling, parts = name, split_crop(name)
        elif rest := without_crop(name, crop):
            spelling, parts = name, (crop, rest)
        else:
            spelling, parts = f"{crop}{_CROP_MARK}{name}", (crop, name)
        self.classes.setdefault(spelling, parts)
        return spelling


def side_named(name: str) -> Side | None:
    """The side that `Train`, `valid` or `test_images` stands for."""
    telling = [word for word in words(name) if word not in _FILLERS]
    return _SIDES.get(telling[0]) if len(telling) == 1 else None


def split_crop(name: str) -> tuple[str | None, str]:
    """`Tomato___Late_blight` names a crop and a class; any other name is that of a class alone."""
    crop, _, rest = name.partition(_CROP_MARK)
    return (crop, rest) if _written(crop) and _written(rest) else (None, name)


def without_crop(name: str, crop: str) -> str | None:
    """`Late blight`, of `Tomato Late blight`. None unless the name starts with the crop's."""
    wanted = sorted(words(crop))
    for end in range(1, len(name)):
        if name[end] in " _-" and sorted(words(name[:end])) == wanted:
            return name[end:].strip(" _-") or None
    return None


def _written(part: str) -> bool:
    return bool(part.replace("_", "").replace("-", "").strip())
