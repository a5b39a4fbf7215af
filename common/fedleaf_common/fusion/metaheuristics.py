"""Metaheuristics that minimise a non-negative cost in the unit cube.

A search is a generator: it yields a batch of points and is sent their costs. The caller decides when to stop and
keeps the best point. Batches let one exchange with the labs serve whole populations, of several searches.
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
_CROSSOVER = 0.7


def search(optimiser: Optimiser, starts: Floats, rng: np.random.Generator) -> Search:
    """A new search for costs that come one by one.

    `starts`, shaped (points, dimensions), opens the population, and random points fill it up.
    """
    return _searches(_worst_striders)[optimiser](_filled(starts, _POPULATION, rng), rng)


def search_by_generations(optimiser: Optimiser, starts: Floats, rng: np.random.Generator, population: int) -> Search:
    """A new search for costs that come in few batches: the whole population moves in each."""
    return _searches(_all_striders)[optimiser](_filled(starts, population, rng), rng)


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


def _searches(striders: Callable[..., Search]) -> dict[Optimiser, Callable[[Floats, np.random.Generator], Search]]:
    return {
        "irv-wsa": partial(striders, improved=True),
        "wsa": partial(striders, improved=False),
        "ppbo": _ppbo,
        "random": _random_search,
        "differential-evolution": _differential_evolution,
    }


def _filled(starts: Floats, population: int, rng: np.random.Generator) -> Floats:
    return np.vstack([starts, rng.random((max(population - len(starts), 0), starts.shape[1]))])


def _random_search(points: Floats, rng: np.random.Generator) -> Search:
    while True:
        yield points
        points = rng.random(points.shape)


def _differential_evolution(points: Floats, rng: np.random.Generator) -> Search:
    """Differential evolution (Storn and Price, 1997): best/1/bin, with SciPy's default rates."""
    costs = np.array((yield points.copy()), float)
    count, dimensions = points.shape
    while True:
        first, second = np.array([rng.choice(count, 2, replace=False) for _ in range(count)]).T
        mutants = points[costs.argmin()] + rng.uniform(0.5, 1) * (points[first] - points[second])
        crossed = rng.random(points.shape) < _CROSSOVER
        crossed[np.arange(count), rng.integers(dimensions, size=count)] = True
        trials = np.where(crossed, mutants, points).clip(0, 1)
        found = np.asarray((yield trials))
        accepted = found <= costs
        points[accepted] = trials[accepted]
        costs[accepted] = found[accepted]


def _ppbo(points: Floats, rng: np.random.Generator) -> Search:
    """Paper-publishing-based optimisation, reconstructed: we found only its metaphor, of review and revision.

    Points move side by side, so that a sweep takes two batches.
    """
    costs = np.array((yield points.copy()), float)

    def try_out(movers: Integers, moved: Floats) -> Search:
        moved = moved.clip(0, 1)
        found = np.asarray((yield moved))
        accepted = found <= costs[movers]
        points[movers[accepted]] = moved[accepted]
        costs[movers[accepted]] = found[accepted]

    for sweep in itertools.count(1):
        if len(authors := np.flatnonzero(costs > costs.min())):
            reviewers = [rng.choice(np.flatnonzero(costs < costs[author])) for author in authors]
            gaps = points[reviewers] - points[authors]
            yield from try_out(
                authors, points[authors] + rng.random(gaps.shape) * rng.integers(1, 3, gaps.shape) * gaps
            )
        yield from try_out(np.arange(len(points)), points + (1 - 2 * rng.random(points.shape)) / sweep)


def _worst_striders(points: Floats, rng: np.random.Generator, *, improved: bool) -> Search:
    """WSA (Kaveh and Dadras Eslamlou, 2020), or with its `improved` random variable (doi:10.1038/s41598-025-93225-9).

    The territory count, the roulette and the bounds on that variable are our reading. The worst striders of all
    territories move side by side.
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


def _all_striders(points: Floats, rng: np.random.Generator, *, improved: bool) -> Search:
    """The same search in one territory, where every strider takes the next step of its life in every batch."""
    pond = _Pond(points, (yield points.copy()), rng, improved=improved)
    striders = [pond.lives(strider) for strider in range(len(points))]
    moves = [next(lives) for lives in striders]
    while True:
        costs = yield np.array(moves)
        moves = [lives.send(float(cost)) for lives, cost in zip(striders, costs, strict=True)]


class _Pond:
    """The water striders' places and costs, and the best place that any has seen."""

    def __init__(self, points: Floats, costs: Floats, rng: np.random.Generator, *, improved: bool) -> None:
        self._improved = improved
        self.points = points
        self.costs = np.array(costs, float)
        self._rng = rng
        self._best = points[self.costs.argmin()].copy()
        self._best_cost = float(self.costs.min())

    def lives(self, strider: int) -> _Life:
        """One strider's lives without end. It mates with those that rank above it, and the best with the second."""
        while True:
            ranked = np.argsort(self.costs, kind="stable")
            above = ranked[: ranked.tolist().index(strider)]
            yield from self.life(np.append(above if len(above) else ranked[1], strider))

    def life(self, territory: Integers) -> _Life:
        """The territory's last strider mates, then feeds, then is reborn, stopping once it has improved."""
        male = territory[-1]
        females = territory[:-1]
        odds = np.arange(len(females), 0, -1)
        female = self._rng.choice(females, p=odds / odds.sum())
        point, cost = yield from self._visit(self._mate(self.points[male], self.points[female]))
        if cost >= self.costs[male]:
            point, cost = yield from self._visit(point + 2 * self._random() * (self._best - point))
        if cost >= self.costs[male]:
            low = self.points[territory].min(0)
            high = self.points[territory].max(0)
            point, cost = yield from self._visit(low + 2 * self._random() * (high - low))
        self.points[male] = point
        self.costs[male] = cost

    def _mate(self, male: Floats, female: Floats) -> Floats:
        if not self._improved:
            reach = self._random()
            if self._rng.random() < 0.5:
                reach = reach + 1
            return np.asarray(male + (female - male) * reach)
        ratio = (self._best_cost * self._best + 1e-12) / (self.costs.mean() * self.points.mean(0) + 1e-12)
        r1 = ratio.clip(0.1, 1)
        reach = r1 if self._rng.random() < 0.5 else 1 + np.minimum(self._random() / r1**2, 1)
        return np.asarray(male + (female - male) * reach)

    def _visit(self, point: Floats) -> Generator[Floats, float, tuple[Floats, float]]:
        point = point.clip(0, 1)
        cost = yield point
        if cost < self._best_cost:
            self._best = point
            self._best_cost = cost
        return point, cost

    def _random(self) -> Floats:
        return np.asarray(self._rng.random(len(self._best)))
