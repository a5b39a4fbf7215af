"""A simulated lab's models on the test photos of other labs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.other_labs import Case, SimulatedDataset, TestSet, crops_of
from fedleaf_common.arrays import Flags
from fedleaf_common.metrics import significance
from fedleaf_common.results import Gain, Partners, Score, TrainingMode, Trial

_SCORED_TOGETHER = 1024


class Answer(NamedTuple):
    """The key of the class that a model finds likeliest for a photo, and whether it is sure."""

    key: str
    sure: bool


class Answers:
    """The answers of a model with the classes `keys`. `known` holds them by the photo's digest."""

    def __init__(self, keys: Collection[str], known: Mapping[str, Answer]) -> None:
        self._keys = frozenset(keys)
        self._known = dict(known)

    def extend(self, photos: Collection[Photo], ask: Callable[[Sequence[Photo]], list[Answer]]) -> None:
        """Ask the model about those of some photos that are new, and about each once."""
        new = list({photo.digest: photo for photo in photos if photo.digest not in self._known}.values())
        for start in range(0, len(new), _SCORED_TOGETHER):
            batch = new[start : start + _SCORED_TOGETHER]
            self._known |= zip((photo.digest for photo in batch), ask(batch), strict=True)

    def right(self, cases: Collection[Case]) -> Flags:
        """Which of some cases it gets right, sure or not."""
        return np.array([self._known[case.digest].key == case.key for case in cases])

    def score(self, cases: Collection[Case]) -> Score:
        """Its figures on some cases."""
        right = self.right(cases)
        sure = np.array([self._known[case.digest].sure for case in cases])
        lacking = np.array([case.key not in self._keys for case in cases])
        return Score(
            accuracy=float(right.mean()),
            sure_share=float(sure.mean()),
            sure_accuracy=float(right[sure].mean()) if sure.any() else None,
            lacking=int(lacking.sum()),
            lacking_and_sure=int((lacking & sure).sum()),
        )


def photos_for(lab: SimulatedDataset) -> list[Photo]:
    """All the photos on which a lab's models are tested."""
    by_name = _of_its_crops([*lab.test_sets, *lab.hold_out], lab)
    return [photo for cases in by_name.values() for photo in cases.values()]


def on_partners(lab: SimulatedDataset, models: Mapping[TrainingMode, Answers]) -> Partners | None:
    """The models' figures on the other labs' test photos of the lab's crops, or None if there are none."""
    others = _of_its_crops([test_set for test_set in lab.test_sets if test_set.labs != (lab.name,)], lab)
    pooled = {case: photo for cases in others.values() for case, photo in cases.items()}
    if not pooled:
        return None
    own = {photo.original for photo in lab.on("test")}
    foreign = [case for case, photo in pooled.items() if photo.original not in own]
    return Partners(
        **dict(_trial(pooled, models)),
        elsewhere=_trial(foreign, models) if foreign else None,
        by_lab={name: _trial(cases, models) for name, cases in others.items()},
    )


def on_hold_out(lab: SimulatedDataset, models: Mapping[TrainingMode, Answers]) -> dict[str, Trial]:
    """The models' figures on each held-out lab that has photos of the lab's crops."""
    return {name: _trial(cases, models) for name, cases in _of_its_crops(lab.hold_out, lab).items()}


def _of_its_crops(test_sets: Sequence[TestSet], lab: SimulatedDataset) -> dict[str, dict[Case, Photo]]:
    crops = crops_of(lab.classes)
    return {test_set.name: cases for test_set in test_sets if (cases := test_set.of_crops(crops))}


def _trial(cases: Collection[Case], models: Mapping[TrainingMode, Answers]) -> Trial:
    federated = models["federated"].score(cases)
    if "alone" not in models:
        return Trial(photos=len(cases), federated=federated)
    alone = models["alone"].score(cases)
    interval = significance.difference_interval(models["federated"].right(cases), models["alone"].right(cases))
    difference = Gain(accuracy=federated.accuracy - alone.accuracy, interval=interval)
    return Trial(photos=len(cases), federated=federated, alone=alone, difference=difference)
