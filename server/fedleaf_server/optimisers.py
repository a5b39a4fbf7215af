"""Metaheuristics that minimise a non-negative cost in the unit cube.

A search is a generator: it yields a batch of points and is sent their costs. The caller decides when to stop and
keeps the best point. Batches let one exchange with the labs serve several points, and several searches.
"""

from collections.abc import Generator

import numpy as np

from fedleaf_common.arrays import Floats, Integers

Search = Generator[Floats, Floats, None]
_Life = Generator[Floats, float, None]

_POPULATION = 10
_TERRITORIES = 2


def irv_wsa(starts: Floats, rng: np.random.Generator) -> Search:
    """The water strider algorithm with an improved random variable (doi:10.1038/s41598-025-93225-9).

    `starts`, shaped (points, dimensions), opens the population. The paper leaves the territory count, the roulette
    and the bounds on its random variable open: those are our reading. Territories move side by side.
    """
    extra = rng.random((max(_POPULATION - len(starts), 0), starts.shape[1]))
    points = np.vstack([starts, extra])
    pond = _Pond(points, (yield points.copy()), rng)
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
    def __init__(self, points: Floats, costs: Floats, rng: np.random.Generator) -> None:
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
