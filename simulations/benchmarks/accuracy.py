"""The measurements in docs/benchmarks.md, on real photos.

    python -m benchmarks.accuracy SCENARIO LEAVES OUT [-- options for fedleaf simulate]

Each lays out its labs, runs `fedleaf simulate` on them in a fresh process, and prints one JSON object.
"""

import json
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import typer

from benchmarks.measuring import measure
from fedleaf_common.results import Results
from fedleaf_common.storage import files

CROPS = {"groundnut": "groundnut/*", "coffee": "coffee/*", "beans": "beans/*", "tomato": "plantvillage/Tomato___*"}
_OTHER_CROPS = {crop.lower(): f"plantvillage/{crop}___*" for crop in ("Apple", "Corn", "Pepper_bell", "Potato")}
_RECIPE_CROPS = {"groundnut": CROPS["groundnut"], "tomato": "plantvillage/Tomato___[BELh]*"}
_TRAIN = 20
TEST = slice(60, 100)
DEVELOPMENT = slice(100, 130)


class Scenario(StrEnum):
    """A way of dividing the photos among labs. docs/benchmarks.md describes each."""

    TWELVE = "twelve"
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


def classes_of(leaves: Path, pattern: str) -> Iterator[tuple[str, list[Path]]]:
    """Each class folder that matches, with its photos in a fixed random order."""
    folders = sorted(leaves.glob(pattern))
    if not folders:
        raise typer.BadParameter(f"{leaves} has no {pattern}; docs/benchmarks.md gives its layout.")
    for folder in folders:
        photos = sorted(folder.glob("*.jpg"))
        random.Random(0).shuffle(photos)
        yield folder.name, photos


def _equal_labs(
    leaves: Path, scored: slice, crops: Mapping[str, str], labs: int, lacks: Callable[[int, int], bool]
) -> Iterator[_Holding]:
    for crop, pattern in crops.items():
        for index, (label, photos) in enumerate(classes_of(leaves, pattern)):
            for lab in range(labs):
                train = [] if lacks(lab, index) else photos[lab * _TRAIN :][:_TRAIN]
                yield _Holding(f"{crop}-{lab + 1}", crop, label, train, photos[scored])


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


def _holdings(scenario: Scenario, leaves: Path, scored: slice) -> Iterator[_Holding]:
    match scenario:
        case Scenario.TWELVE:
            return _equal_labs(leaves, scored, CROPS, 3, lambda lab, index: False)
        case Scenario.OTHER_CROPS:
            return _equal_labs(leaves, scored, _OTHER_CROPS, 3, lambda lab, index: False)
        case Scenario.LACKING:
            return _equal_labs(leaves, scored, CROPS, 3, lambda lab, index: index % 3 == lab)
        case Scenario.NEVER_MEET:
            return _equal_labs(leaves, scored, CROPS, 3, lambda lab, index: index == min(lab, 1))
        case Scenario.APART:
            return _equal_labs(leaves, scored, CROPS, 1, lambda lab, index: False)
        case Scenario.TWO | Scenario.THREE:
            labs = 2 if scenario is Scenario.TWO else 3
            return _equal_labs(leaves, scored, {"groundnut": CROPS["groundnut"]}, labs, lambda lab, index: False)
        case Scenario.RECIPES:
            return _equal_labs(leaves, scored, _RECIPE_CROPS, 2, lambda lab, index: False)
        case Scenario.UNEQUAL | Scenario.UNEQUAL_APART:
            return _unequal_labs(leaves, scored, overlap=scenario is Scenario.UNEQUAL)


def lay_out(scenario: Scenario, leaves: Path, root: Path, *, development: bool = False) -> list[Path]:
    """Copy a scenario's photos into a folder for each lab."""
    for holding in _holdings(scenario, leaves, DEVELOPMENT if development else TEST):
        for side, photos in (("train", holding.train), ("test", holding.test)):
            folder = root / holding.lab / side / holding.label
            folder.mkdir(parents=True)
            for photo in photos:
                shutil.copy(photo, folder)
        if holding.crop:
            (root / holding.lab / "lab.toml").write_text(f'crop = "{holding.crop}"\n')
    return sorted(root.iterdir())


def _summary(results: Results) -> dict[str, object]:
    """Means over labs, for all of them and for each group that shares a name and a test set."""
    groups = {"all": list(results.labs.values())}
    for name, lab in results.labs.items():
        groups.setdefault(name.partition("-")[0], []).append(lab)
    summary: dict[str, object] = {"fusion": results.fusion.chosen}
    for group, labs in groups.items():
        figures = {
            "federated": [lab.test.federated.accuracy for lab in labs if lab.test.federated],
            "alone": [lab.test.alone.accuracy for lab in labs if lab.test.alone],
            "macro_f1": [lab.test.federated.macro_f1 for lab in labs if lab.test.federated],
            **{
                figure: [value for lab in labs if (value := getattr(lab.exported_test, figure, None)) is not None]
                for figure in ("calibration_error", "sure_share", "sure_accuracy")
            },
            "lacking_recall": [
                lab.test.federated.per_class[label].recall
                for lab in labs
                for label, info in lab.classes.items()
                if lab.test.federated and info.test and not info.train
            ],
        }
        summary[group] = {figure: round(fmean(values), 4) for figure, values in figures.items() if values}
    return summary


def main(
    scenario: Scenario,
    leaves: Path,
    out: Path,
    options: Annotated[list[str] | None, typer.Argument()] = None,
    development: Annotated[bool, typer.Option(help="Score spare photos, not test photos, to choose settings.")] = False,
    compare: Annotated[bool, typer.Option(help="Pass the options to `fedleaf compare` instead.")] = False,
) -> None:
    """Run one scenario, and print its accuracy, time and memory."""
    if out.exists() and not compare:
        raise typer.BadParameter(f"{out} exists, and a resumed run's time would mislead. Give a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        labs = lay_out(scenario, leaves, Path(scratch), development=development)
        cost = measure(["-m", "fedleaf", "compare" if compare else "simulate", *labs, "--out", out, *(options or [])])
    if not compare:
        print(json.dumps(cost._asdict() | _summary(files.load(Results, out / "results.json"))))


if __name__ == "__main__":
    typer.run(main)
