"""Which labs a round asks, and which of those then drop out: pure functions of the seed and the round."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fedleaf_common.config.settings import Plan
from fedleaf_common.seeds import derive_seed


def sampled(labs: Sequence[str], plan: Plan, least: int, number: int) -> list[str]:
    """At least `least` labs, from a series of shuffled passes, so that none goes long without a turn."""
    count = min(len(labs), max(least, round(plan.share * len(labs))))
    current, start = divmod((number - 1) * count, len(labs))
    first, second = (
        np.random.default_rng(derive_seed(plan.seed, "pass", current + i)).permutation(len(labs)) for i in (0, 1)
    )
    return sorted(labs[i] for i in list(dict.fromkeys([*first[start:], *second]))[:count])


@lru_cache(maxsize=1)
def dropped(labs: tuple[str, ...], plan: Plan, least: int, number: int) -> set[str]:
    """Each asked lab drops out by chance, except that `least` stay, and that no lab misses all its turns."""

    def draw(lab: str, number: int) -> float:
        return np.random.default_rng(derive_seed(plan.seed, "dropout", number, lab)).random()

    def can_miss(lab: str) -> bool:
        turns = (other for other in range(1, plan.rounds + 1) if lab in sampled(labs, plan, least, other))
        return any(other > number or draw(lab, other) >= plan.dropouts for other in turns)

    by_luck = sorted(sampled(labs, plan, least, number), key=lambda lab: -draw(lab, number))
    return {lab for lab in by_luck[least:] if draw(lab, number) < plan.dropouts and can_miss(lab)}
