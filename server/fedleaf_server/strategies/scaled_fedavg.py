"""The default strategy: FedAvg (McMahan et al., 2017), with a server step that suits two labs or a hundred.

It is no Flower strategy, because it needs the summed squared lengths of the updates beside their mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedleaf_common import schedule
from fedleaf_common.updates import UpdateKey, squared_norm
from fedleaf_server.aggregation.decoding import RoundUpdates, Summed
from fedleaf_server.checkpoint import Backbones
from fedleaf_server.strategies.rule import Step

_MOST_LABS = 0.75


@dataclass(frozen=True)
class ScaledFedAvg:
    """The `Rule` that adds the labs' weighted mean change: times `server_step`, or to a solved member with momentum."""

    max_server_step: float
    rounds: int
    description: None = None
    needs_each_update: bool = False

    def begin_round(self, round_number: int, current: Backbones, asked: Sequence[str]) -> None:
        """Nothing needs preparing."""

    def step(self, updates: RoundUpdates, current: Backbones) -> Step:
        offsets = {}
        steps = {}
        remembered = dict(current.strategy_state)
        for name, parts in updates.by_backbone().items():
            offsets[name] = current.offsets[name].copy()
            spans = updates.history.pins[name].parts
            if "solution" in spans:
                key = UpdateKey("solution", name)
                steps[name], momentum = self._pace(updates, key)
                remembered[name] = steps[name] * updates.mean(key) + momentum * remembered.get(name, np.float32(0))
                offsets[name][spans[key.part]] += remembered[name]
            else:
                steps[name] = server_step(list(parts.values()), at_most=self.max_server_step)
                for key in parts:
                    offsets[name][spans[key.part]] += np.float32(steps[name]) * updates.mean(key)
        return Step(offsets, steps, remembered)

    def _pace(self, updates: RoundUpdates, key: UpdateKey) -> tuple[float, float]:
        """The step and the momentum for a solved member."""
        present = updates.weight(updates.total.summed[key.change]) / updates.weight(updates.history.holders(key))
        step, momentum = schedule.solved_pace(updates.request.number, self.rounds, most_labs=present >= _MOST_LABS)
        return min(step, self.max_server_step), momentum


def server_step(parts: Sequence[Summed], *, at_most: float) -> float:
    """Return the factor that makes a backbone's mean change as long as one lab's typical change.

    Labs with different crops pull in unrelated directions, so the mean of n changes is about sqrt(n) times too short.
    Labs that agree, or one lab alone, get a step of 1.
    """
    typical = sum(part.energy / part.weight for part in parts)
    mean = sum(squared_norm(part.change) / part.weight**2 for part in parts)
    return min(at_most, math.sqrt(typical / mean)) if mean else 1.0
