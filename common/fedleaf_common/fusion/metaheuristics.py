"""Metaheuristics that minimise a non-negative cost in the unit cube.

A search is a generator: it yields a batch of points and is sent their costs. The caller decides when to stop and
keeps the best point. Batches let one exchange with the labs serve several points, and several searches.
"""

import itertools
from collections.abc import Callable, Generator
from functools import partial
from typing import Literal

import numpy as np

from fedleaf_common.arrays import Floats, Integers

Optimiser = Literal["irv-wsa", "wsa", "ppbo", "random", "differential-evolution"]
Search = Generator[Floats, Floats, None]
_Life = Generator[Floats, float, None]

_POPULATION = 10
_TERRITORIES = 2


def search(optimiser: Optimiser, starts: Floats, rng: np.random.Generator) -> Search:
    """`starts`, shaped (points, dimensions), opens the population, and random points fill it up."""
    extra = rng.random((max(_POPULATION - len(starts), 0), starts.shape[1]))
    searches: dict[Optimiser, Callable[[Floats, np.random.Generator], Search]] = {
        "irv-wsa": partial(_water_striders, improved=True),
        "wsa": partial(_water_striders, improved=False),
        "ppbo": _ppbo,
        "random": _random_search,
        "differential-evolution": _differential_evolution,
    }
    return searches[optimiser](np.vstack([starts, extra]), rng)


def minimise(
    cost: Callable[[Floats], float], optimiser: Optimiser, starts: Floats, evaluations: int, seed: int
) -> tuple[Floats, float]:
    """The first best point of exactly `evaluations`, and its cost."""
    running = search(optimiser, starts, np.random.default_rng(seed))
    tried: list[tuple[Floats, float]] = []
    batch = next(running)
    while True:
        scored = [(point.copy(), cost(point)) for point in batch[: evaluations - len(tried)]]
        tried += scored
        if len(tried) == evaluations:
            return min(tried, key=lambda pair: pair[1])
        batch = running.send(np.array([value for _, value in scored]))


def _random_search(points: Floats, rng: np.random.Generator) -> Search:
    while True:
        yield points
        points = rng.random((_POPULATION, points.shape[1]))


def _differential_evolution(points: Floats, rng: np.random.Generator) -> Search:
    """SciPy's, a generation at a time.

    SciPy wants to call the cost itself, so each generation runs twice from one seed: to learn its trial points, and
    then with their costs.
    """
    from scipy.optimize import differential_evolution

    known = dict(zip(map(_point_key, points), (yield points.copy()), strict=True))
    asked: list[Floats] = []

    def recall(point: Floats) -> float:
        asked.append(point.clip(0, 1))
        return float(known.get(_point_key(point), 1e30))

    while True:
        settings = {"init": points, "maxiter": 1, "tol": 0, "polish": False, "updating": "deferred"}
        generation = partial(differential_evolution, recall, [(0, 1)] * points.shape[1], **settings)
        seed = int(rng.integers(2**32))
        generation(seed=seed)
        trials = np.array(asked[-len(points) :])
        known |= dict(zip(map(_point_key, trials), (yield trials), strict=True))
        points = generation(seed=seed).population
        asked.clear()


def _point_key(point: Floats) -> tuple[float, ...]:
    return tuple(point.round(9).tolist())


def _ppbo(points: Floats, rng: np.random.Generator) -> Search:
    """Paper-publishing-based optimisation, reconstructed: we found only its metaphor, of review and revision.

    Members move side by side, so that a sweep takes two batches.
    """
    costs = np.array((yield points.copy()), float)

    def try_out(members: Integers, moved: Floats) -> Search:
        moved = moved.clip(0, 1)
        found = np.asarray((yield moved))
        accepted = found <= costs[members]
        points[members[accepted]], costs[members[accepted]] = moved[accepted], found[accepted]

    for sweep in itertools.count(1):
        if len(authors := np.flatnonzero(costs > costs.min())):
            reviewers = [rng.choice(np.flatnonzero(costs < costs[author])) for author in authors]
            gaps = points[reviewers] - points[authors]
            yield from try_out(
                authors, points[authors] + rng.random(gaps.shape) * rng.integers(1, 3, gaps.shape) * gaps
            )
        yield from try_out(np.arange(len(points)), points + (1 - 2 * rng.random(points.shape)) / sweep)


def _water_striders(points: Floats, rng: np.random.Generator, *, improved: bool) -> Search:
    """WSA (Kaveh and Dadras Eslamlou, 2020), or with its `improved` random variable (doi:10.1038/s41598-025-93225-9).

    The territory count, the roulette and the bounds on that variable are our reading. Territories move side by side.
    """
    pond = _Pond(points, (yield points.copy()), rng, improved=improved)
    while True:
        ranked = np.argsort(pond.costs, kind="stable")
        lives = [pond.life(ranked[first::_TERRITORIES]) for first in range(_TERRITORIES)]
        moves = {life: next(life) for life in lives}
        while moves:
            costs = yield np.array(list(moves.values()))
            for life, cost in zip(list(moves), costs, strict=True):
                try:
                    moves[life] = life.send(float(cost))
                except StopIteration:
                    del moves[life]


class _Pond:
    def __init__(self, points: Floats, costs: Floats, rng: np.random.Generator, *, improved: bool) -> None:
        self._improved = improved
        self.points, self.costs, self._rng = points, np.array(costs, float), rng
        self._best, self._best_cost = points[self.costs.argmin()].copy(), float(self.costs.min())

    def life(self, territory: Integers) -> _Life:
        """The territory's worst strider mates, then feeds, then is reborn, stopping once it has improved."""
        male, females = territory[-1], territory[:-1]
        odds = np.arange(len(females), 0, -1)
        female = self._rng.choice(females, p=odds / odds.sum())
        point, cost = yield from self._visit(self._mate(self.points[male], self.points[female]))
        if cost >= self.costs[male]:
            point, cost = yield from self._visit(point + 2 * self._random() * (self._best - point))
        if cost >= self.costs[male]:
            low, high = self.points[territory].min(0), self.points[territory].max(0)
            point, cost = yield from self._visit(low + 2 * self._random() * (high - low))
        self.points[male], self.costs[male] = point, cost

    def _mate(self, male: Floats, female: Floats) -> Floats:
        if not self._improved:
            return np.asarray(male + (female - male) * (self._random() + (self._rng.random() < 0.5)))
        ratio = (self._best_cost * self._best + 1e-12) / (self.costs.mean() * self.points.mean(0) + 1e-12)
        r1 = ratio.clip(0.1, 1)
        reach = r1 if self._rng.random() < 0.5 else 1 + np.minimum(self._random() / r1**2, 1)
        return np.asarray(male + (female - male) * reach)

    def _visit(self, point: Floats) -> Generator[Floats, float, tuple[Floats, float]]:
        point = point.clip(0, 1)
        cost = yield point
        if cost < self._best_cost:
            self._best, self._best_cost = point, cost
        return point, cost

    def _random(self) -> Floats:
        return np.asarray(self._rng.random(len(self._best)))
