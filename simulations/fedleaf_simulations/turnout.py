"""Which labs a round asks, and which of those then drop out: pure functions of the seed and the round."""

from collections.abc import Sequence

import numpy as np

from fedleaf_common.config import Plan
from fedleaf_common.seeds import derive_seed


def sampled(labs: Sequence[str], plan: Plan, least: int, number: int) -> list[str]:
    """At least `least` labs, from a series of shuffled passes, so that none goes long without a turn."""
    count = min(len(labs), max(least, round(plan.share * len(labs))))
    current, start = divmod((number - 1) * count, len(labs))
    first, second = (
        np.random.default_rng(derive_seed(plan.seed, "pass", current + i)).permutation(len(labs)) for i in (0, 1)
    )
    return sorted(labs[i] for i in list(dict.fromkeys([*first[start:], *second]))[:count])


def dropped(asked: Sequence[str], plan: Plan, least: int, number: int) -> set[str]:
    """Each lab drops out by chance, except that `least` stay: a deployed server would wait for that many."""
    if not plan.dropouts:
        return set()
    draws = {lab: np.random.default_rng(derive_seed(plan.seed, "dropout", number, lab)).random() for lab in asked}
    return {lab for lab in sorted(draws, key=draws.__getitem__, reverse=True)[least:] if draws[lab] < plan.dropouts}
