"""What releases cost in (epsilon, delta), by Opacus's Rényi accountant. The unit is one photo, added or removed."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from opacus.accountants.analysis import rdp

from fedleaf_common.arrays import Floats

Pool = Literal["train", "validation"]

MAX_NOISE = 1000.0
_ORDERS = [
    1.25,
    1.5,
    1.75,
    2.0,
    2.5,
    3.0,
    3.5,
    *map(float, (4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 128, 256)),
]


class Cost(NamedTuple):
    """One Gaussian release about a pool of photos, each of which is sampled at `rate`. `noise` is per sensitivity."""

    run: str
    pool: Pool
    noise: float
    rate: float = 1.0


def epsilon_of(costs: Iterable[Cost], delta: float) -> float:
    """Within a run a photo is in one pool only, so the dearer pool counts. It may change pools between runs."""
    runs: dict[str, dict[Pool, Floats]] = {}
    for cost, times in Counter(costs).items():
        pools = runs.setdefault(cost.run, {})
        pools[cost.pool] = pools.get(cost.pool, 0) + times * _curve(cost.noise, cost.rate)
    if not runs:
        return 0.0
    total = np.sum([np.max(list(pools.values()), axis=0) for pools in runs.values()], axis=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # The bound holds, and is only less tight.
        return max(0.0, float(rdp.get_privacy_spent(orders=_ORDERS, rdp=total, delta=delta)[0]))


def least_noise(costs_at: Callable[[float], Iterable[Cost]], epsilon: float, delta: float) -> float:
    """The least noise at which the costs stay within the budget, or MAX_NOISE if none below it does."""
    low, high = 0.1, MAX_NOISE
    while high / low > 1.001:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if epsilon_of(costs_at(middle), delta) <= epsilon else (middle, high)
    return high


@cache
def _curve(noise: float, rate: float) -> Floats:
    return np.asarray(rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS))
