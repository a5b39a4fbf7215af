"""Searching the members' weights from validation counts: one lab's, or the sum over many."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.fusion import metaheuristics, selection
from fedleaf_common.fusion.metaheuristics import Optimiser
from fedleaf_common.fusion.rules import RULES, ChoosableRule, Fusion
from fedleaf_common.fusion.selection import ScoredFusion
from fedleaf_common.metrics import classification
from fedleaf_common.metrics.significance import clearly_better
from fedleaf_common.seeds import derive_seed

GENERATIONS = 3
MAX_EXCHANGES = GENERATIONS + 2
"""The other two exchanges score the members and the fixed candidates."""
MAX_SEARCHED = 400
"""With the fixed candidates, this stays under the number that a lab agrees to score."""
_POPULATION = 20


class FusionSettings(Protocol):
    """What the search needs of a recipe's `[fusion]` table."""

    @property
    def rule(self) -> Literal["auto", ChoosableRule]:
        """The rule to tune, or "auto" for all of them."""

    @property
    def optimiser(self) -> Literal[Optimiser, "none"]:
        """The metaheuristic that searches."""


def tune_weights(
    fixed: Sequence[ScoredFusion], score: Callable[[list[Fusion]], Integers | None], recipe: FusionSettings, seed: int
) -> list[ScoredFusion]:
    """The best weights found for each tunable candidate that the recipe allows.

    Each call to `score` holds one generation of all the searches. It returns None once its sums no longer compare with
    the earlier ones, which ends the search.
    """
    bases = _tunable(fixed, recipe.rule)
    members = len(fixed[0].fusion.weights)
    if recipe.optimiser == "none" or members == 1 or not bases or not _could_win(fixed, [], recipe.rule):
        return []
    starts = _starts(fixed)
    searches = {
        name: metaheuristics.search_by_generations(
            recipe.optimiser, starts, np.random.default_rng(derive_seed(seed, name)), _POPULATION
        )
        for name in bases
    }
    batches: dict[str, Floats] = {name: next(search) for name, search in searches.items()}
    tried: list[ScoredFusion] = []
    for _ in range(GENERATIONS):
        asked = [(name, _weighted(bases[name], point)) for name, batch in batches.items() for point in batch]
        if len(tried) + len(asked) > MAX_SEARCHED:
            break
        counts = score([fusion for _, fusion in asked])
        if counts is None:
            break
        for (name, fusion), row in zip(asked, counts.tolist(), strict=True):
            tried.append(ScoredFusion(name=name, fusion=fusion, counts=tuple(row), tries=1))
        if not _could_win(fixed, tried, recipe.rule):
            break
        costs = classification.etlnet_cost(counts[:, :4])
        owners = np.array([name for name, _ in asked])
        batches = {name: search.send(costs[owners == name]) for name, search in searches.items()}
    if not tried:
        return []
    best = [min((trial for trial in tried if trial.name == name), key=lambda trial: trial.cost) for name in bases]
    tries = _tries([*fixed, *tried])
    return [trial.model_copy(update={"tries": tries}) for trial in best]


def _tunable(fixed: Sequence[ScoredFusion], wanted_rule: str) -> dict[str, Fusion]:
    """The fusions whose weights are to be searched, by the names that their results get."""
    fusions = {trial.name: trial.fusion for trial in fixed}
    return {
        candidate.tuned_name: fusions[candidate.name]
        for rule, definition in RULES.items()
        if wanted_rule in ("auto", rule)
        for candidate in definition.candidates
        if candidate.tuned_name
    }


def _could_win(fixed: Sequence[ScoredFusion], tried: Sequence[ScoredFusion], wanted_rule: str) -> bool:
    """Whether another generation could change the choice.

    A named rule is tuned while it makes mistakes. Under "auto", weights must beat the soft vote in the sign test. They
    cannot if the photos to be won are too few, and will not if a whole generation holds none that would pass the test
    even as the only contender.
    """
    trials = [*fixed, *tried]
    if wanted_rule != "auto":
        return selection.choose(trials, wanted_rule).mistakes > 0
    if not clearly_better(_winnable(fixed), 0, tries=_tries(trials)):
        return False
    return not tried or any(clearly_better(*outcome) for outcome in {(trial.wins, trial.losses) for trial in tried})


def _winnable(fixed: Sequence[ScoredFusion]) -> int:
    """At most this many photos are wrong under the soft vote, and right under some member alone."""
    return min(fixed[0].mistakes, sum(trial.wins for trial in _members_alone(fixed)))


def _starts(fixed: Sequence[ScoredFusion]) -> Floats:
    """Weights to open a search with: equal for all members, then for all but the worst, and so on to the best alone."""
    ranks = np.argsort([trial.mistakes for trial in _members_alone(fixed)], kind="stable").argsort()
    return np.array([ranks < kept for kept in range(len(ranks), 0, -1)], float)


def _members_alone(fixed: Sequence[ScoredFusion]) -> Sequence[ScoredFusion]:
    """The trials of each member by itself, with which the fixed candidates end."""
    return fixed[-len(fixed[0].fusion.weights) :]


def _tries(trials: Sequence[ScoredFusion]) -> int:
    return selection.distinct_outcomes(np.array([trial.counts for trial in trials]))


def _weighted(base: Fusion, weights: Floats) -> Fusion:
    return base.model_copy(update={"weights": tuple(weights.tolist())})
