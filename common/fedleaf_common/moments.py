"""The centre and the scale of a solved member's features over all labs, from integers that can be summed."""

import numpy as np

from fedleaf_common.arrays import Floats, Integers

_UNIT = 2**24
_LARGEST = 1e4
_RELATIVE_FLOOR = 1e-4
"""The least variance, as a share of the mean square. A feature that varies less than that holds mostly rounding."""
_FLOOR = 1e-6
_SHARE_OF_TOTAL = 0.05
"""Of a feature's whole variance, added to that within classes, which classes of one photo leave at zero."""


def array_name(backbone: str) -> str:
    """Return the name under which a lab's moments travel."""
    return f"moments/{backbone}"


def size(features: int) -> int:
    """Return the length of a lab's term."""
    return 3 * features


def encode(features: Floats, labels: Integers, weight: int) -> Integers:
    """Return a lab's term for features shaped (photos, width), times its weight.

    It holds each feature's mean, its mean square, and its variance within classes, all pooled over the classes.
    """
    if not np.isfinite(features).all():
        raise FloatingPointError("a backbone gave features that are no numbers")
    bounded = features.clip(-_LARGEST, _LARGEST).astype(float)
    classes = [bounded[labels == label] for label in np.unique(labels)]
    within = sum(len(rows) * rows.var(0) for rows in classes) / len(bounded)
    terms = np.concatenate([bounded.mean(0), (bounded**2).mean(0), within])
    return np.asarray(np.rint(weight * _UNIT * terms), np.int64)


def standardisation(total: Integers, weight: int) -> Floats:
    """Return each feature's mean, then the logarithm of each one's scale, from the terms of labs of this `weight`.

    The scales follow the deviations within classes, so a feature that tells classes apart counts for more. They give
    the features a mean variance of 1.
    """
    mean, square, within = np.split(total / (weight * _UNIT), 3)
    mean = mean.clip(-_LARGEST, _LARGEST)
    square = square.clip(mean**2, _LARGEST**2)
    floor = _RELATIVE_FLOOR * square + _FLOOR
    variance = square - mean**2 + floor
    within = within.clip(0, variance) + _SHARE_OF_TOTAL * variance + floor
    return np.asarray(np.concatenate([mean, np.log(within * (variance / within).mean()) / 2]), np.float32)
