"""How well the photos' borders alone predict their classes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve
from scipy.spatial.distance import cdist

from fedleaf_client.data.dataset import Photo
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.results import Background

_FOLDS = 4
_MAX_PER_CLASS = 150
_MIN_PER_CLASS = 8
_MAX_PHOTOS = 2000
_RIDGE = 0.5
_FAR = 0.35
_LUCK = 3


def check_background(photos: Sequence[Photo]) -> Background | None:
    """The accuracy of a model that sees only borders. None unless two classes have enough photos and groups."""
    firsts = {(photo.original, photo.label): index for index, photo in enumerate(photos)}
    labels_held = {photo.label for photo in photos}
    most = np.clip(_MAX_PHOTOS // max(len(labels_held), 1), _MIN_PER_CLASS, _MAX_PER_CLASS)
    taken: Counter[int] = Counter()
    sample = []
    for (_, label), index in sorted(firsts.items()):
        taken[label] += 1
        if taken[label] <= most:
            sample.append(index)
    spread = Counter(label for _, label in {(photos[index].group, photos[index].label) for index in sample})
    classes = {label for label in taken if taken[label] >= _MIN_PER_CLASS and spread[label] > 1}
    sample = [index for index in sample if photos[index].label in classes]
    _, labels, counts = np.unique([photos[index].label for index in sample], return_inverse=True, return_counts=True)
    groups = [photos[index].group for index in sample]
    if len(classes) < 2 or len(set(groups)) < _FOLDS:
        return None
    borders = np.array([np.frombuffer(photos[index].border, np.uint8) for index in sample])
    right = _held_out_answers(borders.astype(float), labels, _folds(groups, labels)) == labels
    accuracy = float(np.mean(np.bincount(labels, right) / counts))
    chance = 1 / len(classes)
    luck = np.sqrt(chance * (1 - chance) * (1 / counts).sum()) / len(classes)
    far = accuracy - chance > max(_FAR * (1 - chance), _LUCK * luck)
    return Background(photos=len(sample), accuracy=accuracy, chance=chance, far_above_chance=bool(far))


def _folds(groups: Sequence[str], labels: Integers) -> Integers:
    """Each photo's fold. The groups are dealt out in turn, class by class, so that each fold has some of each class."""
    in_order = dict.fromkeys(group for _, group in sorted(zip(labels.tolist(), groups, strict=True)))
    fold_of = {group: place % _FOLDS for place, group in enumerate(in_order)}
    return np.array([fold_of[group] for group in groups])


def _held_out_answers(borders: Floats, labels: Integers, folds: Integers) -> Integers:
    """Each photo's class by a kernel ridge regression on the other folds, in which all classes weigh the same.

    With a Laplacian kernel it scores within five points of a random forest on real labs, in a small part of the time.
    """
    scaled = borders / (borders.std(0) + 1)
    kernel = np.exp(-cdist(scaled, scaled, "cityblock") / borders.shape[1])
    counts = np.bincount(labels)
    targets = np.eye(len(counts))[labels] - 1 / len(counts)
    ridge = _RIDGE * counts[labels] / counts.mean()
    answers = np.zeros_like(labels)
    for fold in range(_FOLDS):
        known = folds != fold
        weights = solve(kernel[np.ix_(known, known)] + np.diag(ridge[known]), targets[known], assume_a="pos")
        answers[~known] = (kernel[np.ix_(~known, known)] @ weights).argmax(1)
    return answers
