"""Judging fusion rules from counts alone, so that the same code serves one lab and the sum over many."""

from collections import defaultdict
from collections.abc import Sequence
from typing import get_args

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.fusion.rules import RULES, TIE_BREAK, ChoosableRule, Fusion, soft_vote
from fedleaf_common.metrics import classification
from fedleaf_common.metrics.significance import clearly_better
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
        """The cost by which fusions are ranked. Lower is better."""
        return float(classification.etlnet_cost(self.counts[:4]))

    @property
    def photos(self) -> int:
        """The validation photos that it was scored on."""
        return self.counts[0] + self.mistakes

    @property
    def mistakes(self) -> int:
        """The validation photos that it got wrong."""
        return self.counts[2]

    @property
    def wins(self) -> int:
        """The validation photos that it got right, and the soft vote wrong."""
        return self.counts[4]

    @property
    def losses(self) -> int:
        """The validation photos that it got wrong, and the soft vote right."""
        return self.counts[5]


def count(candidates: Sequence[Fusion], probabilities: Floats, labels: Integers) -> Integers:
    """One row of COUNT_COLUMNS per candidate, pooled over classes. `probabilities` is (members, photos, classes)."""
    members, photos, classes = probabilities.shape
    marks = _answers([soft_vote(members), *candidates], probabilities) == labels
    baseline = marks[0]
    right = marks[1:]
    hits = right.sum(1)
    mistakes = photos - hits  # Each is a false positive of one class, and a false negative of another.
    true_negatives = photos * (classes - 1) - mistakes
    wins = (right & ~baseline).sum(1)
    losses = (baseline & ~right).sum(1)
    return np.stack([hits, mistakes, mistakes, true_negatives, wins, losses], axis=1).astype(np.int64)


def _answers(candidates: Sequence[Fusion], probabilities: Floats) -> Integers:
    """Each candidate's class for each photo. Those that differ only in their weights are fused in one go."""
    alike = defaultdict(list)
    for row, candidate in enumerate(candidates):
        alike[candidate.rule, candidate.means, candidate.deviations].append(row)
    answers = np.empty((len(candidates), probabilities.shape[1]), np.int64)
    for rows in alike.values():
        weights = np.array([candidates[row].weights for row in rows])
        answers[rows] = _fused(candidates[rows[0]], weights, probabilities).argmax(-1)
    return answers


def _fused(fusion: Fusion, weights: Floats, probabilities: Floats) -> Floats:
    """What `fuse` gives with each row of `weights`, shaped (rows, photos, classes)."""
    rule = RULES[fusion.rule]
    weights = np.where(weights.any(1, keepdims=True), weights, 1)

    def total(members: Floats) -> Floats:
        terms = [rule.term(fusion, member, values, np) for member, values in enumerate(members)]
        return np.asarray(np.einsum("rm,mpc->rpc", weights, terms))

    support = total(probabilities)
    if rule.is_penalty:
        worst = np.maximum(total(np.zeros((len(probabilities), 1, 1))), support.max(-1, keepdims=True))
        support = worst - support + 1e-12
    shares = support / support.sum(-1, keepdims=True)
    return np.asarray((1 - TIE_BREAK) * shares + TIE_BREAK * probabilities.mean(0))


def member_sums(probabilities: Floats, labels: Integers) -> Integers:
    """For each member, its right answers and then the photos, in each of five random folds.

    A lab's own accuracy is not among them: from the sums of three labs' and of their squares, each could be solved for.
    """
    fold = np.random.default_rng(derive_seed(*labels.tolist())).integers(_FOLDS, size=len(labels))
    photos = np.bincount(fold, minlength=_FOLDS)
    rows = [[*np.bincount(fold[right], minlength=_FOLDS), *photos] for right in probabilities.argmax(-1) == labels]
    return np.array(rows, np.int64)


def member_spread(sums: Integers) -> tuple[Floats, Floats]:
    """Each member's accuracy, and its sample deviation across the folds."""
    right, photos = np.hsplit(sums, 2)
    accuracy = classification.ratio(right, photos)[:, photos[0] > 0]
    deviation = accuracy.std(1, ddof=1) if accuracy.shape[1] > 1 else np.zeros(len(sums))
    return classification.ratio(right.sum(1), photos.sum(1)), deviation


def fixed_candidates(backbones: Sequence[str], sums: Integers) -> dict[str, Fusion]:
    """Every rule before tuning, and then each member alone. The soft vote comes first."""
    means, deviations = (tuple(values.tolist()) for values in member_spread(sums))
    members = len(backbones)
    shared_deviations = (float(np.mean(deviations)),) * members
    fusions = {}
    for rule, definition in RULES.items():
        for candidate in definition.candidates:
            weights = means if candidate.weighted_by_accuracy else (1.0,) * members
            if definition.needs_accuracy:
                spread = shared_deviations if candidate.shared_deviation else deviations
                fusions[candidate.name] = Fusion(rule=rule, weights=weights, means=means, deviations=spread)
            else:
                fusions[candidate.name] = Fusion(rule=rule, weights=weights)
    for backbone, row in zip(backbones, np.eye(members), strict=True):
        fusions[f"Only {backbone}"] = Fusion(rule="weighted_average", weights=tuple(row.tolist()))
    return fusions


def trials_of(candidates: dict[str, Fusion], counts: Integers) -> list[ScoredFusion]:
    """Each candidate with its row of `counts`."""
    tries = distinct_outcomes(counts)
    return [
        ScoredFusion(name=name, fusion=fusion, counts=tuple(row), tries=tries)
        for (name, fusion), row in zip(candidates.items(), counts.tolist(), strict=True)
    ]


def distinct_outcomes(counts: Integers) -> int:
    """The chances at luck: candidates that score alike had one between them, and those like the soft vote none."""
    return max(1, len({tuple(row) for row in counts.tolist() if any(row[4:])}))


def choose(trials: Sequence[ScoredFusion], rule: str = "auto") -> ScoredFusion:
    """The rule's cheapest trial. Under "auto" the soft vote, which comes first, unless it loses by more than luck."""
    eligible = [trial for trial in trials if trial.fusion.rule in get_args(ChoosableRule)]
    if rule == "auto":
        eligible = [trial for trial in eligible if clearly_better(trial.wins, trial.losses, tries=trial.tries)]
    else:
        eligible = [trial for trial in eligible if trial.fusion.rule == rule and trial.photos and _is_candidate(trial)]
    return min(eligible, key=lambda trial: trial.cost, default=trials[0])


def _is_candidate(trial: ScoredFusion) -> bool:
    """Whether a trial is one of its rule's own candidates, tuned or not. A member alone is none."""
    candidates = RULES[trial.fusion.rule].candidates
    return any(trial.name in (candidate.name, candidate.tuned_name) for candidate in candidates)
