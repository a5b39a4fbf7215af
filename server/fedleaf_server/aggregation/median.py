"""The coordinate median (Yin et al., 2018) in place of the mean. It needs each lab's change, so it rules out masks."""

import math
from collections.abc import Callable, Collection

import numpy as np

from fedleaf_common import updates
from fedleaf_common.protocol.messages import Contribution
from fedleaf_server.aggregation.plain import Adder, Aggregate, Layout, PlainAggregator, Query
from fedleaf_server.labs.exchange import Exchange


class _Keeper(Adder):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.kept: dict[str, Contribution] = {}

    def add(self, lab: str, contribution: Contribution, names: Collection[str]) -> None:
        super().add(lab, contribution, names)
        self.kept[lab] = contribution


class MedianAggregator(PlainAggregator):
    """Gives the total that labs would have sent if each had made the median change, with the median energy."""

    def __init__(self, exchange: Exchange, weight_of: Callable[[str], int]) -> None:
        super().__init__(exchange)
        self._weight_of = weight_of

    def sum(self, query: Query) -> Aggregate:
        total = self._sum(query, keeper := _Keeper(query.layout))
        for name, labs in total.summed.items():
            if (energy := f"energy/{name}") in total.arrays:
                weights = {lab: np.float32(self._weight_of(lab)) for lab in labs}
                weight = int(sum(weights.values()))
                change, typical = (
                    weight * np.median([keeper.kept[lab].arrays[array] / weights[lab] for lab in labs], 0)
                    for array in (name, energy)
                )
                total.arrays[name] = np.trunc(change).astype(updates.INTEGER)
                total.arrays[energy][0] = max(math.floor(typical[0]), updates.energy(total.arrays[name], weight))
        return total
