"""FedAvg (McMahan et al., 2017) on summed integers, with a server step that suits two labs or a hundred."""

import math

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.updates import RMS_SHARE, squared_norm


def weighted_mean(total: Integers, *, weight: int, levels: int, limit: float) -> Floats:
    """The labs' mean change, from the sum of their encoded changes and the sum of their weights."""
    return total.astype(np.float32) * np.float32(limit / (levels * weight))


def server_step(total: Integers, *, energy: int, weight: int, at_most: float) -> float:
    """The factor that makes the mean change as long as one lab's typical change.

    Labs with different crops pull in unrelated directions, so the mean of n changes is about sqrt(n) times too short.
    Labs that agree, or one lab alone, get a step of 1.
    """
    length = squared_norm(total)
    return min(at_most, math.sqrt(weight * energy / length)) if length else 1.0


def plausible(total: Integers, *, energy: int, weight: int, levels: int) -> bool:
    """Whether labs that clipped their changes could have produced these sums."""
    top = levels * weight
    in_range = int(total.min()) >= -top and int(total.max()) <= top
    clipped = 0 <= energy <= weight * (total.size * (RMS_SHARE * levels + 0.5) ** 2 + 1)
    return in_range and clipped and squared_norm(total) <= weight * energy * (1 + 1e-9)
