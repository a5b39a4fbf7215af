"""The mean and the deviation of a solved member's features over all labs, from integers that can be summed."""

import numpy as np

from fedleaf_common.arrays import Floats, Integers

_UNIT = 2**24
_LARGEST = 1e4
_RELATIVE_FLOOR = 1e-4
"""The least variance, as a share of the mean square. A feature that varies less than that holds mostly rounding."""
_FLOOR = 1e-6


def array_name(backbone: str) -> str:
    """Return the name under which a lab's moments travel."""
    return f"moments/{backbone}"


def encode(features: Floats, weight: int) -> Integers:
    """Return a lab's term for features shaped (photos, width): its weight times each mean, then each mean square."""
    if not np.isfinite(features).all():
        raise FloatingPointError("a backbone gave features that are no numbers")
    bounded = features.clip(-_LARGEST, _LARGEST).astype(float)
    return np.asarray(np.rint(weight * _UNIT * np.concatenate([bounded.mean(0), (bounded**2).mean(0)])), np.int64)


def standardisation(total: Integers, weight: int) -> Floats:
    """Return each feature's mean, then the logarithm of each deviation, from the terms of labs of this `weight`."""
    mean, square = np.split(total / (weight * _UNIT), 2)
    mean = mean.clip(-_LARGEST, _LARGEST)
    square = square.clip(mean**2, _LARGEST**2)
    variance = square - mean**2 + _RELATIVE_FLOOR * square + _FLOOR
    return np.asarray(np.concatenate([mean, np.log(variance) / 2]), np.float32)
