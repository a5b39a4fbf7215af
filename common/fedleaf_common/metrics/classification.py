"""Classification figures as pure functions of counts. A zero denominator gives 0."""

import numpy as np
from numpy.typing import ArrayLike

from fedleaf_common.arrays import Floats, Integers


def confusion_matrix(labels: Integers, predicted: Integers, classes: int) -> Integers:
    """Counts of photos: rows are true classes, and columns predicted ones."""
    return np.bincount(labels * classes + predicted, minlength=classes * classes).reshape(classes, classes)


def one_vs_rest(confusion: Integers) -> Integers:
    """TP, FP, FN and TN for each class, shaped (classes, 4). Summing the rows gives the pooled counts."""
    tp = np.diag(confusion)
    fp = confusion.sum(0) - tp
    fn = confusion.sum(1) - tp
    return np.stack([tp, fp, fn, confusion.sum() - tp - fp - fn], axis=1)


def rates(counts: ArrayLike) -> dict[str, Floats]:
    """Every one-vs-rest figure, from counts whose last axis is TP, FP, FN, TN."""
    tp, fp, fn, tn = np.moveaxis(np.asarray(counts, float), -1, 0)
    return {
        "accuracy": ratio(tp + tn, tp + fp + fn + tn),
        "precision": ratio(tp, tp + fp),
        "recall": ratio(tp, tp + fn),
        "f1": ratio(2 * tp, 2 * tp + fp + fn),
        "specificity": ratio(tn, tn + fp),
        "npv": ratio(tn, tn + fn),
        "fpr": ratio(fp, fp + tn),
        "fnr": ratio(fn, fn + tp),
        "fdr": ratio(fp, fp + tp),
        "mcc": ratio(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
    }


def macro_f1(confusion: Integers) -> float:
    """The mean F1 of the classes that have photos."""
    return float(rates(one_vs_rest(confusion))["f1"][confusion.sum(1) > 0].mean())


def etlnet_cost(pooled: ArrayLike) -> Floats:
    """1/(accuracy + NPV + MCC) + FNR on pooled counts (doi:10.1038/s41598-025-93225-9). The best value is 1/3."""
    figures = rates(pooled)
    return np.asarray(1 / np.maximum(figures["accuracy"] + figures["npv"] + figures["mcc"], 1e-6) + figures["fnr"])


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """The quotient, element by element, and 0 where the denominator is."""
    top, bottom = np.broadcast_arrays(np.asarray(numerator, float), np.asarray(denominator, float))
    return np.asarray(np.divide(top, bottom, out=np.zeros(top.shape), where=bottom != 0))
