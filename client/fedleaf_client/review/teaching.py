"""The order in which labels for unlabelled photos would teach the model most."""

import numpy as np

from fedleaf_client.review.ridge import RIDGE, Ridge
from fedleaf_common.arrays import Floats, Integers

_SHORTLIST = 1024
_PLANNED = 100
_FOCUS = 4.0
"""How fast a photo loses weight as its best class pulls ahead of the second."""


def teaching_order(ridge: Ridge, rows: Integers, scores: Floats) -> Integers:
    """The places of some `rows` of the points, the most instructive first. `scores` has a column for each class.

    A label teaches most if it settles much of what is open about the photos that the model cannot tell apart. Each
    choice allows for those before it, so photos that are alike do not follow each other. After the first hundred, the
    closest calls come first.
    """
    best = np.sort(scores, axis=1)[:, -2:]
    margins = best[:, 1] - best[:, 0] if scores.shape[1] > 1 else np.zeros(len(rows))
    by_margin = np.argsort(margins, kind="stable")
    shortlist = by_margin[:_SHORTLIST]
    weights = np.exp(-_FOCUS * margins[shortlist]).astype(np.float32)
    covariance = ridge.covariance(rows[shortlist])
    chosen: list[int] = []
    for _ in range(min(_PLANNED, len(shortlist))):
        variances = covariance.diagonal() + RIDGE
        gains = weights * (np.square(covariance) @ weights) / variances
        gains[chosen] = -1
        chosen.append(place := int(gains.argmax()))
        covariance = covariance - np.outer(covariance[place], covariance[place] / variances[place])
    return np.concatenate([by_margin[chosen], np.delete(by_margin, chosen)])
