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

MAX_EXCHANGES = 60
SEARCH_EXCHANGES = MAX_EXCHANGES - 2
"""The other two exchanges score the members and the fixed candidates."""
MAX_SEARCHED = 400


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
    """The best weights found for each tunable candidate that the recipe allows. All share each call to `score`.

    `score` returns None once its sums no longer compare with the earlier ones, which ends the search.
    """
    bases = _tunable(fixed, recipe.rule)
    members = len(fixed[0].fusion.weights)
    if recipe.optimiser == "none" or members == 1 or not bases or not _could_be_beaten(fixed[0], recipe.rule):
        return []
    starts = np.vstack([np.ones(members), np.eye(members)])
    searches = {
        name: metaheuristics.search(recipe.optimiser, starts, np.random.default_rng(derive_seed(seed, name)))
        for name in bases
    }
    batches: dict[str, Floats] = {name: next(search) for name, search in searches.items()}
    tried: list[ScoredFusion] = []
    for _ in range(SEARCH_EXCHANGES):
        asked = [(name, _weighted(bases[name], point)) for name, batch in batches.items() for point in batch]
        if len(tried) + len(asked) > MAX_SEARCHED:
            break
        counts = score([fusion for _, fusion in asked])
        if counts is None:
            break
        for (name, fusion), row in zip(asked, counts.tolist(), strict=True):
            tried.append(ScoredFusion(name=name, fusion=fusion, counts=tuple(row), tries=1))
        costs = classification.etlnet_cost(counts[:, :4])
        owners = np.array([name for name, _ in asked])
        batches = {name: search.send(costs[owners == name]) for name, search in searches.items()}
    if not tried:
        return []
    tries = selection.distinct_outcomes(np.array([trial.counts for trial in (*fixed, *tried)]))
    best = [min((trial for trial in tried if trial.name == name), key=lambda trial: trial.cost) for name in bases]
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


def _could_be_beaten(soft_vote: ScoredFusion, wanted_rule: str) -> bool:
    """Under "auto", no weights can prove better than a soft vote that makes too few mistakes to tell."""
    if wanted_rule == "auto":
        return clearly_better(soft_vote.mistakes, 0)
    return soft_vote.mistakes > 0


def _weighted(base: Fusion, weights: Floats) -> Fusion:
    return base.model_copy(update={"weights": tuple(weights.tolist())})
