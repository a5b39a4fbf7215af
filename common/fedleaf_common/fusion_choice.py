"""Judging fusion rules from counts alone, so that the same code serves one lab and the sum over many."""

from collections.abc import Sequence

import numpy as np

from fedleaf_common import metrics
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.comparison import clearly_better, disagreements
from fedleaf_common.files import Record
from fedleaf_common.fusion import Fusion, fuse, soft_vote

COUNT_COLUMNS = ("tp", "fp", "fn", "tn", "wins", "losses")
_FOLDS = 5
_UNIT = 10**6
MEMBER_COLUMNS = 3 + 2 * _FOLDS


class Trial(Record):
    """A fusion and its validation counts. `wins` and `losses` are photos won and lost against the soft vote.

    `tries` is the number of contenders that it was picked from.
    """

    name: str
    fusion: Fusion
    counts: tuple[int, int, int, int, int, int]
    tries: int

    @property
    def cost(self) -> float:
        return float(metrics.etlnet_cost(self.counts[:4]))

    @property
    def photos(self) -> int:
        return self.counts[0] + self.counts[2]


def count(candidates: Sequence[Fusion], probabilities: Floats, truth: Integers) -> Integers:
    """One row of COUNT_COLUMNS per candidate, pooled over classes. `probabilities` is (members, photos, classes)."""
    members, _, classes = probabilities.shape
    baseline = fuse(soft_vote(members), probabilities).argmax(-1) == truth
    rows = []
    for candidate in candidates:
        predicted = fuse(candidate, probabilities).argmax(-1)
        pooled = metrics.one_vs_rest(metrics.confusion_matrix(truth, predicted, classes)).sum(0)
        rows.append([*pooled, *disagreements(predicted == truth, baseline)])
    return np.array(rows, np.int64)


def member_sums(probabilities: Floats, truth: Integers) -> Integers:
    """Per member: 1, accuracy and its square in millionths, then right answers and photos in each of five folds."""
    sums = np.zeros((len(probabilities), MEMBER_COLUMNS), np.int64)
    if len(truth):
        fold = np.arange(len(truth)) % _FOLDS
        for row, right in zip(sums, probabilities.argmax(-1) == truth, strict=True):
            moments = [1, round(right.mean() * _UNIT), round(right.mean() ** 2 * _UNIT)]
            row[:] = [*moments, *np.bincount(fold[right], minlength=_FOLDS), *np.bincount(fold, minlength=_FOLDS)]
    return sums


def member_spread(sums: Integers) -> tuple[Floats, Floats]:
    """Each member's mean accuracy and sample deviation: across labs, or across folds if there are under three labs."""
    labs, first, second = int(sums[0, 0]), sums[:, 1] / _UNIT, sums[:, 2] / _UNIT
    if labs < 3:
        right, photos = sums[:, 3 : 3 + _FOLDS], sums[:, 3 + _FOLDS :]
        accuracy = metrics.ratio(right, photos)
        labs, first, second = int((photos[0] > 0).sum()), accuracy.sum(1), (accuracy**2).sum(1)
    mean = first / max(labs, 1)
    return mean, np.sqrt((second - labs * mean**2).clip(min=0) / max(labs - 1, 1))


def fixed_candidates(backbones: Sequence[str], sums: Integers) -> dict[str, Fusion]:
    """Every rule before tuning, and each member alone. The soft vote comes first."""
    means, deviations = (tuple(values.tolist()) for values in member_spread(sums))
    members = len(backbones)
    equal, shared = (1.0,) * members, (float(np.mean(deviations)),) * members
    return {
        "Soft vote": soft_vote(members),
        "Majority vote": Fusion(rule="majority_vote", weights=equal),
        "Average weighted by accuracy": Fusion(rule="weighted_average", weights=means),
        "Fuzzy rank": Fusion(rule="fuzzy_rank", weights=equal),
        "Nonlinear": Fusion(rule="nonlinear", weights=equal, means=means, deviations=deviations),
        "Nonlinear, shared deviation": Fusion(rule="nonlinear", weights=equal, means=means, deviations=shared),
        "Nonlinear, literal (never chosen)": Fusion(
            rule="nonlinear_literal", weights=equal, means=means, deviations=deviations
        ),
    } | {
        f"Only {name}": Fusion(rule="weighted_average", weights=tuple(row.tolist()))
        for name, row in zip(backbones, np.eye(members), strict=True)
    }


def trials_of(candidates: dict[str, Fusion], counts: Integers) -> list[Trial]:
    tries = distinct_outcomes(counts)
    return [
        Trial(name=name, fusion=fusion, counts=tuple(row), tries=tries)
        for (name, fusion), row in zip(candidates.items(), counts.tolist(), strict=True)
    ]


def distinct_outcomes(counts: Integers) -> int:
    """Candidates that score alike had one chance at luck between them, and those equal to the soft vote had none."""
    return max(1, len({tuple(row) for row in counts.tolist() if any(row[4:])}))


def choose(trials: Sequence[Trial]) -> Trial:
    """The soft vote, which comes first, unless others beat it by more than luck: then the cheapest of those."""
    eligible = [trial for trial in trials if trial.fusion.rule != "nonlinear_literal"]
    proven = [trial for trial in eligible if clearly_better(*trial.counts[4:], tries=trial.tries)]
    return min(proven, key=lambda trial: trial.cost, default=trials[0])
