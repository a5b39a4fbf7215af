"""A round's change to a tail, as 16-bit integers that can be summed without looking at any one of them.

A lab of weight w sends round(w * levels * change / limit). The server picks `levels` so that the sum over all labs
fits in 16 bits too, since masked sums wrap around.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.config.recipe import MemberRecipe, Training

INTEGER: type[np.signedinteger[Any]] = np.int16
"""The type of a change on its way to the server."""
TOP = 2**15 - 1
"""The most that a sum of changes may reach."""
OFFSET: type[np.floating[Any]] = np.float16
"""The type of weights on their way to a lab."""

MAX_LAB_WEIGHT = 4
MAX_LABS = 255
RMS_SHARE = 0.25
"""A change may reach `limit` in single weights, and this share of it in root mean square."""

SOLVED_REACH = 0.15
"""How far a round may move one weight of a solved member. Its features' length is near 1 for any backbone."""

Part = Literal["tail", "projection", "solution"]
"""A member that trains by gradients has the first two, and a solved member the last."""
PARTS: tuple[Part, ...] = get_args(Part)
TRAINED_PARTS: tuple[Part, ...] = ("tail", "projection")

VALIDATION = "validation"
TRAINED = "trained"
FALL = "fall"
COUNTS = "counts"
COSTS = "costs"
REMOTENESS = "remoteness"
"""The names of a lab's arrays that belong to no backbone. `messages.Contribution` says what each holds."""


@dataclass(frozen=True)
class UpdateKey:
    """One part of one backbone, and the names under which a lab's update to it travels and is stored."""

    part: Part
    backbone: str

    @property
    def change(self) -> str:
        """The name of the array that holds the encoded change."""
        return f"{self.part}/{self.backbone}"

    @property
    def energy(self) -> str:
        """The name of the array that holds that change's squared length."""
        return f"energy/{self.change}"

    @classmethod
    def of(cls, array: str) -> Self | None:
        """Return the key that an array's name belongs to, or None if it belongs to no backbone."""
        written, _, backbone = array.removeprefix("energy/").partition("/")
        return next((cls(part, backbone) for part in PARTS if part == written), None)


def lab_weight(photos: int) -> int:
    """Return a lab's weight in the mean. The steps are coarse because the server learns the result."""
    return 1 if photos < 300 else 2 if photos < 3000 else MAX_LAB_WEIGHT


def levels_for(total_weight: int) -> int:
    """Return how many integer steps a change may have, so that the sum over labs of this weight cannot overflow."""
    return TOP // total_weight


def reach(member: MemberRecipe, training: Training) -> float:
    """Return about the furthest that a round at full pace moves one weight."""
    if member.solved:
        return SOLVED_REACH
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
    """Return a lab's term in the weighted sum of squared update lengths, from which the server sets its step."""
    return math.ceil(squared_norm(encoded) / weight)


def squared_norm(vector: Floats | Integers) -> float:
    """Return a vector's squared length, summed in 64 bits."""
    return float(np.einsum("i,i->", vector, vector, dtype=np.float64))
