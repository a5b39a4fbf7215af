"""A round's summed integers as updates: their mean, and whether honest labs could have sent them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.protocol import messages
from fedleaf_common.updates import RMS_SHARE, UpdateKey, squared_norm
from fedleaf_server.aggregation.plain import Aggregate
from fedleaf_server.checkpoint import History


class Summed(NamedTuple):
    """For one part of a backbone: the sums of the labs' encoded changes, of their energies and of their weights."""

    change: Integers
    energy: int
    weight: int


@dataclass(frozen=True)
class RoundUpdates:
    """What the labs sent in one round, for a strategy to turn into new weights."""

    request: messages.Train
    total: Aggregate
    history: History

    @property
    def keys(self) -> list[UpdateKey]:
        """The parts of backbones that were summed."""
        return [key for key in self.history.update_keys if key.change in self.total.summed]

    def weight(self, labs: Sequence[str]) -> int:
        """Return the weight that these labs have together."""
        return sum(self.history.labs[lab].profile.weight for lab in labs)

    def by_backbone(self) -> dict[str, dict[UpdateKey, Summed]]:
        """Return the sums of each backbone's parts."""
        sums: dict[str, dict[UpdateKey, Summed]] = {}
        for key in self.keys:
            sums.setdefault(key.backbone, {})[key] = self._summed(key, self.total.arrays, self.total.summed[key.change])
        return sums

    def mean(self, key: UpdateKey) -> Floats:
        """Return the weighted mean of the labs' changes to one part."""
        return self._decoded(key, self._summed(key, self.total.arrays, self.total.summed[key.change]))

    def change_by(self, lab: str, key: UpdateKey) -> Floats:
        """Return one lab's change to one part. Only a query with `keep_each` has it."""
        return self._decoded(key, self._summed(key, self.total.each[lab], [lab]))

    def are_plausible(self) -> bool:
        """Return whether labs that clipped their changes could have produced these sums."""
        return all(
            plausible(list(parts.values()), levels=self.request.levels, size=self.history.pins[name].length)
            for name, parts in self.by_backbone().items()
        )

    def _summed(self, key: UpdateKey, arrays: Mapping[str, Integers], labs: Sequence[str]) -> Summed:
        return Summed(arrays[key.change], int(arrays[key.energy][0]), self.weight(labs))

    def _decoded(self, key: UpdateKey, summed: Summed) -> Floats:
        return weighted_mean(summed, levels=self.request.levels, limit=self.request.limits[key.backbone])


def weighted_mean(part: Summed, *, levels: int, limit: float) -> Floats:
    """Return the mean change that a sum of integers stands for."""
    return part.change.astype(np.float32) * np.float32(limit / (levels * part.weight))


def plausible(parts: Sequence[Summed], *, levels: int, size: int) -> bool:
    """Return whether labs that clipped their changes to a backbone of `size` weights could have produced these sums."""
    for change, energy, weight in parts:
        in_range = int(change.min()) >= -levels * weight and int(change.max()) <= levels * weight
        if not (in_range and squared_norm(change) <= weight * energy * (1 + 1e-9)):
            return False
    heaviest = max(part.weight for part in parts)
    return sum(part.energy for part in parts) <= heaviest * (size * (RMS_SHARE * levels + 0.5) ** 2 + len(parts))
