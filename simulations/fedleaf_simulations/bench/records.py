"""What the two sides are told, and what they report."""

from pathlib import Path

from fedleaf_common.config.settings import Settings
from fedleaf_common.storage.files import Record, Stored

Labelled = list[tuple[Path, int]]


class LabPhotos(Record):
    """One lab's photos for the peer. A round shows `shown` training photos in `steps` batches."""

    classes: int
    steps: int
    shown: int
    train: Labelled
    validation: Labelled
    test: Labelled


class Task(Stored):
    """What both sides are to do. Ours reads `photos` by itself, and the peer is handed the `labs` that result."""

    photos: list[Path]
    settings: Settings
    labs: list[LabPhotos]
    backbone: str
    weights: Path
    size: int


class Curve(Stored):
    """After each round: the seconds since the process was started, and the mean test accuracy over labs."""

    seconds: list[float]
    accuracy: list[float] = []


class Ours(Curve):
    """Our side's curve, with a typical round's seconds: in bare passes, in coordination, and if masked.

    Coordination is the time outside the labs' training and validation calls: messages, quantisation, aggregation and
    checkpoints. Loading a lab's weights into the shared backbone, and reading its change back, count as training.
    """

    hardware: str
    bare_seconds: float
    coordination_seconds: float
    masked_seconds: float | None
    upload_bytes: int
    download_bytes: int


class Bench(Stored):
    """The comparison. Each speedup is the peer's time over ours, and 0 for an accuracy that we never reach."""

    round_speedup: float
    time_to_accuracy_speedup: float
    round_seconds: float
    peer_round_seconds: float
    target_accuracy: float
    seconds_to_target: float | None
    peer_seconds_to_target: float
    coordination_share: float
    bare_share: float
    peer_runtime: str
    peer_rate: float
    peer_validation: dict[float, float]
    labs: int
    training_photos: int
    ours: Ours
    peer: Curve
