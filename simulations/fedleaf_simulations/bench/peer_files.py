"""The files in which the peers' jobs leave their results."""

from pathlib import Path

from fedleaf_common.storage.files import Stored

FEATURES = "features"
LOGITS = "logits"


class Caching(Stored):
    """Each peer's processor seconds before its first round: for starting up, and for caching its features."""

    seconds: dict[str, float]
    hardware: str


class Trial(Stored):
    """One model at one rate: the processor seconds of its rounds so far after each, and its validation accuracy."""

    seconds: list[float]
    validation: float


def caching_file(folder: Path) -> Path:
    """The file of the `Caching`."""
    return folder / "caching.json"


def features_file(folder: Path, model: str) -> Path:
    """The file of a model's input, with a row for each of the task's."""
    return folder / f"{model} features.safetensors"


def trial_file(folder: Path, model: str, rate: float) -> Path:
    """The file of a `Trial`."""
    return folder / f"{model} at {rate}.json"


def weights_file(folder: Path, model: str, rate: float, round_number: int) -> Path:
    """The file of a trial's weights after a round."""
    return folder / f"{model} at {rate} after {round_number}.safetensors"


def logits_file(folder: Path, model: str) -> Path:
    """The file of a tuned model's logits, shaped (rounds, the task's plain test rows, classes)."""
    return folder / f"{model} logits.safetensors"
