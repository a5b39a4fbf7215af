"""What releases cost in (epsilon, delta), by Opacus's Rényi accountant. The unit is one photo, added or removed."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

from opacus.accountants.analysis import rdp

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


def order_for(epsilon: float, delta: float, inherited: Sequence[Cost] = ()) -> float:
    """The Rényi order at which to keep a budget: the one that leaves plain Gaussian releases the most room.

    A release may be chosen in the light of earlier ones, so the order must be fixed before them (Feldman and Zrnic,
    2021). `inherited` holds those that were made with no order fixed.
    """
    return max(_ORDERS, key=lambda order: (epsilon - _to_epsilon(_total(inherited, order), order, delta)) / order)


def epsilon_of(costs: Iterable[Cost], delta: float, order: float) -> float:
    """What the releases cost together."""
    total = _total(costs, order)
    return max(0.0, _to_epsilon(total, order, delta)) if total else 0.0


def least_noise(costs_at: Callable[[float], Iterable[Cost]], epsilon: float, delta: float, order: float) -> float:
    """The least noise at which the costs stay within the budget, or MAX_NOISE if none below it does."""
    low = 0.1
    high = MAX_NOISE
    while high / low > 1.001:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if epsilon_of(costs_at(middle), delta, order) <= epsilon else (middle, high)
    return high


def _total(costs: Iterable[Cost], order: float) -> float:
    """The releases' summed Rényi divergence.

    Within a run a photo is in one pool only, so the dearer pool counts. It may change pools between runs.
    """
    runs: dict[str, dict[Pool, float]] = {}
    for cost, times in Counter(costs).items():
        pools = runs.setdefault(cost.run, {})
        pools[cost.pool] = pools.get(cost.pool, 0) + times * _divergence(cost.noise, cost.rate, order)
    return sum(max(pools.values()) for pools in runs.values())


@cache
def _divergence(noise: float, rate: float, order: float) -> float:
    return float(rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=[order])[0])


def _to_epsilon(divergence: float, order: float, delta: float) -> float:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # Opacus would like to pick from several.
        return float(rdp.get_privacy_spent(orders=[order], rdp=[divergence], delta=delta)[0])
