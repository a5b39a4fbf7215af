"""Rules that fuse the members' probabilities into one answer.

The arithmetic takes its array library as `xp`, so that the same lines score validation photos in NumPy and become
part of the exported graph through PyTorch.
"""

from typing import Any, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from fedleaf_common.storage.files import Record

Rule = Literal["soft_vote", "majority_vote", "weighted_average", "fuzzy_rank", "nonlinear", "nonlinear_literal"]
Array = TypeVar("Array")

_MIN_DEVIATION = 1e-3
_TIE_BREAK = 1e-4


class Fusion(Record):
    """A rule with one weight per member. The nonlinear rules also need each member's accuracy: mean and deviation."""

    rule: Rule
    weights: tuple[NonNegativeFloat, ...] = Field(min_length=1)
    means: tuple[NonNegativeFloat, ...] = ()
    deviations: tuple[NonNegativeFloat, ...] = ()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.rule.startswith("nonlinear") and not len(self.weights) == len(self.means) == len(self.deviations):
            raise ValueError("the nonlinear rule needs a mean and a deviation for each member")
        return self


def soft_vote(members: int) -> Fusion:
    return Fusion(rule="soft_vote", weights=(1.0,) * members)


def fuzzy_rank_penalty(p: Any, xp: Any = np) -> Any:
    """R1 * R2 of Manna et al., Scientific Reports 11:14538, 2021."""
    gap = (p - 1) ** 2 / 2
    return (1 - xp.exp(-gap)) * (1 - xp.tanh(gap))


def nonlinear_penalty(p: Any, mean: float, deviation: float, *, monotone: bool, xp: Any = np) -> Any:
    """V1 * V2: our reconstruction of the rule in doi:10.1016/j.atech.2023.100362, from its worked example.

    As reconstructed, the penalty rises again above the mean, which punishes confidence. `monotone` removes that.
    """
    deviation = max(deviation, _MIN_DEVIATION)
    gap = (mean - p).clip(min=0) if monotone else mean - p
    return (1 - xp.exp(-(gap**2) / (2 * deviation))) * deviation / (1 + xp.exp(p - mean))


def scores(fusion: Fusion, probabilities: Any, xp: Any = np) -> Any:
    """The rule's own score per class: the highest wins a vote or an average, the lowest wins a sum of penalties.

    `probabilities` is shaped (members, photos, classes), and the result (photos, classes).
    """
    weights = fusion.weights if any(fusion.weights) else (1.0,) * len(fusion.weights)
    total: Any = sum(w * _term(fusion, i, probabilities[i], xp) for i, w in enumerate(weights) if w)
    return total if _penalises(fusion) else total / sum(weights)


def fuse(fusion: Fusion, probabilities: Array, xp: Any = np) -> Array:
    """Scores as shares that sum to 1, whose largest is the rule's winner. The mean probability breaks ties."""
    members: Any = probabilities
    support = scores(fusion, members, xp)
    if _penalises(fusion):
        worst = xp.maximum(scores(fusion, members * 0, xp), xp.amax(support, -1)[..., None])
        support = worst - support + 1e-12
    shares = support / support.sum(-1)[..., None]
    fused: Array = (1 - _TIE_BREAK) * shares + _TIE_BREAK * members.mean(0)
    return fused


def with_borrowed(own: Array, common: Array, borrowed: Array) -> Array:
    """A head that knows only a lab's own classes leaves the `borrowed` ones (marked 1) to the common members."""
    members: Any = common
    lent = members.mean(0) * borrowed
    completed: Array = own * (1 - lent.sum(-1)[..., None]) + lent
    return completed


def _penalises(fusion: Fusion) -> bool:
    return fusion.rule in ("fuzzy_rank", "nonlinear", "nonlinear_literal")


def _term(fusion: Fusion, member: int, p: Any, xp: Any) -> Any:
    match fusion.rule:
        case "soft_vote" | "weighted_average":
            return p
        case "majority_vote":
            return xp.where(p == xp.amax(p, -1)[..., None], 1.0, 0.0)
        case "fuzzy_rank":
            return fuzzy_rank_penalty(p, xp)
        case "nonlinear" | "nonlinear_literal":
            mean, deviation = fusion.means[member], fusion.deviations[member]
            return nonlinear_penalty(p, mean, deviation, monotone=fusion.rule == "nonlinear", xp=xp)
