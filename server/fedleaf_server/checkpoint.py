"""All that the server knows, in one file that is replaced whole after each round."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedleaf_common import files, names
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.messages import Pin
from fedleaf_common.results import RoundSummary, Traffic, Tuning

FILE_NAME = "checkpoint.safetensors"
_OFFSETS = "offsets/"


class History(files.Stored, frozen=False):
    pins: dict[str, Pin] = {}
    lab_weights: dict[str, int] = {}
    rounds: list[RoundSummary] = []
    traffic: dict[str, Traffic] = {}
    delivered: list[str] = []
    tuning: Tuning | None = None
    finished: list[str] = []
    unfinished: dict[str, str] = {}


@dataclass
class Checkpoint:
    """`offsets` is each tail's distance from its pretrained weights; `trained` the Bloom filter of classes trained."""

    history: History = field(default_factory=History)
    offsets: dict[str, Floats] = field(default_factory=dict)
    trained: Integers = field(default_factory=lambda: names.sketch([]))

    def save(self, folder: Path) -> None:
        arrays = {_OFFSETS + name: offset for name, offset in self.offsets.items()}
        files.save_with_arrays(folder / FILE_NAME, self.history, {**arrays, "trained": self.trained})

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        history, arrays = files.load_with_arrays(History, folder / FILE_NAME)
        return cls(history, {name: arrays[_OFFSETS + name] for name in history.pins}, arrays["trained"])

    def next_season(self) -> "Checkpoint":
        """The start of a new run from these backbones."""
        return Checkpoint(History(pins=self.history.pins), self.offsets, self.trained)

    def for_labs(self) -> dict[str, Floats]:
        return {name: offset.astype(np.float16) for name, offset in self.offsets.items()}

    @property
    def digests(self) -> dict[str, str]:
        return {name: pin.digest for name, pin in self.history.pins.items()}
