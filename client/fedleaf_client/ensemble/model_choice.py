"""Federated against alone: the choice on validation photos, and the figures on test photos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedleaf_client.ensemble.members import Scores
from fedleaf_common.arrays import Flags, Floats
from fedleaf_common.fusion import calibration
from fedleaf_common.fusion.rules import Fusion, fuse
from fedleaf_common.metrics import significance
from fedleaf_common.reports.evaluation import evaluate
from fedleaf_common.results import Choice, Difference, Reason, TestResult, TrainingMode


@dataclass(frozen=True)
class CalibratedEnsemble:
    """A way to answer from the members' scores. `columns` are the classes that it can answer."""

    fusion: Fusion
    columns: list[int]
    temperature: float

    @classmethod
    def calibrated(cls, fusion: Fusion, columns: list[int], validation: Scores, usual: float) -> "CalibratedEnsemble":
        """A fusion at the temperature that suits the validation photos, and is near the `usual` one."""
        known = np.isin(validation.truth, columns)
        members = validation.probabilities[:, known][..., columns]
        truth = validation.truth[known]
        return cls(
            fusion, columns, calibration.fit_temperature(fusion, members, np.searchsorted(columns, truth), usual)
        )

    def probabilities(self, scores: Scores) -> Floats:
        """Calibrated probabilities, shaped (photos, all of the lab's classes)."""
        members = scores.probabilities[..., self.columns]
        result = np.zeros(scores.probabilities.shape[1:])
        result[:, self.columns] = calibration.calibrated(self.fusion, members, self.temperature)
        return result


def right(fusion: Fusion, scores: Scores) -> Flags:
    """Which photos a fusion gets right."""
    return np.asarray(fuse(fusion, scores.probabilities).argmax(-1) == scores.truth)


def choose(federated: Flags, alone: Flags | None, *, gains_classes: bool) -> Choice:
    """Choose from the validation photos that each model gets right. Alone must win by more than luck.

    `gains_classes` means that only the federated model knows some of the classes that the lab wants.
    """
    wins, losses = significance.disagreements(federated, alone) if alone is not None and len(federated) else (0, 0)
    exported: TrainingMode = "federated"
    reason: Reason = "too_close"
    if alone is None:
        reason = "not_compared"
    elif gains_classes:
        reason = "wanted_classes"
    elif significance.clearly_better(wins, losses):
        reason = "better"
    elif significance.clearly_better(losses, wins):
        exported = "alone"
        reason = "better"
    return Choice(
        exported=exported, reason=reason, validation_photos=len(federated), only_federated=wins, only_alone=losses
    )


def test_result(
    answers: Mapping[TrainingMode, Floats],
    sure: Mapping[TrainingMode, Flags],
    federated: Scores,
    fusions: Mapping[str, Fusion],
    labels: Sequence[str],
) -> TestResult:
    """The figures on the test photos. The other `fusions` are scored only for the report: every choice is made."""
    truth = federated.truth
    if not len(truth):
        return TestResult()
    tests = {kind: evaluate(probabilities, truth, labels, sure.get(kind)) for kind, probabilities in answers.items()}
    by_rule = {name: float(right(fusion, federated).mean()) for name, fusion in fusions.items()}
    if "alone" not in tests:
        return TestResult(federated=tests["federated"], fusions=by_rule)
    together = tests["federated"]
    apart = tests["alone"]
    difference = Difference(
        accuracy=together.accuracy - apart.accuracy,
        interval=significance.difference_interval(
            *(answers[kind].argmax(-1) == truth for kind in ("federated", "alone"))
        ),
        macro_f1=together.macro_f1 - apart.macro_f1,
    )
    return TestResult(federated=together, alone=apart, difference=difference, fusions=by_rule)
