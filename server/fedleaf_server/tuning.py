"""Choosing the fusion rule and member weights from summed validation counts."""

from collections.abc import Callable, Sequence

import numpy as np

from fedleaf_common import fusion_choice, metrics
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.comparison import clearly_better
from fedleaf_common.fusion import Fusion
from fedleaf_common.fusion_choice import Trial
from fedleaf_common.seeds import derive_seed
from fedleaf_server.optimisers import irv_wsa

MAX_EXCHANGES = 60
SEARCH_EXCHANGES = MAX_EXCHANGES - 2
"""The other two exchanges score the members and the fixed candidates."""

_TUNED = {
    "Tuned weighted average": "Average weighted by accuracy",
    "Tuned fuzzy rank": "Fuzzy rank",
    "Tuned nonlinear": "Nonlinear, shared deviation",
}


def worth_tuning(fixed: Sequence[Trial]) -> bool:
    """No weights can prove better than a soft vote that makes too few mistakes to tell."""
    mistakes = fixed[0].counts[2]
    return len(fixed[0].fusion.weights) > 1 and clearly_better(mistakes, 0)


def tune_weights(fixed: Sequence[Trial], score: Callable[[list[Fusion]], Integers | None], seed: int) -> list[Trial]:
    """Search each weighted rule's member weights with IRV-WSA, all rules sharing each call to `score`.

    `score` returns None once its sums no longer compare with the earlier ones, which ends the search.
    """
    bases = {name: next(trial.fusion for trial in fixed if trial.name == base) for name, base in _TUNED.items()}
    members = len(fixed[0].fusion.weights)
    starts = np.vstack([np.ones(members), np.eye(members)])
    searches = {name: irv_wsa(starts, np.random.default_rng(derive_seed(seed, name))) for name in bases}
    batches: dict[str, Floats] = {name: next(search) for name, search in searches.items()}
    tried: list[Trial] = []
    for _ in range(SEARCH_EXCHANGES):
        asked = [(name, _weighted(bases[name], point)) for name, batch in batches.items() for point in batch]
        counts = score([fusion for _, fusion in asked])
        if counts is None:
            break
        rows = zip(asked, counts.tolist(), strict=True)
        tried += [Trial(name=name, fusion=fusion, counts=tuple(row), tries=1) for (name, fusion), row in rows]
        costs, owners = metrics.etlnet_cost(counts[:, :4]), np.array([name for name, _ in asked])
        batches = {name: search.send(costs[owners == name]) for name, search in searches.items()}
    if not tried:
        return []
    tries = fusion_choice.distinct_outcomes(np.array([trial.counts for trial in (*fixed, *tried)]))
    best = [min((trial for trial in tried if trial.name == name), key=lambda trial: trial.cost) for name in bases]
    return [trial.model_copy(update={"tries": tries}) for trial in best]


def _weighted(base: Fusion, weights: Floats) -> Fusion:
    return base.model_copy(update={"weights": tuple(weights.tolist())})
