"""The content of results.json. Accuracies are fractions; `docs/formats.md` describes each field."""

from datetime import datetime
from statistics import fmean
from typing import Any, Literal

from pydantic import model_validator

from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.fusion.selection import ScoredFusion
from fedleaf_common.metrics.ranking import Ranking
from fedleaf_common.storage.files import Checksummed, Record, Stored

TrainingMode = Literal["federated", "alone"]
Reason = Literal["better", "too_close", "wanted_classes", "not_compared"]
Source = Literal["own_photos", "other_labs", "untrained"]
LabState = Literal["enrolled", "invited", "invite expired", "revoked"]
Fate = Literal["kept", "oversized", "undone", "lost"]


class Roc(Record):
    """True-positive rates at evenly spaced false-positive rates from 0 to 1, and the exact area."""

    auc: float
    tpr: list[float]


class ClassFigures(Record):
    photos: int
    precision: float
    recall: float
    f1: float
    specificity: float
    mcc: float
    npv: float | None = None
    fpr: float | None = None
    fnr: float | None = None
    fdr: float | None = None
    accuracy: float | None = None
    roc: Roc | None


class Evaluation(Record):
    """A model on labelled photos. The rows and columns of `confusion` follow the order of `per_class`.

    `sure_share` of the photos were not declined, and `sure_accuracy` of those are right. All else covers every photo.
    """

    photos: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    macro_f1: float
    per_class: dict[str, ClassFigures]
    confusion: list[list[int]]
    calibration_error: float | None = None
    sure_share: float | None = None
    sure_accuracy: float | None = None


class CalibrationInfo(Record):
    """A model's temperature, and the photos behind it and its strangeness. With none, all pictures are strange."""

    temperature: float
    calibration_photos: int
    familiar_photos: int


class Background(Record):
    """How well photos' borders alone give their class: the mean recall, on groups that the classifier had not seen."""

    photos: int
    accuracy: float
    chance: float
    far_above_chance: bool


class Difference(Record):
    """Federated minus alone, with a 95% interval on the difference in accuracy."""

    accuracy: float
    interval: tuple[float, float]
    macro_f1: float


class TestResult(Record):
    """None stands for a figure that was not measured: no test photos, or no training alone."""

    federated: Evaluation | None = None
    alone: Evaluation | None = None
    difference: Difference | None = None
    fusions: dict[str, float] = {}


class Choice(Record):
    """Which model was exported. The counts are validation photos, and those that only one model got right."""

    exported: TrainingMode
    reason: Reason
    validation_photos: int
    only_federated: int
    only_alone: int


class ClassInfo(Record):
    source: Source
    train: int
    validation: int
    test: int


class CurvePoint(Record):
    """A round's mean training loss, and the soft vote's validation accuracy after it."""

    loss: float | None = None
    accuracy: float | None = None


class Spend(Record):
    """A lab's differential-privacy budget, and how much of it all its runs have used."""

    epsilon: float
    budget: float
    delta: float


class LabOutcome(Checksummed):
    """What a lab knows at the end of a run. `local` names the backbones that it trained by itself.

    A lab that carries common members has an `own_recipe`, whose members it fused by `own_fusion`. `fusion` names the
    final rule if the lab chose that by itself. `photos_used` counts the training photos that the exported model learned
    from in this run, where that is known.
    """

    format: int = 3
    crops: list[str]
    classes: dict[str, ClassInfo]
    notes: list[str]
    choice: Choice
    test: TestResult
    curves: dict[TrainingMode, dict[int, CurvePoint]]
    trained_on_validation: bool
    onnx_max_difference: float
    near_misses: list[str] = []
    local: list[str] = []
    own_recipe: Recipe | None = None
    own_fusion: str | None = None
    fusion: str | None = None
    privacy: Spend | None = None
    safeguards: CalibrationInfo | None = None
    photos_used: int | None = None
    background: Background | None = None

    @property
    def exported_test(self) -> Evaluation | None:
        return self.test.federated if self.choice.exported == "federated" else self.test.alone


class Traffic(Record):
    """One lab's message sizes. The figures per round are the largest of any round."""

    upload_bytes_per_round: int = 0
    download_bytes_per_round: int = 0
    upload_bytes: int = 0
    download_bytes: int = 0


class LabResult(LabOutcome, Traffic):
    """Only a simulation knows `shares_classes_with`."""

    shares_classes_with: list[str] | None


class RoundSummary(Record):
    """`summed` names the labs behind each array of weights, and `left_out` gives a reason for each of the others.

    `validation` is the (right, scored) count of the `counted` labs, for the weights that the round started from,
    which were those `after` an earlier round; `collapsed` means that it fell too far.

    A round's `fate` is "oversized" if its sum failed the check on its size, "undone" if it was taken back after a
    collapse, and "lost" if it could not be unmasked.
    """

    number: int
    left_out: dict[str, str]
    server_steps: dict[str, float]
    validation: tuple[int, int]
    fate: Fate
    after: int = 0
    summed: dict[str, list[str]] = {}
    counted: list[str] = []
    collapsed: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "fate" in data:
            return data
        fate = "kept" if data["server_steps"] else "oversized"
        return data | {"fate": fate, "after": data["number"] - 1}


class Tuning(Record):
    """The weights of each trial follow the order of `backbones`."""

    trials: list[ScoredFusion]
    chosen: str
    exchanges: int
    candidates: int
    left_out: dict[str, str]
    backbones: list[str] = []


class ModelPromotion(Record):
    """Whether a run's model replaced the lab's current one: the validation photos that each got right."""

    replaced: bool
    photos: int
    right_before: int
    right_now: int


class Results(Stored):
    """A simulation's results hold every lab, and a deployed lab's only itself."""

    format: int = 3
    generated: bool
    plan: Plan
    recipe: Recipe
    continued: bool
    labs: dict[str, LabResult]
    unfinished: dict[str, str]
    rounds: list[RoundSummary]
    fusion: Tuning
    masked: bool = False
    succession: ModelPromotion | None = None

    def rounds_missed(self, lab: str) -> int:
        return sum(lab in summary.left_out for summary in self.rounds)

    def mean_test_accuracy(self, fusion: str) -> float | None:
        """Of the federated backbones under one of the fusions compared, over the labs that have test photos."""
        accuracies = [lab.test.fusions[fusion] for lab in self.labs.values() if lab.test.fusions]
        return fmean(accuracies) if accuracies else None


class LabSummary(Traffic):
    """All that the server knows of a lab. `rounds` counts those whose sum it was in; `noisy` means under a budget."""

    state: LabState
    fingerprint: str | None
    present: bool
    rounds: int
    local: list[str]
    noisy: bool
    finished: bool


class ServerResults(Stored):
    """A server and its last run, of which `round` rounds are done. `run` is 0 before the first."""

    address: str
    certificate_expires: datetime
    running: bool
    waiting: str | None
    run: int
    round: int
    planned_rounds: int
    complete: bool
    shared: list[str]
    labs: dict[str, LabSummary]
    unfinished: dict[str, str]
    rounds: list[RoundSummary]
    final_validation: tuple[int, int]
    fusion: Tuning | None


class ComparisonRow(Record):
    """Test accuracy in each fold or seed, as a mean over labs. A fusion rule has no figures but those."""

    accuracies: list[float]
    accuracy: float
    deviation: float | None
    macro_f1: float | None = None
    seconds: float | None = None
    labs: dict[str, float] = {}


class Comparison(Stored):
    """The content of comparison.json. Without `folds`, the runs differ in their seeds."""

    plan: Plan
    folds: int | None
    rows: dict[str, ComparisonRow]
    ranking: Ranking | None
