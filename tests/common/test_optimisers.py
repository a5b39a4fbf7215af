import numpy as np
import pytest

from fedleaf_common.fusion import metaheuristics
from fedleaf_common.metrics import ranking

PROBLEMS = {
    "sphere": (5.12, lambda x: (x**2).sum()),
    "rastrigin": (5.12, lambda x: (x**2 - 10 * np.cos(2 * np.pi * x) + 10).sum()),
    "rosenbrock": (2.048, lambda x: (100 * ((x[1:] + 1) - (x[:-1] + 1) ** 2) ** 2 + x[:-1] ** 2).sum()),
}


def median_best(optimiser, problem, dimensions):
    (half_width, function), found = PROBLEMS[problem], []
    for seed in range(7):
        shift, seen = np.random.default_rng(100 + seed).uniform(-0.6, 0.6, dimensions), []

        def cost(point, shift=shift, seen=seen):
            seen.append(point)
            return function((2 * point - 1 - shift) * half_width)

        found.append(metaheuristics.minimise(cost, optimiser, np.empty((0, dimensions)), 510, seed)[1])
        assert len(seen) == 510
        assert 0 <= np.min(seen) <= np.max(seen) <= 1
    return np.median(found)


@pytest.mark.parametrize("optimiser", ["wsa", "irv-wsa", "ppbo", "differential-evolution"])
@pytest.mark.parametrize(("problem", "dimensions"), [("sphere", 3), ("rastrigin", 10), ("rosenbrock", 10)])
def test_each_optimiser_beats_random_search_on_shifted_functions(optimiser, problem, dimensions):
    assert median_best(optimiser, problem, dimensions) < median_best("random", problem, dimensions)


def test_friedman_and_nemenyi_on_the_groundnut_papers_fifteen_folds():
    folds = """
        98.07 98.04 98.07  98.36 98.35 98.31  99.08 99.02 99.04  97.59 97.65 97.59  99.21 99.21 99.18
        94.71 93.99 94.17  97.12 96.88 96.63  95.91 93.03 95.43  95.91 94.95 96.39  96.63 94.47 96.15
        99.39 98.95 99.39  99.39 98.89 99.10  99.28 99.00 99.21  99.39 98.56 98.95  99.17 98.61 99.17
    """
    result = ranking.rank(list("PDF"), np.array(folds.split(), float).reshape(15, 3))
    assert [15 * rank for rank in result.mean_ranks.values()] == pytest.approx([19.5, 39.5, 31])
    assert (result.chi2, result.p) == pytest.approx((14.654545, 0.000657), abs=1e-6)
    assert [pair.z for pair in result.pairs] == pytest.approx([3.651484, 2.099603, 1.551881], abs=1e-6)
    assert [pair.p for pair in result.pairs] == pytest.approx([0.000261, 0.035764, 0.120691], abs=1e-6)
    assert [pair.nemenyi_p < 0.05 for pair in result.pairs] == [True, False, False]
    assert ranking.rank(list("ab"), np.ones((3, 2))).p == 1
