"""Judging fusion rules from counts alone, so that the same code serves one lab and the sum over many."""

from collections.abc import Sequence

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.fusion.rules import Fusion, fuse, soft_vote
from fedleaf_common.metrics import classification
from fedleaf_common.metrics.significance import clearly_better, disagreements
from fedleaf_common.seeds import derive_seed
from fedleaf_common.storage.files import Record

COUNT_COLUMNS = ("tp", "fp", "fn", "tn", "wins", "losses")
_FOLDS = 5
MEMBER_COLUMNS = 2 * _FOLDS


class ScoredFusion(Record):
    """A fusion and its validation counts. `wins` and `losses` are photos won and lost against the soft vote.

    `tries` is the number of contenders that it was picked from.
    """

    name: str
    fusion: Fusion
    counts: tuple[int, int, int, int, int, int]
    tries: int

    @property
    def cost(self) -> float:
        return float(classification.etlnet_cost(self.counts[:4]))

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
        pooled = classification.one_vs_rest(classification.confusion_matrix(truth, predicted, classes)).sum(0)
        rows.append([*pooled, *disagreements(predicted == truth, baseline)])
    return np.array(rows, np.int64)


def member_sums(probabilities: Floats, truth: Integers) -> Integers:
    """Per member: right answers, then photos, in each of five random folds.

    A lab's own accuracy is not among them: from the sums of three labs' and of their squares, each could be solved for.
    """
    fold = np.random.default_rng(derive_seed(*truth.tolist())).integers(_FOLDS, size=len(truth))
    photos = np.bincount(fold, minlength=_FOLDS)
    rows = [[*np.bincount(fold[right], minlength=_FOLDS), *photos] for right in probabilities.argmax(-1) == truth]
    return np.array(rows, np.int64)


def member_spread(sums: Integers) -> tuple[Floats, Floats]:
    """Each member's accuracy, and its sample deviation across the folds."""
    right, photos = sums[:, :_FOLDS], sums[:, _FOLDS:]
    accuracy = classification.ratio(right, photos)[:, photos[0] > 0]
    deviation = accuracy.std(1, ddof=1) if accuracy.shape[1] > 1 else np.zeros(len(sums))
    return classification.ratio(right.sum(1), photos.sum(1)), deviation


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


def trials_of(candidates: dict[str, Fusion], counts: Integers) -> list[ScoredFusion]:
    tries = distinct_outcomes(counts)
    return [
        ScoredFusion(name=name, fusion=fusion, counts=tuple(row), tries=tries)
        for (name, fusion), row in zip(candidates.items(), counts.tolist(), strict=True)
    ]


def distinct_outcomes(counts: Integers) -> int:
    """Candidates that score alike had one chance at luck between them, and those equal to the soft vote had none."""
    return max(1, len({tuple(row) for row in counts.tolist() if any(row[4:])}))


def choose(trials: Sequence[ScoredFusion], rule: str = "auto") -> ScoredFusion:
    """The rule's cheapest trial. Under "auto" the soft vote, which comes first, unless it loses by more than luck."""
    eligible = [trial for trial in trials if trial.fusion.rule != "nonlinear_literal"]
    if rule == "auto":
        eligible = [trial for trial in eligible if clearly_better(*trial.counts[4:], tries=trial.tries)]
    else:
        eligible = [t for t in eligible if t.fusion.rule == rule and t.photos and not t.name.startswith("Only ")]
    return min(eligible, key=lambda trial: trial.cost, default=trials[0])
