"""Noticing from summed validation scores that a round has wrecked the backbones."""

import math
from collections.abc import Sequence
from typing import Literal

COLLAPSE = 0.15
_DOUBT = COLLAPSE / 2
_DEVIATIONS = 2.5
_FALL_POINTS = 30

Score = tuple[int, int]
Health = Literal["good", "doubtful", "collapsed"]


def judge(score: Score, earlier: Sequence[Score], noise_variance: float) -> Health:
    """Compare a (right, scored) count with the best earlier one.

    A collapse is a fall of over COLLAPSE that neither the luck of few photos nor privacy noise explains. Doubtful
    weights stay, but are never returned to.
    """
    if not _possible(score, noise_variance):
        return "doubtful"
    best = max((s for s in earlier if _possible(s, noise_variance)), key=_accuracy, default=score)
    drop = _accuracy(best) - _accuracy(score)
    middle = (_accuracy(best) + _accuracy(score)) / 2
    variance = sum(middle * (1 - middle) / n + (1 + middle**2) * noise_variance / n**2 for _, n in (best, score))
    if drop > max(COLLAPSE, _DEVIATIONS * math.sqrt(variance)):
        return "collapsed"
    return "doubtful" if drop > _DOUBT else "good"


def judge_fall(points: float) -> Health:
    """Judge weights by how far the labs' accuracies lie under their own bests, as a mean in points.

    A best over few photos is lucky, so the margin is wider than in `judge`.
    """
    if _FALL_POINTS < points <= 100:
        return "collapsed"
    return "good" if 0 <= points <= _FALL_POINTS / 2 else "doubtful"


def _accuracy(score: Score) -> float:
    return min(max(score[0] / score[1], 0), 1)


def _possible(score: Score, noise_variance: float) -> bool:
    right, scored = score
    slack = 5 * math.sqrt(2 * noise_variance)
    return 0 < scored < 10**6 and -slack <= right <= scored + slack
