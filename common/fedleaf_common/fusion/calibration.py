"""Probabilities that mean what they say: temperature scaling (Guo et al., 2017), for any fusion rule.

As in `rules`, the arithmetic takes its array library as `xp`, so that it also becomes part of the exported graph.
"""

from typing import Any

import numpy as np

from fedleaf_common.arrays import Flags, Floats, Integers
from fedleaf_common.fusion.rules import Array, Fusion, fuse

ANCHOR_TEMPERATURE = 0.55
"""Label smoothing leaves name anchors too modest. This value suited the twelve labs best, on their spare photos."""

_FLOOR = 1e-4
_LEAD = 1.001
TEMPERATURES = np.geomspace(0.2, 5, 161)
_PRIOR_DEVIATION = 0.25
_BINS = 10
_UNIT = 2**16
_COUNTED_PHOTOS = 15
"""About the validation photos of a small lab."""


def blend(fusion: Fusion, members: Array, xp: Any = np) -> Array:
    """The members' mean probabilities under the rule's weights. Votes and ranks are too coarse to calibrate."""
    return fuse(Fusion(rule="weighted_average", weights=fusion.weights), members, xp)


def calibrated(fusion: Fusion, members: Array, temperature: Any, xp: Any = np) -> Array:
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


def costs(fusion: Fusion, members: Floats, labels: Integers) -> Floats:
    """The negative log-likelihood of some photos' labels at each of TEMPERATURES."""
    logs = np.log(calibrated(fusion, members, 1.0)) / TEMPERATURES[:, None, None]
    return np.asarray((np.logaddexp.reduce(logs, -1) - logs[:, np.arange(len(labels)), labels]).sum(1))


def encode_costs(fusion: Fusion, members: Floats, labels: Integers, weight: int) -> Integers:
    """A lab's `costs` for a sum over labs. They are scaled to a fixed number of photos, which hides its own."""
    scale = _UNIT * _COUNTED_PHOTOS * weight**2 / max(len(labels), 1)
    return np.asarray(np.rint(scale * costs(fusion, members, labels)), np.int64)


def summed_temperature(total: Integers) -> float:
    """The likeliest temperature for the sum of the labs' `encode_costs`."""
    return likeliest(total / _UNIT, ANCHOR_TEMPERATURE)


def likeliest(photo_costs: Floats, usual: float) -> float:
    """The likeliest temperature for some `costs`, under a log-normal prior around the `usual` one.

    A small lab often gets all its validation photos right, which alone would make the model certain of everything.
    """
    return float(TEMPERATURES[(photo_costs + np.log(TEMPERATURES / usual) ** 2 / (2 * _PRIOR_DEVIATION**2)).argmin()])


def fit_temperature(fusion: Fusion, members: Floats, labels: Integers, usual: float) -> float:
    """The likeliest temperature for one lab's validation photos, or with none the `usual` one."""
    return likeliest(costs(fusion, members, labels), usual) if len(labels) else usual


def calibration_error(confidence: Floats, right: Flags) -> float:
    """The expected calibration error: the gap between confidence and accuracy, over ten bins of equal width."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))
