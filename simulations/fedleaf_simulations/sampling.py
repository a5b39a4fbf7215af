"""Which labs a round asks, and which of those then drop out: pure functions of the seed and the round."""

from collections.abc import Sequence

import numpy as np

from fedleaf_common.config.settings import Plan
from fedleaf_common.seeds import derive_seed


def sampled(labs: Sequence[str], plan: Plan, least: int, round_number: int) -> list[str]:
    """The labs that a round asks: `least` or more, from shuffled passes, so that none goes long without a turn."""

    def shuffled(pass_number: int) -> list[int]:
        rng = np.random.default_rng(derive_seed(plan.seed, "pass", pass_number))
        return list(rng.permutation(len(labs)))

    count = min(len(labs), max(least, round(plan.share * len(labs))))
    pass_number, start = divmod((round_number - 1) * count, len(labs))
    queue = list(dict.fromkeys(shuffled(pass_number)[start:] + shuffled(pass_number + 1)))
    return sorted(labs[index] for index in queue[:count])


def dropped(labs: Sequence[str], plan: Plan, least: int, round_number: int) -> set[str]:
    """The asked labs that drop out of a round by chance. `least` stay, and no lab misses all its turns."""

    def draw(lab: str, turn: int) -> float:
        return np.random.default_rng(derive_seed(plan.seed, "dropout", turn, lab)).random()

    def can_miss(lab: str) -> bool:
        turns = (turn for turn in range(1, plan.rounds + 1) if lab in sampled(labs, plan, least, turn))
        return any(turn > round_number or draw(lab, turn) >= plan.dropouts for turn in turns)

    by_luck = sorted(sampled(labs, plan, least, round_number), key=lambda lab: -draw(lab, round_number))
    return {lab for lab in by_luck[least:] if draw(lab, round_number) < plan.dropouts and can_miss(lab)}
