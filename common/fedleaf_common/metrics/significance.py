"""Whether one model really beats another on the same photos, or only by luck."""

import numpy as np

from fedleaf_common.arrays import Flags

SIGNIFICANCE = 0.05


def clearly_better(wins: int, losses: int, *, tries: int = 1) -> bool:
    """One-sided sign test on the photos that only one of two models gets right.

    `tries` is the number of contenders from which this one was picked (Bonferroni's correction).
    """
    from scipy.stats import binom

    return bool(wins > losses and binom.sf(wins - 1, wins + losses, 0.5) <= SIGNIFICANCE / tries)


def disagreements(first: Flags, second: Flags) -> tuple[int, int]:
    """How many photos only the first model gets right, and how many only the second."""
    return int((first & ~second).sum()), int((second & ~first).sum())


def accuracy_interval(right: Flags) -> tuple[float, float]:
    """Wilson's 95% interval."""
    from scipy.stats import binomtest  # It takes longer to import than a diagnosis takes.

    low, high = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
    return float(low), float(high)


def difference_interval(first: Flags, second: Flags) -> tuple[float, float]:
    """A 95% interval on the first accuracy minus the second, for paired photos."""
    return gain_interval(*disagreements(first, second), len(first))


def gain_interval(wins: int, losses: int, scored: int) -> tuple[float, float]:
    """A 95% interval on a gain in accuracy, from the photos that only one of two models got right, and all.

    Bonett and Price's adjusted Wald interval: unlike a bootstrap, it stays wide when few photos all agree.
    """
    photos = scored + 2
    won = (wins + 1) / photos
    lost = (losses + 1) / photos
    margin = 1.96 * float(np.sqrt((won + lost - (won - lost) ** 2) / photos))
    return max(won - lost - margin, -1.0), min(won - lost + margin, 1.0)
