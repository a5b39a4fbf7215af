"""All that the server knows of a run, in one file that is replaced whole after each round."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names
from fedleaf_common.protocol.messages import BackboneSpec, Profile, Receipt, array_digest
from fedleaf_common.results import (
    NetworkCalibration,
    PooledGain,
    RoundSummary,
    SummedScore,
    Traffic,
    Tuning,
    add_round_fates,
)
from fedleaf_common.storage import files
from fedleaf_common.updates import OFFSET, TRAINED_PARTS, UpdateKey

FILE_NAME = "checkpoint.safetensors"


class Enrolled(files.Record):
    """A lab's profile, as given under this public key."""

    key: str
    profile: Profile


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew labs by their weight alone, and every lab held every backbone. They are enrolled anew."""
    data = add_round_fates(data)
    labs = data.pop("lab_weights")
    backbones = list(data["pins"])
    arrays = [UpdateKey(part, name).change for name in backbones for part in TRAINED_PARTS]
    for summary in data["rounds"]:
        present = sorted(labs.keys() - summary["left_out"].keys())
        summary.update(summed=dict.fromkeys(arrays, present), counted=present)
    if data["tuning"]:
        data["tuning"]["backbones"] = backbones
    receipts = {lab: {"tunes": True, "members": backbones} for lab in data.pop("delivered")}
    return data | {"receipts": receipts, "reviewed": data["tuning"] is not None}


class History(files.Stored, frozen=False):
    """The record of a run, without its weights. The server changes it only through its methods and `Checkpoint`'s.

    A run goes through these phases: backbones are shared (`limits`), `rounds` are trained, the final weights are
    delivered (`receipts`) and `reviewed`, the fusion is tuned (`tuning`), and the labs export (`finished`, `ended`).

    pins: every backbone with stored offsets.
    limits: for each backbone that this run shares, how far one round may move a weight.
    naming: the shared backbones whose trained classes the Bloom filter lists.
    surveyed: the labs whose moments standardise the solved members that this run began.
    good_after: the last round whose result was judged good.
    """

    migrations: ClassVar[Mapping[int, files.Migration]] = {1: _from_format_1}

    format: int = 4
    pins: dict[str, BackboneSpec] = {}
    limits: dict[str, float] = {}
    naming: list[str] = []
    labs: dict[str, Enrolled] = {}
    surveyed: list[str] = []
    rounds: list[RoundSummary] = []
    good_after: int | None = None
    traffic: dict[str, Traffic] = {}
    receipts: dict[str, Receipt] = {}
    reviewed: bool = False
    final_score: tuple[int, int] = (0, 0)
    tuning: Tuning | None = None
    calibration: NetworkCalibration | None = None
    gain: PooledGain | None = None
    finished: list[str] = []
    unfinished: dict[str, str] = {}
    ended: bool = False

    @property
    def after(self) -> int:
        """The round that gave the current weights, or 0."""
        return max((summary.number for summary in self.rounds if summary.fate == "kept"), default=0)

    @property
    def learned(self) -> bool:
        """Whether any round has changed the weights."""
        return any(summary.server_steps for summary in self.rounds)

    @property
    def work(self) -> dict[str, int]:
        """Each lab whose work this run has put into the checkpoint, with the rounds that hold it.

        Lineages and withdrawals rest on this, so it must name the labs of every sum that a later run inherits.
        A skipped round counts, since the strategy may remember it.
        """
        lasting = [summary for summary in self.rounds if summary.fate in ("kept", "skipped")]
        rounds = Counter(lab for summary in lasting for lab in set[str]().union(*summary.summed.values()))
        return {lab: rounds[lab] for lab in sorted({*rounds, *self.surveyed})}

    @property
    def latest_score(self) -> SummedScore | None:
        """The last summed validation count, if there has been one."""
        counts = [(summary.after, summary.validation) for summary in self.rounds] + [(self.after, self.final_score)]
        scores = [SummedScore(after=after, right=right, scored=scored) for after, (right, scored) in counts]
        return next((score for score in reversed(scores) if score.scored > 0), None)

    @property
    def update_keys(self) -> list[UpdateKey]:
        """The parts of the backbones that this run shares."""
        return [UpdateKey(part, name) for name in self.limits for part in self.pins[name].parts]

    def shared_by(self, lab: str) -> list[str]:
        """Return the lab's backbones that this run averages."""
        return [n for n, pin in self.labs[lab].profile.pins.items() if n in self.limits and self.pins[n] == pin]

    def holders(self, key: UpdateKey) -> list[str]:
        """Return the labs that train one part of a shared backbone."""
        return [
            lab for lab, e in self.labs.items() if key.backbone in self.shared_by(lab) and key.part in e.profile.parts
        ]

    def contributed_by(self, lab: str) -> tuple[str, ...]:
        """Return the shared backbones that hold a lab's work: a round of it, or in a solved member a fair part."""
        return tuple(name for name in self.limits if self._rounds_in(name)[lab] and not self.lags(lab, name))

    def lags(self, lab: str, backbone: str) -> bool:
        """Return whether a solved member has under half as many rounds of a lab as of most, and so barely knows it."""
        holders = self.holders(UpdateKey("solution", backbone)) if self.pins[backbone].is_solved else []
        rounds = self._rounds_in(backbone)
        return bool(holders) and 2 * rounds[lab] < median(rounds[holder] for holder in holders)

    def _rounds_in(self, backbone: str) -> Counter[str]:
        key = UpdateKey(self.pins[backbone].last_part, backbone)
        return Counter(lab for summary in self.rounds if summary.fate == "kept" for lab in summary.labs_in(key))

    def set_labs(self, labs: Mapping[str, Enrolled]) -> None:
        """Enrol the labs that a run begins with, in place of any others."""
        self.labs = dict(sorted(labs.items()))

    def add_lab(self, lab: str, enrolled: Enrolled) -> None:
        """Enrol a lab that is new, or has a new key. That may mean a new home, so it is owed its model again."""
        self.labs[lab] = enrolled
        self.receipts.pop(lab, None)
        self.finished = [other for other in self.finished if other != lab]

    def share(self, backbone: str, *, limit: float, naming: bool) -> None:
        """Make a pinned backbone one of those that this run averages."""
        self.limits[backbone] = limit
        if naming:
            self.naming.append(backbone)

    def count_traffic(self, lab: str, more: Traffic) -> None:
        """Add to the bytes that a lab has sent and received."""
        self.traffic[lab] = self.traffic.get(lab, Traffic()).plus(more)

    def record_round(self, summary: RoundSummary) -> None:
        """Add a round, whatever its fate."""
        self.rounds.append(summary)

    def record_receipt(self, lab: str, receipt: Receipt) -> None:
        """Note that a lab holds the final weights."""
        self.receipts[lab] = receipt

    def record_tuning(self, tuning: Tuning, calibration: NetworkCalibration | None, gain: PooledGain | None) -> None:
        """Note the fusion that was chosen, and what the labs' validation photos then said of the model."""
        self.tuning = tuning
        self.calibration = calibration
        self.gain = gain

    def record_export(self, lab: str) -> None:
        """Note that a lab has its model."""
        self.finished.append(lab)

    def end(self, unfinished: Mapping[str, str]) -> None:
        """End the run, with the reason for each lab that has no model."""
        self.unfinished = dict(unfinished)
        self.ended = True


