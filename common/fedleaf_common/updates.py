"""A round's change to a tail, as 16-bit integers that can be summed without looking at any one of them.

A lab of weight w sends round(w * levels * change / limit). The server picks `levels` so that the sum over all labs
fits in 16 bits too, since masked sums wrap around.
"""

import math
from typing import Any

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.config.recipe import MemberRecipe, Training

INTEGER: type[np.signedinteger[Any]] = np.int16
TOP = 2**15 - 1
OFFSET: type[np.floating[Any]] = np.float16
"""The type of a change on its way up, the most that a sum of them may reach, and the type of weights coming down."""

MAX_LAB_WEIGHT = 4
MAX_LABS = 255
RMS_SHARE = 0.25
"""A change may reach `limit` in single weights, and this share of it in root mean square."""


def lab_weight(photos: int) -> int:
    """A lab's say in the mean. The steps are coarse because the server learns the result."""
    return 1 if photos < 300 else 2 if photos < 3000 else MAX_LAB_WEIGHT


def levels_for(total_weight: int) -> int:
    return TOP // total_weight


def reach(member: MemberRecipe, training: Training) -> float:
    """About the furthest that Adam can move one weight in a round at full pace."""
    return max(member.learning_rate, training.projection_learning_rate) * training.max_steps


def encode(change: Floats, *, limit: float, levels: int, weight: int) -> Integers:
    """Clip a change and round it to integers. Raises FloatingPointError if it is not finite."""
    rms = math.sqrt(squared_norm(change) / change.size)
    if not math.isfinite(rms):
        raise FloatingPointError("training diverged")
    top = levels * weight
    scaled = change * np.float32(top / max(limit, rms / RMS_SHARE))
    return np.asarray(np.rint(scaled.clip(-top, top, out=scaled), out=scaled), INTEGER)


def energy(encoded: Integers, weight: int) -> int:
    """A lab's term in the weighted sum of squared update lengths, from which the server sets its step."""
    return math.ceil(squared_norm(encoded) / weight)


def squared_norm(vector: Floats | Integers) -> float:
    return float(np.einsum("i,i->", vector, vector, dtype=np.float64))
