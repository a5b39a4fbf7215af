"""What a bench measures, and the comparisons that follow."""

from statistics import median
from typing import Self

import numpy as np

from fedleaf_common.storage.files import Record, Stored


class Curve(Stored):
    """After each round: the processor seconds since the start, and the mean test accuracy over labs."""

    seconds: list[float]
    accuracy: list[float]

    @property
    def round_seconds(self) -> float:
        """The processor time of the median round."""
        return float(median(np.diff(self.seconds)))

    def seconds_to(self, target: float) -> float | None:
        """The processor time at which the accuracy first reaches `target`, if it ever does."""
        rounds = zip(self.seconds, self.accuracy, strict=True)
        return next((seconds for seconds, accuracy in rounds if accuracy >= target), None)


class TunedRate(Record):
    """The learning rate that did best, and the `validation` accuracy at each one tried."""

    rate: float
    validation: dict[float, float]


class Peer(Curve):
    """A peer's curve, and the rate of each model in it."""

    rates: dict[str, TunedRate]


class Race(Record):
    """One of our recipes against one peer. `target_accuracy` is the peer's best in any round.

    Each speedup is the peer's time over ours, and 0 for a target that we never reach. `error_ratio` is our errors after
    the last round over the peer's at its best, and None if it then made none.
    """

    recipe: str
    peer: str
    target_accuracy: float
    seconds_to_target: float | None
    peer_seconds_to_target: float
    time_to_accuracy_speedup: float
    round_speedup: float
    error_ratio: float | None

    @classmethod
    def between(cls, recipe: str, ours: Curve, peer: str, theirs: Curve) -> Self:
        """The comparison of two curves."""
        target = max(theirs.accuracy)
        our_time = ours.seconds_to(target)
        their_time = theirs.seconds[theirs.accuracy.index(target)]
        return cls(
            recipe=recipe,
            peer=peer,
            target_accuracy=target,
            seconds_to_target=our_time,
            peer_seconds_to_target=their_time,
            time_to_accuracy_speedup=their_time / our_time if our_time else 0,
            round_speedup=theirs.round_seconds / ours.round_seconds,
            error_ratio=(1 - ours.accuracy[-1]) / (1 - target) if target < 1 else None,
        )


class Bench(Stored):
    """All curves and races. The two speedups are those of `recipe` against its `hardest_peer`."""

    format: int = 2
    round_speedup: float
    time_to_accuracy_speedup: float
    recipe: str
    hardest_peer: str
    labs: int
    training_photos: int
    hardware: str
    threads: int
    races: list[Race]
    ours: dict[str, Curve]
    peers: dict[str, Peer]
