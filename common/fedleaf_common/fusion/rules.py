"""Rules that fuse the members' probabilities into one answer. `RULES` holds all that there is to know of each.

The arithmetic takes its array library as `xp`, so that the same lines score validation photos in NumPy and become
part of the exported graph through PyTorch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator

from fedleaf_common.storage.files import Record

ChoosableRule = Literal["soft_vote", "majority_vote", "weighted_average", "fuzzy_rank", "nonlinear"]
"""The rules that a model may use. Any other is only scored, for comparison."""
Rule = Literal[ChoosableRule, "nonlinear_literal"]
Array = TypeVar("Array")

_MIN_DEVIATION = 1e-3
TIE_BREAK = 1e-4


class Fusion(Record):
    """A rule with one weight per member. The nonlinear rules also need each member's accuracy: mean and deviation."""

    rule: Rule
    weights: tuple[NonNegativeFloat, ...] = Field(min_length=1)
    means: tuple[NonNegativeFloat, ...] = ()
    deviations: tuple[NonNegativeFloat, ...] = ()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if RULES[self.rule].needs_accuracy and not len(self.weights) == len(self.means) == len(self.deviations):
            raise ValueError(f"the rule {self.rule} needs a mean and a deviation for each member")
        return self

    def without_idle_members(self) -> tuple[list[int], Self]:
        """Return the places of the members that have a weight, and this fusion of just those."""
        used = [place for place, weight in enumerate(self.weights) if weight or not any(self.weights)]
        lists = {field: values for field, values in self if isinstance(values, tuple) and values}
        return used, self.model_copy(update={field: tuple(values[i] for i in used) for field, values in lists.items()})


@dataclass(frozen=True)
class Candidate:
    """One way of setting a rule up, which is scored on validation photos.

    One with a `tuned_name` also has its weights searched. Runs store both names, and `tuned_name` seeds the search, so
    a new wording changes results.
    """

    name: str
    tuned_name: str | None = None
    weighted_by_accuracy: bool = False
    shared_deviation: bool = False


@dataclass(frozen=True)
class RuleDefinition:
    """A rule: `term(fusion, member, probabilities, xp)` is what one member adds to each class's score.

    The highest score wins, or the lowest if the term `is_penalty`.
    """

    term: Callable[[Fusion, int, Any, Any], Any]
    candidates: tuple[Candidate, ...]
    is_penalty: bool = False
    needs_accuracy: bool = False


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


def _probability(fusion: Fusion, member: int, p: Any, xp: Any) -> Any:
    return p


def _vote(fusion: Fusion, member: int, p: Any, xp: Any) -> Any:
    return xp.where(p == xp.amax(p, -1)[..., None], 1.0, 0.0)


def _fuzzy_rank(fusion: Fusion, member: int, p: Any, xp: Any) -> Any:
    return fuzzy_rank_penalty(p, xp)


def _nonlinear(fusion: Fusion, member: int, p: Any, xp: Any, *, monotone: bool) -> Any:
    return nonlinear_penalty(p, fusion.means[member], fusion.deviations[member], monotone=monotone, xp=xp)


RULES: dict[Rule, RuleDefinition] = {
    "soft_vote": RuleDefinition(_probability, (Candidate("Soft vote"),)),
    "majority_vote": RuleDefinition(_vote, (Candidate("Majority vote"),)),
    "weighted_average": RuleDefinition(
        _probability, (Candidate("Average weighted by accuracy", "Tuned weighted average", weighted_by_accuracy=True),)
    ),
    "fuzzy_rank": RuleDefinition(_fuzzy_rank, (Candidate("Fuzzy rank", "Tuned fuzzy rank"),), is_penalty=True),
    "nonlinear": RuleDefinition(
        partial(_nonlinear, monotone=True),
        (Candidate("Nonlinear"), Candidate("Nonlinear, shared deviation", "Tuned nonlinear", shared_deviation=True)),
        is_penalty=True,
        needs_accuracy=True,
    ),
    "nonlinear_literal": RuleDefinition(
        partial(_nonlinear, monotone=False),
        (Candidate("Nonlinear, literal (never chosen)"),),
        is_penalty=True,
        needs_accuracy=True,
    ),
}
"""Candidates are scored in this order. The soft vote comes first, since the others are measured against it."""


def soft_vote(members: int) -> Fusion:
    """The plain mean of the members' probabilities."""
    return Fusion(rule="soft_vote", weights=(1.0,) * members)


def scores(fusion: Fusion, probabilities: Any, xp: Any = np) -> Any:
    """The rule's own score per class: the highest wins a vote or an average, the lowest wins a sum of penalties.

    `probabilities` is shaped (members, photos, classes), and the result (photos, classes).
    """
    rule = RULES[fusion.rule]
    weights = fusion.weights if any(fusion.weights) else (1.0,) * len(fusion.weights)
    total: Any = sum(
        weight * rule.term(fusion, member, probabilities[member], xp) for member, weight in enumerate(weights) if weight
    )
    return total if rule.is_penalty else total / sum(weights)


def fuse(fusion: Fusion, probabilities: Array, xp: Any = np) -> Array:
    """Scores as shares that sum to 1, whose largest is the rule's winner. The mean probability breaks ties."""
    members: Any = probabilities
    support = scores(fusion, members, xp)
    if RULES[fusion.rule].is_penalty:
        worst = xp.maximum(scores(fusion, members * 0, xp), xp.amax(support, -1)[..., None])
        support = worst - support + 1e-12
    shares = support / support.sum(-1)[..., None]
    fused: Array = (1 - TIE_BREAK) * shares + TIE_BREAK * members.mean(0)
    return fused


def with_borrowed(own: Array, common: Array, borrowed: Array) -> Array:
    """A head's probabilities for a lab's `own` classes, with the `borrowed` ones (marked 1) from the common members."""
    members: Any = common
    lent = members.mean(0) * borrowed
    completed: Array = own * (1 - lent.sum(-1)[..., None]) + lent
    return completed
