"""A model's figures on labelled photos."""

from collections.abc import Sequence

import numpy as np
from sklearn.metrics import auc, roc_curve

from fedleaf_common.arrays import Flags, Floats, Integers
from fedleaf_common.fusion import calibration
from fedleaf_common.metrics import classification, significance
from fedleaf_common.results import ClassFigures, Evaluation, Roc
from fedleaf_common.storage.files import Record

_ROC_POINTS = 101


class UnknownClass(Record):
    """Photos of a class that the model lacks. It `declined` some, and was sure of the rest as it has `taken_for`."""

    photos: int
    declined: int
    taken_for: dict[str, int]


class Assessment(Evaluation):
    """An exported model on a user's folder. The figures cover neither the `left_out` nor the `unknown_classes`.

    `left_out` counts training photos, with their copies and plots. Unless `training_known`, others may remain.
    """

    training_known: bool
    left_out: int
    unknown_classes: dict[str, UnknownClass]


def evaluate(probabilities: Floats, truth: Integers, labels: Sequence[str], sure: Flags | None = None) -> Evaluation:
    """A classifier's figures on labelled photos.

    `probabilities` is shaped (photos, classes), with at least one photo.
    """
    predicted = probabilities.argmax(1)
    confusion = classification.confusion_matrix(truth, predicted, len(labels))
    rates = classification.rates(classification.one_vs_rest(confusion))
    right = predicted == truth
    return Evaluation(
        photos=len(truth),
        accuracy=float(right.mean()),
        accuracy_interval=significance.accuracy_interval(right),
        macro_f1=classification.macro_f1(confusion),
        confusion=confusion.tolist(),
        calibration_error=calibration.calibration_error(probabilities.max(1), right),
        **_when_sure(right, sure, np.full(len(truth), True)),
        per_class={
            label: ClassFigures(
                photos=int(confusion[i].sum()),
                roc=roc(probabilities[:, i], truth == i),
                **{name: float(rates[name][i]) for name in rates},
                **_when_sure(right, sure, truth == i),
            )
            for i, label in enumerate(labels)
        },
    )


def _when_sure(right: Flags, sure: Flags | None, among: Flags) -> dict[str, float]:
    """The sure share of some photos and the accuracy when sure, as far as there are any."""
    if sure is None or not among.any():
        return {}
    answered = sure & among
    figures = {"sure_share": float(sure[among].mean())}
    return figures | {"sure_accuracy": float(right[answered].mean())} if answered.any() else figures


def roc(scores: Floats, positive: Flags) -> Roc | None:
    """One class against the rest, or None unless both have photos."""
    if positive.all() or not positive.any():
        return None
    fpr, tpr, _ = roc_curve(positive, scores)
    return Roc(auc=float(auc(fpr, tpr)), tpr=np.interp(np.linspace(0, 1, _ROC_POINTS), fpr, tpr).round(3).tolist())
