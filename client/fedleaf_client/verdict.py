"""Federated against alone: the choice on validation photos, and the figures on test photos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedleaf_client.ensemble import Scores
from fedleaf_common import comparison
from fedleaf_common.arrays import Flags, Floats
from fedleaf_common.evaluation import evaluate
from fedleaf_common.fusion import Fusion, fuse
from fedleaf_common.results import Choice, Difference, Kind, Reason, TestResult


@dataclass(frozen=True)
class Contender:
    fusion: Fusion
    scores: Scores

    @property
    def probabilities(self) -> Floats:
        return fuse(self.fusion, self.scores.probabilities)

    @property
    def right(self) -> Flags:
        right: Flags = self.probabilities.argmax(-1) == self.scores.truth
        return right


def choose(federated: Flags, alone: Flags | None, *, gains_classes: bool) -> Choice:
    """Choose from the validation photos that each model gets right. Alone must win by more than luck.

    `gains_classes` means that only the federated model knows some of the classes that the lab wants.
    """
    wins, losses = comparison.disagreements(federated, alone) if alone is not None and len(federated) else (0, 0)
    exported: Kind = "federated"
    reason: Reason = "too_close"
    if alone is None:
        reason = "not_compared"
    elif gains_classes:
        reason = "wanted_classes"
    elif comparison.clearly_better(wins, losses):
        reason = "better"
    elif comparison.clearly_better(losses, wins):
        exported, reason = "alone", "better"
    return Choice(
        exported=exported, reason=reason, validation_photos=len(federated), only_federated=wins, only_alone=losses
    )


def test_result(
    federated: Contender, alone: Contender | None, fusions: Mapping[str, Fusion], labels: Sequence[str]
) -> TestResult:
    """The other `fusions` are scored for the report alone: by now every choice has been made."""
    truth = federated.scores.truth
    if not len(truth):
        return TestResult()
    together = evaluate(federated.probabilities, truth, labels)
    by_rule = {name: float(Contender(fusion, federated.scores).right.mean()) for name, fusion in fusions.items()}
    if alone is None:
        return TestResult(federated=together, fusions=by_rule)
    apart = evaluate(alone.probabilities, truth, labels)
    difference = Difference(
        accuracy=together.accuracy - apart.accuracy,
        interval=comparison.difference_interval(federated.right, alone.right),
        macro_f1=together.macro_f1 - apart.macro_f1,
    )
    return TestResult(federated=together, alone=apart, difference=difference, fusions=by_rule)
