"""What a lab keeps of one way of training, federated or alone, so that it can go on after a crash."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.special import softmax

from fedleaf_client.training.learner import Learner, Offsets
from fedleaf_common import files
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.fusion import fuse, soft_vote
from fedleaf_common.results import CurvePoint

_LOGITS = "validation_logits"
_OFFSETS = "offsets/"


class _Log(files.Stored):
    curve: dict[int, CurvePoint]
    predictable: list[int]


@dataclass(frozen=True)
class Scores:
    """Each member's probabilities for labelled photos, shaped (members, photos, classes)."""

    probabilities: Floats
    truth: Integers


class Track:
    """Everything is keyed by round, so that repeating a round is harmless.

    `predictable` lists the classes that these backbones were trained on; the others always get probability 0.
    """

    def __init__(self, learner: Learner, path: Path) -> None:
        self._learner, self._path = learner, path
        self._photos = learner.validation
        self.curve: dict[int, CurvePoint] = {}
        self.predictable = learner.own
        self._logits = np.zeros((len(learner.workshop.backbones), 0, len(learner.anchors)), np.float32)
        if path.exists():
            log, arrays = files.load_with_arrays(_Log, path, only={_LOGITS})
            self.curve, self.predictable, self._logits = dict(log.curve), log.predictable, arrays[_LOGITS]

    @cached_property
    def offsets(self) -> dict[str, Floats]:
        """The tails, read only when needed. A federated track has none until the final ones are delivered."""
        arrays = files.load_with_arrays(_Log, self._path)[1] if self._path.exists() else {}
        return {name: arrays[_OFFSETS + name] for name in self._learner.workshop.backbones if _OFFSETS + name in arrays}

    def trained(self, number: int, loss: float) -> None:
        self.curve[number] = CurvePoint(loss=loss)

    def validate(self, offsets: Offsets, number: int) -> tuple[int, int]:
        """Score the weights that round `number` gave. Returns the photos that the soft vote got right, and all."""
        if number < 1 or not self._photos or not self._learner.holds_out(number):
            return 0, 0
        self._logits = self._learner.logits(offsets, self._photos)
        probabilities = _probabilities(self._logits, self._learner.own)
        right = fuse(soft_vote(len(probabilities)), probabilities).argmax(-1) == self._learner.truth(self._photos)
        self.curve[number] = self.curve.get(number, CurvePoint()).model_copy(update={"accuracy": float(right.mean())})
        return int(right.sum()), len(right)

    def validation(self) -> Scores:
        """From the last weights that had not trained on these photos. Empty if the lab never scored any."""
        truth = self._learner.truth(self._photos)[: self._logits.shape[1]]
        return Scores(_probabilities(self._logits, self.predictable), truth)

    def test(self) -> Scores:
        photos = self._learner.collection.on("test")
        logits = self._learner.logits(self.offsets, photos, exact=True)
        return Scores(_probabilities(logits, self.predictable), self._learner.truth(photos))

    def save(self) -> None:
        arrays = {_OFFSETS + name: offset for name, offset in self.offsets.items()}
        log = _Log(curve=self.curve, predictable=self.predictable)
        files.save_with_arrays(self._path, log, {**arrays, _LOGITS: self._logits})


def _probabilities(logits: Floats, predictable: list[int]) -> Floats:
    probabilities = np.zeros(logits.shape)
    probabilities[..., predictable] = softmax(logits[..., predictable].astype(float), axis=-1)
    return probabilities
