"""FedAvg (McMahan et al., 2017) on summed integers, with a server step that suits two labs or a hundred."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.updates import RMS_SHARE, squared_norm


class Summed(NamedTuple):
    """For one part of a backbone: the sums of the labs' encoded changes, of their energies and of their weights."""

    change: Integers
    energy: int
    weight: int


def weighted_mean(part: Summed, *, levels: int, limit: float) -> Floats:
    return part.change.astype(np.float32) * np.float32(limit / (levels * part.weight))


def server_step(parts: Sequence[Summed], *, at_most: float) -> float:
    """The factor that makes a backbone's mean change as long as one lab's typical change.

    Labs with different crops pull in unrelated directions, so the mean of n changes is about sqrt(n) times too short.
    Labs that agree, or one lab alone, get a step of 1.
    """
    typical = sum(part.energy / part.weight for part in parts)
    mean = sum(squared_norm(part.change) / part.weight**2 for part in parts)
    return min(at_most, math.sqrt(typical / mean)) if mean else 1.0


def plausible(parts: Sequence[Summed], *, levels: int, size: int) -> bool:
    """Whether labs that clipped their changes to a backbone of `size` weights could have produced these sums."""
    for change, energy, weight in parts:
        in_range = int(change.min()) >= -levels * weight and int(change.max()) <= levels * weight
        if not (in_range and squared_norm(change) <= weight * energy * (1 + 1e-9)):
            return False
    heaviest = max(part.weight for part in parts)
    return sum(part.energy for part in parts) <= heaviest * (size * (RMS_SHARE * levels + 0.5) ** 2 + len(parts))
