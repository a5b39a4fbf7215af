"""The ways in which the benchmarks divide real photos among labs."""

import random
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import typer

CROPS = {"groundnut": "groundnut/*", "coffee": "coffee/*", "beans": "beans/*", "tomato": "plantvillage/Tomato___*"}
_OTHER_CROPS = {crop.lower(): f"plantvillage/{crop}___*" for crop in ("Apple", "Corn", "Pepper_bell", "Potato")}
_RECIPE_CROPS = {"groundnut": CROPS["groundnut"], "tomato": "plantvillage/Tomato___[BELh]*"}
_SOURCES = {
    "potato-plantvillage": "plantvillage/Potato___*",
    "potato-pakistan": "potato-pakistan/*",
    "potato-java": "potato-java/*",
    "corn-plantvillage": "plantvillage/Corn___[CGN]*",
    "corn-plantdoc": "plantdoc/*",
}
_UNTAUGHT = ("late_blight", "gray_leaf_spot")
_TRAIN = 20
_SOURCE_TEST = 30
TEST = slice(60, 100)
DEVELOPMENT = slice(100, 130)


class Scenario(StrEnum):
    """A way of dividing the photos among labs. docs/benchmarks.md describes each."""

    TWELVE = "twelve"
    IN_ORDER = "in-order"
    SOURCES = "sources"
    NEW_DISEASE = "new-disease"
    OTHER_CROPS = "other-crops"
    LACKING = "lacking"
    NEVER_MEET = "never-meet"
    APART = "apart"
    TWO = "two"
    THREE = "three"
    RECIPES = "recipes"
    UNEQUAL = "unequal"
    UNEQUAL_APART = "unequal-apart"


class _Holding(NamedTuple):
    """One lab's photos of one class."""

    lab: str
    crop: str | None
    label: str
    train: Sequence[Path]
    test: Sequence[Path]


def classes_of(leaves: Path, pattern: str, seed: int = 0) -> Iterator[tuple[str, list[Path]]]:
    """Each class folder that matches, with its photos in a fixed random order."""
    folders = sorted(leaves.glob(pattern))
    if not folders:
        raise typer.BadParameter(f"{leaves} has no {pattern}; docs/benchmarks.md gives its layout.")
    for folder in folders:
        photos = sorted(folder.glob("*.jpg"))
        random.Random(seed).shuffle(photos)
        yield folder.name, photos


def _equal_labs(
    leaves: Path, scored: slice, seed: int, crops: Mapping[str, str], labs: int, lacks: Callable[[int, int], bool]
) -> Iterator[_Holding]:
    for crop, pattern in crops.items():
        for index, (label, photos) in enumerate(classes_of(leaves, pattern, seed)):
            for lab in range(labs):
                train = [] if lacks(lab, index) else photos[lab * _TRAIN :][:_TRAIN]
                yield _Holding(f"{crop}-{lab + 1}", crop, label, train, photos[scored])


def _labs_in_order(leaves: Path, seed: int) -> Iterator[_Holding]:
    """The twelve labs, with each class's first files to train on and its last to test: other plants, on other days."""
    for crop, pattern in CROPS.items():
        for label, shuffled in classes_of(leaves, pattern, seed):
            ordered = sorted(shuffled)
            first = [photo for photo in shuffled if photo in ordered[: TEST.start]]
            last = ordered[TEST.start :][TEST.start - TEST.stop :]
            for lab in range(3):
                yield _Holding(f"{crop}-{lab + 1}", crop, label, first[lab * _TRAIN :][:_TRAIN], last)


def _source_labs(leaves: Path, seed: int, untaught: Sequence[str]) -> Iterator[_Holding]:
    """A lab for each source of potato and corn photos. Each wants all its crop's classes."""
    found = {
        lab: {label.split("___")[-1].lower(): photos for label, photos in classes_of(leaves, pattern, seed)}
        for lab, pattern in _SOURCES.items()
    }
    for lab, own in found.items():
        crop = lab.partition("-")[0]
        for label in {label for other, classes in found.items() if other.startswith(crop) for label in classes}:
            photos = own.get(label, [])
            count = min(_TRAIN, len(photos) * 3 // 5)
            yield _Holding(lab, crop, label, [] if label in untaught else photos[:count], photos[count:][:_SOURCE_TEST])


def _unequal_labs(leaves: Path, scored: slice, *, overlap: bool) -> Iterator[_Holding]:
    """A groundnut lab of 35 photos beside one of 1,750, which has groundnut photos too or none."""
    others = []
    for label, photos in classes_of(leaves, CROPS["groundnut"]):
        yield _Holding("small", "groundnut", label, photos[:7], photos[scored])
        if overlap:
            others.append(_Holding("large", None, f"groundnut___{label}", photos[7:60] + photos[130:], []))
    plantvillage = list(classes_of(leaves, "plantvillage/*"))
    each, extra = divmod(1750 - sum(len(holding.train) for holding in others), len(plantvillage))
    for index, (label, photos) in enumerate(plantvillage):
        count = each + 1 if index < extra else each
        others.append(_Holding("large", None, label, photos[:count], photos[-10:]))
    yield from others


def _holdings(scenario: Scenario, leaves: Path, scored: slice, seed: int) -> Iterator[_Holding]:
    match scenario:
        case Scenario.IN_ORDER:
            return _labs_in_order(leaves, seed)
        case Scenario.SOURCES | Scenario.NEW_DISEASE:
            return _source_labs(leaves, seed, _UNTAUGHT if scenario is Scenario.NEW_DISEASE else ())
        case Scenario.TWELVE:
            return _equal_labs(leaves, scored, seed, CROPS, 3, lambda lab, index: False)
        case Scenario.OTHER_CROPS:
            return _equal_labs(leaves, scored, seed, _OTHER_CROPS, 3, lambda lab, index: False)
        case Scenario.LACKING:
            return _equal_labs(leaves, scored, seed, CROPS, 3, lambda lab, index: index % 3 == lab)
        case Scenario.NEVER_MEET:
            return _equal_labs(leaves, scored, seed, CROPS, 3, lambda lab, index: index == min(lab, 1))
        case Scenario.APART:
            return _equal_labs(leaves, scored, seed, CROPS, 1, lambda lab, index: False)
        case Scenario.TWO | Scenario.THREE:
            labs = 2 if scenario is Scenario.TWO else 3
            return _equal_labs(leaves, scored, seed, {"groundnut": CROPS["groundnut"]}, labs, lambda lab, index: False)
        case Scenario.RECIPES:
            return _equal_labs(leaves, scored, seed, _RECIPE_CROPS, 2, lambda lab, index: False)
        case Scenario.UNEQUAL | Scenario.UNEQUAL_APART:
            return _unequal_labs(leaves, scored, overlap=scenario is Scenario.UNEQUAL)


def lay_out(scenario: Scenario, leaves: Path, root: Path, *, development: bool = False, seed: int = 0) -> list[Path]:
    """Copy a scenario's photos into a folder for each lab."""
    for holding in _holdings(scenario, leaves, DEVELOPMENT if development else TEST, seed):
        for side, photos in (("train", holding.train), ("test", holding.test)):
            folder = root / holding.lab / side / holding.label
            folder.mkdir(parents=True)
            for photo in photos:
                shutil.copy(photo, folder)
        if holding.crop:
            (root / holding.lab / "lab.toml").write_text(f'crop = "{holding.crop}"\n')
    return sorted(root.iterdir())
