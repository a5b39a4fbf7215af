"""Choosing the fusion rule and member weights from validation counts: one lab's, or the sum over many."""

from collections.abc import Callable, Sequence

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.config.recipe import FusionRecipe
from fedleaf_common.fusion import metaheuristics, selection
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.fusion.selection import ScoredFusion
from fedleaf_common.metrics import classification
from fedleaf_common.metrics.significance import clearly_better
from fedleaf_common.seeds import derive_seed

MAX_EXCHANGES = 60
SEARCH_EXCHANGES = MAX_EXCHANGES - 2
"""The other two exchanges score the members and the fixed candidates."""
MAX_SEARCHED = 400

_TUNED = {
    "Tuned weighted average": "Average weighted by accuracy",
    "Tuned fuzzy rank": "Fuzzy rank",
    "Tuned nonlinear": "Nonlinear, shared deviation",
}


def tune_weights(
    fixed: Sequence[ScoredFusion], score: Callable[[list[Fusion]], Integers | None], recipe: FusionRecipe, seed: int
) -> list[ScoredFusion]:
    """Search the member weights of each weighted rule that the recipe allows, all sharing each call to `score`.

    `score` returns None once its sums no longer compare with the earlier ones, which ends the search.
    """
    bases = {name: next(trial.fusion for trial in fixed if trial.name == base) for name, base in _TUNED.items()}
    bases = {name: base for name, base in bases.items() if recipe.rule in ("auto", base.rule)}
    members, mistakes = len(fixed[0].fusion.weights), fixed[0].counts[2]
    # No weights can prove better than a soft vote that makes too few mistakes to tell.
    worth_it = clearly_better(mistakes, 0) if recipe.rule == "auto" else mistakes > 0
    if recipe.optimiser == "none" or members == 1 or not bases or not worth_it:
        return []
    starts = np.vstack([np.ones(members), np.eye(members)])
    searches = {
        n: metaheuristics.search(recipe.optimiser, starts, np.random.default_rng(derive_seed(seed, n))) for n in bases
    }
    batches: dict[str, Floats] = {name: next(search) for name, search in searches.items()}
    tried: list[ScoredFusion] = []
    for _ in range(SEARCH_EXCHANGES):
        asked = [(name, _weighted(bases[name], point)) for name, batch in batches.items() for point in batch]
        counts = score([fusion for _, fusion in asked]) if len(tried) + len(asked) <= MAX_SEARCHED else None
        if counts is None:
            break
        rows = zip(asked, counts.tolist(), strict=True)
        tried += [ScoredFusion(name=name, fusion=fusion, counts=tuple(row), tries=1) for (name, fusion), row in rows]
        costs, owners = classification.etlnet_cost(counts[:, :4]), np.array([name for name, _ in asked])
        batches = {name: search.send(costs[owners == name]) for name, search in searches.items()}
    if not tried:
        return []
    tries = selection.distinct_outcomes(np.array([trial.counts for trial in (*fixed, *tried)]))
    best = [min((trial for trial in tried if trial.name == name), key=lambda trial: trial.cost) for name in bases]
    return [trial.model_copy(update={"tries": tries}) for trial in best]


def _weighted(base: Fusion, weights: Floats) -> Fusion:
    return base.model_copy(update={"weights": tuple(weights.tolist())})
