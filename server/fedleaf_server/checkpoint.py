"""All that the server knows of a run, in one file that is replaced whole after each round."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import model_validator

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names
from fedleaf_common.protocol.messages import BackboneSpec, Part, Profile, Receipt
from fedleaf_common.results import RoundSummary, Traffic, Tuning
from fedleaf_common.storage import files

FILE_NAME = "checkpoint.safetensors"


class Enrolled(files.Record):
    """A lab's profile, as given under this public key."""

    key: str
    profile: Profile


class History(files.Stored, frozen=False):
    """`pins` covers every backbone with stored offsets, and `limits` the reach of those that this run shares.

    `good_after` is the last round whose result was judged good. `receipts` are those of the final weights.
    """

    format: int = 2
    pins: dict[str, BackboneSpec] = {}
    limits: dict[str, float] = {}
    naming: list[str] = []
    labs: dict[str, Enrolled] = {}
    rounds: list[RoundSummary] = []
    good_after: int | None = None
    traffic: dict[str, Traffic] = {}
    receipts: dict[str, Receipt] = {}
    reviewed: bool = False
    final_score: tuple[int, int] = (0, 0)
    tuning: Tuning | None = None
    finished: list[str] = []
    unfinished: dict[str, str] = {}
    ended: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, data: Any) -> Any:
        """Format 1 knew labs by their weight alone, and every lab held every backbone. They are enrolled anew."""
        if not isinstance(data, dict) or "lab_weights" not in data:
            return data
        data = dict(data)
        labs, arrays = data.pop("lab_weights"), [f"{p}/{name}" for name in data["pins"] for p in ("tail", "projection")]
        summed = [sorted(labs.keys() - summary["left_out"].keys()) for summary in data["rounds"]]
        data["rounds"] = [
            summary | {"summed": dict.fromkeys(arrays, present), "counted": present}
            for summary, present in zip(data["rounds"], summed, strict=True)
        ]
        data["tuning"] = data["tuning"] and data["tuning"] | {"backbones": list(data["pins"])}
        receipts = {lab: {"tunes": True, "members": list(data["pins"])} for lab in data.pop("delivered")}
        return data | {"receipts": receipts, "reviewed": data["tuning"] is not None}

    @property
    def after(self) -> int:
        """The round that gave the current weights, or 0."""
        return max((summary.number for summary in self.rounds if summary.fate == "kept"), default=0)

    def shared_by(self, lab: str) -> list[str]:
        """The lab's backbones that this run averages."""
        return [n for n, pin in self.labs[lab].profile.pins.items() if n in self.limits and self.pins[n] == pin]

    def holders(self, backbone: str, part: Part) -> list[str]:
        return [lab for lab, e in self.labs.items() if backbone in self.shared_by(lab) and part in e.profile.parts]


@dataclass(frozen=True)
class Backbones:
    """`offsets` is each one's distance from its pretrained weights; `trained` the Bloom filter of classes trained."""

    offsets: dict[str, Floats] = field(default_factory=dict)
    trained: Integers = field(default_factory=lambda: names.sketch([]))


@dataclass
class Checkpoint:
    """`good` holds the backbones after the round `history.good_after`, for as long as the run may need them."""

    history: History = field(default_factory=History)
    current: Backbones = field(default_factory=Backbones)
    good: Backbones | None = None

    def save(self, folder: Path) -> None:
        arrays: dict[str, Floats | Integers] = {}
        for prefix, backbones in (("", self.current), ("good/", self.good)):
            if backbones:
                arrays |= {f"{prefix}offsets/{name}": offset for name, offset in backbones.offsets.items()}
                arrays[f"{prefix}trained"] = backbones.trained
        files.save_with_arrays(folder / FILE_NAME, self.history, arrays)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        history, arrays = files.load_with_arrays(History, folder / FILE_NAME)

        def backbones(prefix: str) -> Backbones:
            offsets = {name: arrays[f"{prefix}offsets/{name}"] for name in history.pins}
            return Backbones(offsets, arrays[f"{prefix}trained"])

        return cls(history, backbones(""), backbones("good/") if "good/trained" in arrays else None)

    def next_season(self) -> "Checkpoint":
        """The start of a new run from these backbones."""
        return Checkpoint(History(pins=self.history.pins), self.current)

    def pin(self, name: str, pin: BackboneSpec) -> None:
        """Add a backbone at its pretrained weights. It knows none of the classes that the others were trained on."""
        self.history.pins[name] = pin
        self.current = Backbones(self.current.offsets | {name: np.zeros(pin.length, np.float32)})

    @property
    def digests(self) -> dict[str, str]:
        return {name: pin.digest for name, pin in self.history.pins.items()}


def read_history(folder: Path) -> History:
    """The history alone, without the weights."""
    return files.load_with_arrays(History, folder / FILE_NAME, only={"trained"})[0]
