import numpy as np
import pytest

from fedleaf_common.metrics import classification, significance
from fedleaf_common.reports.evaluation import evaluate, roc

EXAMPLE = np.array([[50, 3, 2], [5, 30, 5], [0, 4, 21]])
FIGURES = ("accuracy", "specificity", "npv", "fpr", "fnr", "fdr", "mcc")


def test_one_vs_rest_counts():
    assert classification.one_vs_rest(EXAMPLE).tolist() == [[50, 5, 5, 60], [30, 7, 10, 73], [21, 7, 4, 88]]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((50, 5, 5, 60), (0.916667, 0.923077, 0.923077, 0.076923, 0.090909, 0.090909, 0.832168)),
        ((30, 7, 10, 73), (0.858333, 0.912500, 0.879518, 0.087500, 0.250000, 0.189189, 0.676271)),
        ((21, 7, 4, 88), (0.908333, 0.926316, 0.956522, 0.073684, 0.160000, 0.250000, 0.735812)),
        (classification.one_vs_rest(EXAMPLE), (0.894444, 0.920631, 0.919706, 0.079369, 0.166970, 0.176699, 0.748084)),
        ((101, 19, 19, 221), (0.894444, 0.920833, 0.920833, 0.079167, 0.158333, 0.158333, 0.762500)),
        ((94750, 15336, 5250, 284664), (0.948535, 0.948880, 0.981891, 0.051120, 0.052500, 0.139309, 0.869065)),
        ((0, 0, 0, 0), (0,) * 7),
    ],
)
def test_rates(counts, expected):
    rates = classification.rates(counts)
    assert [rates[name].mean() for name in FIGURES] == pytest.approx(expected, abs=1e-6)


def test_etlnet_cost():
    assert classification.etlnet_cost(classification.one_vs_rest(EXAMPLE).sum(0)) == pytest.approx(0.546264, abs=1e-6)
    assert classification.etlnet_cost((10, 0, 0, 20)) == pytest.approx(1 / 3)


def test_jute_table():
    truth = np.repeat([0, 1, 2], 300)
    predicted = np.where(np.arange(900) == 300, 0, truth)
    result = evaluate(np.eye(3)[predicted], truth, ["cercospora", "mosaic", "healthy"])
    assert result.confusion == [[300, 0, 0], [1, 299, 0], [0, 0, 300]]
    rows = [[round(100 * x, 2) for x in (c.precision, c.recall, c.f1)] for c in result.per_class.values()]
    assert rows == [[99.67, 100, 99.83], [100, 99.67, 99.83], [100, 100, 100]]
    assert (result.accuracy, result.macro_f1) == pytest.approx((0.9989, 0.9989), abs=5e-5)


def test_macro_f1_leaves_out_classes_without_photos():
    assert classification.macro_f1(np.array([[2, 0, 0], [0, 0, 0], [0, 0, 2]])) == 1


def test_roc_area_is_the_share_of_pairs_in_order():
    assert roc(np.array([0.1, 0.4, 0.35, 0.8]), np.array([False, False, True, True])).auc == 0.75
    assert roc(np.array([0.1, 0.4]), np.array([False, False])) is None


def test_the_interval_on_a_difference_covers_the_truth_and_is_never_a_point():
    rng = np.random.default_rng(0)
    intervals = np.array([significance.difference_interval(*rng.random((2, 60)) < [[0.9], [0.8]]) for _ in range(500)])
    assert 0.93 <= np.mean((intervals[:, 0] <= 0.1) & (intervals[:, 1] >= 0.1)) <= 0.99
    low, high = significance.difference_interval(np.ones(10, bool), np.ones(10, bool))
    assert low < -0.1 < 0.1 < high
