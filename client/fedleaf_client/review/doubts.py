"""How likely each label is to be wrong, from scores that the photo itself had no part in."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from fedleaf_client.review.ridge import Ridge
from fedleaf_common.arrays import Flags, Floats, Integers

_WRONG_SHARE = 0.1
"""The share of labels that is taken to be wrong before any photo is seen."""
_PASSES = 6
_STEP = 0.5
"""How far a pass moves each target towards what the photo is now believed to be."""
_SHARPNESS = (2.0, 50.0)


class Beliefs(NamedTuple):
    """A fit to labels of which some may be wrong.

    For each labelled photo, `probabilities` are out of sample, and `doubts` is the chance that its label is wrong.
    `scores` are those of all points, and `sharpness` turns them into logits.
    """

    probabilities: Floats
    doubts: Floats
    scores: Floats
    sharpness: float


def weigh(ridge: Ridge, labels: Integers, trusted: Flags, passes: int = _PASSES) -> Beliefs:
    """Weigh each label against the other photos. Every class from 0 up has a photo, and there are at least two.

    Wrong labels spoil the fit itself. So each further pass trains on what the last believed, except where the label is
    `trusted`.
    """
    given = np.eye(labels.max() + 1)[labels]
    chances = _chances_of_label(labels)
    targets = given
    for _ in range(1 + passes):
        left_out = ridge.left_out(targets)
        sharpness = _best_sharpness(left_out, chances)
        probabilities = softmax(sharpness * left_out, axis=1)
        believed = probabilities * chances
        believed /= believed.sum(1, keepdims=True)
        believed[trusted] = given[trusted]
        targets = targets + _STEP * (believed - targets)
    return Beliefs(probabilities, (believed * (1 - given)).sum(1), ridge.scores(targets), sharpness)


def _chances_of_label(labels: Integers) -> Floats:
    """For each photo and each class that it might truly be, the chance that it got the label that it has.

    Mistakes go to each class in proportion to its size. Otherwise a rare class would seem to hold nothing else.
    """
    sizes = np.bincount(labels)
    chances = _WRONG_SHARE * sizes[labels, None] / (len(labels) - sizes)
    chances[np.arange(len(labels)), labels] = 1 - _WRONG_SHARE
    return np.asarray(chances)


def _best_sharpness(scores: Floats, chances: Floats) -> float:
    """The factor from scores to logits under which the labels are likeliest."""

    def loss(sharpness: float) -> float:
        return -float(np.log((softmax(sharpness * scores, axis=1) * chances).sum(1)).sum())

    return float(minimize_scalar(loss, bounds=_SHARPNESS, method="bounded", options={"xatol": 0.1}).x)
