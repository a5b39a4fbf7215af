"""One run as the server's stages see it: its settings, its stored state, and the means to ask labs."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedleaf_common import updates
from fedleaf_common.arrays import Floats
from fedleaf_common.config.settings import Plan
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Profile
from fedleaf_server.aggregation.masked import MaskedAggregator
from fedleaf_server.aggregation.median import MedianAggregator
from fedleaf_server.aggregation.plain import Aggregator, PlainAggregator
from fedleaf_server.checkpoint import Checkpoint, Enrolled
from fedleaf_server.labs.exchange import Exchange, explained
from fedleaf_server.labs.presence import Presence

SUMS_FOLDER = "sums"


@dataclass(frozen=True)
class Job:
    """`folder` holds the checkpoint to go on from. `sample` gives the labs to ask in a round, if not all of them.

    `on_round` is told each round's number and weights.
    """

    folder: Path
    plan: Plan
    presence: Presence
    masked: bool
    progress: Progress
    sample: Callable[[int], Collection[str]] | None = None
    on_round: Callable[[int, Mapping[str, Floats]], None] = lambda number, offsets: None
    strategy: Strategy | None = None


class Federation:
    def __init__(self, job: Job, grid: Grid) -> None:
        self.job, self.plan, self.presence, self.progress = job, job.plan, job.presence, job.progress
        self.state = Checkpoint.load(job.folder)
        self.history = self.state.history
        self.exchange = Exchange(grid, job.presence, self.history.traffic)
        self.aggregator: Aggregator = PlainAggregator(self.exchange)
        if job.plan.method == "median":
            self.aggregator = MedianAggregator(self.exchange, lambda lab: self.history.labs[lab].profile.weight)
        if job.masked:
            self.aggregator = MaskedAggregator(self.exchange, job.presence, job.folder / SUMS_FOLDER)

    def save(self) -> None:
        self.state.save(self.job.folder)

    def members(self) -> list[str]:
        """The enrolled labs that are not revoked, present or not."""
        keys = self.presence.members()
        return [lab for lab, enrolled in sorted(self.history.labs.items()) if keys.get(lab) == enrolled.key]

    def enrol(self, *, afresh: bool = False) -> dict[str, str]:
        """Learn the profile of each lab that is new, or has a new key. Returns the reason for each that gave none."""
        keys, known = self.presence.members(), [] if afresh else self.members()
        waiting = [lab for lab in self.presence.present() if lab in keys and lab not in known]
        profiles: dict[str, Profile] = {}

        def accept(lab: str, profile: Profile) -> None:
            sized = all("projection" in pin.parts for pin in profile.pins.values())
            if profile.reach.keys() != profile.pins.keys() or not sized:
                raise messages.LabError(messages.Failure.MALFORMED)
            profiles[lab] = profile

        failures = self.exchange.ask(dict.fromkeys(waiting, messages.Describe()), Profile, accept, brief=True)
        if afresh:
            self.history.labs = {}
        self.history.labs |= {lab: Enrolled(key=keys[lab], profile=profiles[lab]) for lab in sorted(profiles)}
        for lab in () if afresh else profiles:  # A new key may mean a new home.
            self.history.receipts.pop(lab, None)
            self.history.finished = [other for other in self.history.finished if other != lab]
        if profiles and self.history.limits:
            self.save()
        return explained(failures)

    def begin(self) -> None:
        """Wait for the labs, and settle which backbones are shared: those that enough of them hold alike."""
        tried: Mapping[str, int] = {}
        failures = 0
        while not self.history.limits:
            present, expected = self.presence.present(), self.presence.expected
            if len(present) < expected:
                self.presence.wait(f"{len(present)} of {expected} labs are here. `server status` names the others.")
                continue
            failures, tried = failures + 1 if present == tried else 1, present
            self.name(self.enrol(afresh=True), "the start")
            profiles = [enrolled.profile for enrolled in self.history.labs.values()]
            floor = max((profile.min_labs for profile in profiles), default=1)
            if len(profiles) < expected:
                self.presence.wait("Too few labs described themselves.", failures=failures)
            elif len(profiles) < floor:
                problem = f"A sum needs {floor} labs. Invite another, or let both join with --allow-two-labs."
                self.presence.wait(problem, failures=failures)
            elif not self._share(profiles, floor):
                problem = f"No backbone is held by {floor} labs alike. Let them join without a recipe of their own."
                self.presence.wait(problem, failures=failures)
        self.save()

    def weights(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """The fields of a `Weights` request that all labs get alike, and each member's offsets."""
        offsets, history = self.state.current.offsets, self.history
        moved = {name: offsets[name].astype(updates.OFFSET) for name in history.limits if offsets[name].any()}
        alike = {
            "after": history.after,
            "naming": history.naming,
            "pins": {name: history.pins[name].digest for name in history.limits},
            "digests": {name: messages.array_digest(offset) for name, offset in moved.items()},
        }
        return alike, {lab: {n: moved[n] for n in history.shared_by(lab) if n in moved} for lab in self.members()}

    def name(self, left_out: Mapping[str, str], stage: str) -> None:
        for lab, reason in left_out.items():
            self.progress.note(f"Lab {lab} is left out of {stage}: {reason}.")

    def _share(self, profiles: list[Profile], floor: int) -> bool:
        for name in dict.fromkeys(name for profile in profiles for name in profile.pins):
            holders = [profile for profile in profiles if name in profile.pins]
            votes = Counter(profile.pins[name].digest for profile in holders)
            alike = [profile for profile in holders if profile.pins[name].digest == votes.most_common(1)[0][0]]
            if len(alike) < floor:
                self.progress.note(f"{name} stays local: fewer than {floor} labs hold it alike.")
                continue
            if self.history.pins.get(name) != alike[0].pins[name]:
                if name in self.history.pins:
                    self.progress.note(f"{name} starts afresh: the labs now hold other weights, or cut it elsewhere.")
                self.state.pin(name, alike[0].pins[name])
            self.history.limits[name] = max(profile.reach[name] for profile in alike)
            self.history.naming += (
                [name] if 2 * sum(name in profile.members for profile in alike) > len(profiles) else []
            )
        return bool(self.history.limits)