@dataclass(frozen=True)
class Backbones:
    """The shared backbones after some round, with all that is rolled back with them.

    offsets: each one's distance from its pretrained weights.
    trained: the Bloom filter of the classes trained into them.
    strategy_state: what the strategy remembers, such as momentum. It is empty before that strategy's first step.
    """

    offsets: dict[str, Floats] = field(default_factory=dict)
    trained: Integers = field(default_factory=lambda: names.sketch([]))
    strategy_state: dict[str, NDArray[Any]] = field(default_factory=dict)


@dataclass
class Checkpoint:
    """A run's history and weights. `good` holds those after round `history.good_after`, while they may be needed."""

    history: History = field(default_factory=History)
    current: Backbones = field(default_factory=Backbones)
    good: Backbones | None = None

    def save(self, folder: Path) -> None:
        """Replace the checkpoint in a folder."""
        arrays: dict[str, NDArray[Any]] = {}
        for prefix, backbones in (("", self.current), ("good/", self.good)):
            if backbones:
                arrays |= {f"{prefix}offsets/{name}": offset for name, offset in backbones.offsets.items()}
                arrays |= {f"{prefix}strategy/{key}": array for key, array in backbones.strategy_state.items()}
                arrays[f"{prefix}trained"] = backbones.trained
        files.save_with_arrays(folder / FILE_NAME, self.history, arrays)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        """Return the checkpoint in a folder."""
        history, arrays = files.load_with_arrays(History, folder / FILE_NAME)

        def backbones(prefix: str) -> Backbones:
            offsets = {name: arrays[f"{prefix}offsets/{name}"] for name in history.pins}
            marker = f"{prefix}strategy/"
            state = {key.removeprefix(marker): array for key, array in arrays.items() if key.startswith(marker)}
            return Backbones(offsets, arrays[f"{prefix}trained"], state)

        return cls(history, backbones(""), backbones("good/") if "good/trained" in arrays else None)

    @property
    def digests(self) -> dict[str, str]:
        """The digest of each pinned backbone."""
        return {name: pin.digest for name, pin in self.history.pins.items()}

    def weights(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """Return the fields of a `Weights` request that are the same for all labs, and the offsets that have moved."""
        history = self.history
        rounded = {name: self.current.offsets[name].astype(OFFSET) for name in history.limits}
        moved = {name: offset for name, offset in rounded.items() if offset.any()}
        for_all = {
            "after": history.after,
            "naming": history.naming,
            "pins": {name: history.pins[name].digest for name in history.limits},
            "digests": {name: array_digest(offset) for name, offset in moved.items()},
        }
        return for_all, moved

    def next_season(self) -> "Checkpoint":
        """Return the start of a new run from these backbones. Its strategy starts afresh."""
        return Checkpoint(History(pins=self.history.pins), Backbones(self.current.offsets, self.current.trained))

    def pin(self, name: str, pin: BackboneSpec) -> None:
        """Add a backbone at its pretrained weights. It knows none of the classes that the others were trained on."""
        self.history.pins[name] = pin
        self.current = Backbones(self.current.offsets | {name: np.zeros(pin.length, np.float32)})

    @property
    def unsurveyed(self) -> list[str]:
        """The solved members of this run that have no moments yet."""
        pins = self.history.pins
        return [name for name in self.history.limits if pins[name].is_solved and not self.current.offsets[name].any()]

    def standardise(self, name: str, moments: Floats, labs: Sequence[str]) -> None:
        """Give a solved member the moments that these labs' features have together."""
        offset = self.current.offsets[name].copy()
        offset[self.history.pins[name].moments] = moments
        self.current = replace(self.current, offsets=self.current.offsets | {name: offset})
        self.history.surveyed = sorted({*self.history.surveyed, *labs})

    def advance(self, backbones: Backbones) -> None:
        """Make a round's result the current weights."""
        self.current = backbones

    def mark_good(self) -> None:
        """Make the current weights those to return to after a collapse."""
        self.good = self.current
        self.history.good_after = self.history.after

    def roll_back(self) -> None:
        """Return to the last good weights. The rounds since then count as undone, and any delivery as void."""
        history = self.history
        assert self.good is not None and history.good_after is not None
        self.current = self.good
        history.receipts.clear()
        for index, summary in enumerate(history.rounds):
            if summary.number > history.good_after and summary.fate == "kept":
                history.rounds[index] = summary.model_copy(update={"fate": "undone"})

    def make_final(self, score: tuple[int, int]) -> None:
        """Note that the current weights passed their review with this (right, scored) count, and drop all others."""
        self.history.reviewed = True
        self.history.final_score = score
        self.good = None


def read_history(folder: Path) -> History:
    """Return the history in a folder's checkpoint, without reading the weights."""
    return files.load_with_arrays(History, folder / FILE_NAME, only={"trained"})[0]
