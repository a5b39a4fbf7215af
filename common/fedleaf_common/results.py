"""The content of results.json. Accuracies are fractions; `docs/formats.md` describes each field."""

from statistics import fmean
from typing import Literal

from fedleaf_common.config import Plan, Recipe
from fedleaf_common.files import Record, Stored
from fedleaf_common.fusion_choice import Trial

Kind = Literal["federated", "alone"]
Reason = Literal["better", "too_close", "wanted_classes", "not_compared"]
Source = Literal["own_photos", "other_labs", "untrained"]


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
    roc: Roc | None


class Evaluation(Record):
    """A model on labelled photos. The rows and columns of `confusion` follow the order of `per_class`."""

    photos: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    macro_f1: float
    per_class: dict[str, ClassFigures]
    confusion: list[list[int]]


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

    exported: Kind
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


class LabOutcome(Stored):
    """What a lab knows at the end of a run."""

    crops: list[str]
    classes: dict[str, ClassInfo]
    notes: list[str]
    choice: Choice
    test: TestResult
    curves: dict[Kind, dict[int, CurvePoint]]
    trained_on_validation: bool
    onnx_max_difference: float


class Traffic(Record):
    """One lab's message sizes. The figures per round are the largest of any round."""

    upload_bytes_per_round: int = 0
    download_bytes_per_round: int = 0
    upload_bytes: int = 0
    download_bytes: int = 0


class LabResult(LabOutcome, Traffic):
    shares_classes_with: list[str]


class RoundSummary(Record):
    """`left_out` gives a reason for each lab; `server_steps` is empty if the sum failed its check.

    `validation` is the summed (right, scored) count for the weights that the round started from.
    """

    number: int
    left_out: dict[str, str]
    server_steps: dict[str, float]
    validation: tuple[int, int]


class Tuning(Record):
    trials: list[Trial]
    chosen: str
    exchanges: int
    candidates: int
    left_out: dict[str, str]


class Results(Stored):
    generated: bool
    plan: Plan
    recipe: Recipe
    continued: bool
    labs: dict[str, LabResult]
    unfinished: dict[str, str]
    rounds: list[RoundSummary]
    fusion: Tuning

    def rounds_missed(self, lab: str) -> int:
        return sum(lab in summary.left_out for summary in self.rounds)

    def mean_test_accuracy(self, fusion: str) -> float | None:
        """Of the federated backbones under one of the fusions compared, over the labs that have test photos."""
        accuracies = [lab.test.fusions[fusion] for lab in self.labs.values() if lab.test.fusions]
        return fmean(accuracies) if accuracies else None
