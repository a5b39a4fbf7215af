"""One run as the server sees it: its settings, its stored state, and the means to ask labs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedleaf_common.arrays import Floats
from fedleaf_common.config.settings import Plan
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.messages import Failure
from fedleaf_server.aggregation.masked import MaskedAggregator
from fedleaf_server.aggregation.plain import Aggregator, PlainAggregator
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.labs.exchange import Exchange, Excluded
from fedleaf_server.labs.presence import Presence
from fedleaf_server.strategies import choice
from fedleaf_server.strategies.flower_rule import FlowerRule
from fedleaf_server.strategies.rule import Rule
from fedleaf_server.strategies.scaled_fedavg import ScaledFedAvg

SUMS_FOLDER = "sums"


@dataclass(frozen=True)
class Job:
    """What a caller gives the server to run.

    folder: holds the checkpoint to go on from.
    sample: gives the labs to ask in a round, if not all of them.
    on_round: is told each round's number and weights, once the round is stored.
    strategy: the caller's own Flower strategy. The plan may name a stock one instead.
    """

    folder: Path
    plan: Plan
    presence: Presence
    masked: bool
    progress: Progress
    sample: Callable[[int], Collection[str]] | None = None
    on_round: Callable[[int, Mapping[str, Floats]], None] = lambda round_number, offsets: None
    strategy: Strategy | None = None


class Federation:
    """A run in progress: its checkpoint, its strategy, and the ways to ask labs and to sum their answers."""

    def __init__(self, job: Job, grid: Grid) -> None:
        self.job = job
        self.plan = job.plan
        self.presence = job.presence
        self.progress = job.progress
        self.state = Checkpoint.load(job.folder)
        self.history = self.state.history
        self.exchange = Exchange(grid, job.presence, self.history.count_traffic)
        self.aggregator: Aggregator = PlainAggregator(self.exchange)
        if job.masked:
            self.aggregator = MaskedAggregator(self.exchange, job.presence, job.folder / SUMS_FOLDER)
        self.rule: Rule = ScaledFedAvg(job.plan.max_server_step, job.plan.rounds)
        if (strategy := choice.usable(job.strategy, job.plan, masked=job.masked)) is not None:
            self.rule = FlowerRule(strategy, self.history, job.progress)

    def save(self) -> None:
        """Store the checkpoint."""
        self.state.save(self.job.folder)

    def enrolled_labs(self) -> list[str]:
        """Return the enrolled labs that are not revoked, present or not."""
        keys = self.presence.public_keys()
        return [lab for lab, enrolled in sorted(self.history.labs.items()) if keys.get(lab) == enrolled.key]

    def weights(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """Return the fields of a `Weights` request that are the same for all labs, and each lab's offsets."""
        history = self.history
        for_all, moved = self.state.weights()
        by_lab = {lab: {n: moved[n] for n in history.shared_by(lab) if n in moved} for lab in self.enrolled_labs()}
        return for_all, by_lab

    def report_left_out(self, left_out: Mapping[str, Failure | Excluded], occasion: str) -> None:
        """Tell the user which labs took no part in something, and why."""
        for lab, reason in left_out.items():
            self.progress.warn(f"Lab {lab} is left out of {occasion}: {reason.explanation}.")
