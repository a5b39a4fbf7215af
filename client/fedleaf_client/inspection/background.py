"""How well the photos' borders alone predict their classes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from fedleaf_client.data.dataset import Photo
from fedleaf_common.results import Background

_FOLDS = 4
_MAX_PER_CLASS = 150
_MIN_PER_CLASS = 8
_FAR = 0.35
_LUCK = 3


def check_background(photos: Sequence[Photo]) -> Background | None:
    """The accuracy of a forest that sees only borders. None unless two classes have enough photos and groups."""
    firsts = {(photo.original, photo.label): index for index, photo in enumerate(photos)}
    taken: Counter[int] = Counter()
    sample = []
    for (_, label), index in sorted(firsts.items()):
        taken[label] += 1
        if taken[label] <= _MAX_PER_CLASS:
            sample.append(index)
    spread = Counter(label for _, label in {(photos[index].group, photos[index].label) for index in sample})
    classes = {label for label in taken if taken[label] >= _MIN_PER_CLASS and spread[label] > 1}
    sample = [index for index in sample if photos[index].label in classes]
    labels = [photos[index].label for index in sample]
    groups = [photos[index].group for index in sample]
    if len(classes) < 2 or len(set(groups)) < _FOLDS:
        return None
    borders = np.array([np.frombuffer(photos[index].border, np.uint8) for index in sample])
    forest = ExtraTreesClassifier(60, min_samples_leaf=2, class_weight="balanced", random_state=0)
    answers = cross_val_predict(forest, borders, labels, groups=groups, cv=StratifiedGroupKFold(_FOLDS))
    accuracy = float(balanced_accuracy_score(labels, answers))
    chance = 1 / len(classes)
    luck = np.sqrt(chance * (1 - chance) * sum(1 / count for count in Counter(labels).values())) / len(classes)
    far = accuracy - chance > max(_FAR * (1 - chance), _LUCK * luck)
    return Background(photos=len(sample), accuracy=accuracy, chance=chance, far_above_chance=bool(far))
