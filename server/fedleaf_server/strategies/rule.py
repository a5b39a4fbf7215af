"""What a round needs from a strategy, be it fedleaf's default or one of Flower's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from fedleaf_common.arrays import Floats
from fedleaf_server.aggregation.decoding import RoundUpdates
from fedleaf_server.checkpoint import Backbones


@dataclass(frozen=True)
class Step:
    """A strategy's answer to a round.

    offsets: the new offsets of the backbones that moved. Empty if the strategy skipped the round.
    server_steps: for each backbone summed, the length of its step over that of the labs' mean update.
    strategy_state: what the strategy remembers for the next round.
    """

    offsets: dict[str, Floats]
    server_steps: dict[str, float]
    strategy_state: dict[str, NDArray[Any]] = field(default_factory=dict)


class Rule(Protocol):
    """A strategy as the rounds use it. All that it remembers lies in the `Backbones` that it is given."""

    @property
    def description(self) -> str | None:
        """Its name and settings, or None for the default."""

    @property
    def needs_each_update(self) -> bool:
        """Whether it must see each lab's update, and not just their sum."""

    def begin_round(self, round_number: int, current: Backbones, asked: Sequence[str]) -> None:
        """Prepare for a round, before these labs are asked to train."""

    def step(self, updates: RoundUpdates, current: Backbones) -> Step:
        """Return the weights that follow from the round's updates."""
