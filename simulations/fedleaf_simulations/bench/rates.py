"""Tuning a learning rate on a grid that grows until its best is not at an edge."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_FACTOR = 10**0.5


def tune(score: Callable[[float], float], first: float) -> tuple[float, dict[float, float]]:
    """The rate with the highest score, and the score of each rate tried, in rising order of rates.

    It begins with `first` and its two neighbours, side by side. A tie goes to the rate nearest to `first`.
    """

    def rate_at(step: int) -> float:
        return float(f"{first * _FACTOR**step:.2g}")

    steps = (0, -1, 1)
    with ThreadPoolExecutor(len(steps)) as pool:
        scores = dict(zip(steps, pool.map(score, map(rate_at, steps)), strict=True))
    while (best := max(scores, key=scores.__getitem__)) in (min(scores), max(scores)):
        beyond = best + 1 if best > 0 else best - 1
        scores[beyond] = score(rate_at(beyond))
    return rate_at(best), {rate_at(step): scores[step] for step in sorted(scores)}
