"""Probabilities that mean what they say: temperature scaling (Guo et al., 2017), for any fusion rule.

As in `rules`, the arithmetic takes its array library as `xp`, so that it also becomes part of the exported graph.
"""

from typing import Any

import numpy as np

from fedleaf_common.arrays import Flags, Floats, Integers
from fedleaf_common.fusion.rules import Array, Fusion, fuse

_FLOOR = 1e-4
_LEAD = 1.001
_TEMPERATURES = np.geomspace(0.2, 5, 161)
_PRIOR_DEVIATION = 0.25
_BINS = 10


def blend(fusion: Fusion, members: Array, xp: Any = np) -> Array:
    """The members' mean probabilities under the rule's weights. Votes and ranks are too coarse to calibrate."""
    return fuse(Fusion(rule="weighted_average", weights=fusion.weights), members, xp)


def calibrated(fusion: Fusion, members: Array, temperature: float, xp: Any = np) -> Array:
    """The fused probabilities at a temperature.

    The rule's winner stays on top: where the blend prefers another class, it is raised just above that one.
    """
    shares: Any = fuse(fusion, members, xp)
    mean: Any = blend(fusion, members, xp)
    won = shares == xp.amax(shares, -1)[..., None]
    rival = xp.amax(xp.where(won, 0 * mean, mean), -1)[..., None]
    powers = (xp.where(won, xp.maximum(mean, _LEAD * rival), mean) + _FLOOR) ** (1 / temperature)
    probabilities: Array = powers / powers.sum(-1)[..., None]
    return probabilities


def fit_temperature(fusion: Fusion, members: Floats, labels: Integers, usual: float) -> float:
    """The likeliest temperature, under a log-normal prior around the `usual` one.

    A small lab often gets all its validation photos right, which alone would make the model certain of everything.
    """

    def cost(temperature: float) -> float:
        given = calibrated(fusion, members, temperature)[np.arange(len(labels)), labels]
        return float(np.log(temperature / usual) ** 2 / (2 * _PRIOR_DEVIATION**2) - np.log(given).sum())

    return min(_TEMPERATURES.tolist(), key=cost) if len(labels) else usual


def calibration_error(confidence: Floats, right: Flags) -> float:
    """The expected calibration error: the gap between confidence and accuracy, over ten bins of equal width."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))
