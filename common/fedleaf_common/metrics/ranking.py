"""Whether several models differ over the same folds or seeds: Friedman's test, and Nemenyi's for each pair."""

import itertools
import math

import numpy as np

from fedleaf_common.arrays import Floats
from fedleaf_common.storage.files import Record


class Pair(Record):
    """Two of those ranked, compared. `p` is two-sided, for this pair alone. `nemenyi_p` allows for all the pairs."""

    first: str
    second: str
    z: float
    p: float
    nemenyi_p: float


class Ranking(Record):
    """Friedman's test. Rank 1 is the best, and ties share their mean rank. `chi2` and `p` are corrected for ties."""

    mean_ranks: dict[str, float]
    chi2: float
    p: float
    pairs: list[Pair]


def rank(names: list[str], scores: Floats) -> Ranking:
    """Rank `scores`, shaped (folds, names), where higher is better. SciPy's own test refuses only two names."""
    from scipy import stats  # Diagnosis imports this module for its records alone.

    rows, k = scores.shape
    ranks = stats.rankdata(-scores, axis=1)
    means = ranks.mean(0)
    spread = float(((ranks - (k + 1) / 2) ** 2).sum())
    chi2 = (k - 1) * rows**2 * float(((means - (k + 1) / 2) ** 2).sum()) / spread if spread else 0.0
    pairs = []
    for a, b in itertools.combinations(range(k), 2):
        z = abs(means[a] - means[b]) / math.sqrt(k * (k + 1) / (6 * rows))
        nemenyi = stats.studentized_range.sf(z * math.sqrt(2), k, np.inf)
        pairs.append(Pair(first=names[a], second=names[b], z=z, p=2 * stats.norm.sf(z), nemenyi_p=nemenyi))
    return Ranking(
        mean_ranks=dict(zip(names, means, strict=True)), chi2=chi2, p=stats.chi2.sf(chi2, k - 1), pairs=pairs
    )
