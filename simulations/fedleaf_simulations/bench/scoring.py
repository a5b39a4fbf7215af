"""Accuracy, worked out in the same way for our side and for the peers."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from fedleaf_common.arrays import Floats, Integers
from fedleaf_simulations.bench.task import Side, Task


def soft_vote_accuracy(logits: Floats, classes: Sequence[int], truth: Integers) -> float:
    """The share of photos that a soft vote among `classes` gets right. `logits` is (members, photos, all classes)."""
    votes = softmax(logits[..., classes].astype(float), axis=-1).mean(0)
    return float((np.array(classes)[votes.argmax(1)] == truth).mean())


def mean_accuracy(accuracies: Sequence[float]) -> float:
    """The mean, rounded so that equal scores compare as equal."""
    return round(float(np.mean(accuracies)), 9)


def peer_accuracy(task: Task, side: Side, logits: Floats) -> float:
    """The labs' mean accuracy, from logits shaped (members, the task's plain rows of that side, classes)."""
    places = {row: place for place, row in enumerate(task.plain(side))}
    accuracies = []
    for lab in task.labs:
        if rows := lab.plain[side]:
            truth = np.array([task.rows[row].label for row in rows])
            accuracies.append(soft_vote_accuracy(logits[:, [places[row] for row in rows]], lab.classes, truth))
    return mean_accuracy(accuracies)
