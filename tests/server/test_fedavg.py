import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedleaf_common import updates
from fedleaf_server.aggregation import decoding
from fedleaf_server.strategies import scaled_fedavg


def summed(changes, weights, limit=100, levels=100):
    encoded = [
        updates.encode(np.array(change, np.float32), limit=limit, levels=levels, weight=weight)
        for change, weight in zip(changes, weights, strict=True)
    ]
    return decoding.Summed(np.sum(encoded, 0, np.int16), sum(map(updates.energy, encoded, weights)), sum(weights))


def test_the_mean_is_weighted():
    total = summed([[1, 2, -6], [4, 8, 0]], weights=[1, 2])
    assert total.change.tolist() == [9, 18, -6]
    assert decoding.weighted_mean(total, levels=100, limit=100).tolist() == pytest.approx([3, 6, -2])


@pytest.mark.parametrize(
    ("changes", "step"),
    [([[3, 4]], 1), ([[3, 4]] * 100, 1), (5 * np.eye(4), 2), (5 * np.eye(100), 4), ([[0, 0]], 1)],
    ids=["one lab", "labs that agree", "four unrelated labs", "a hundred unrelated labs", "no change"],
)
def test_server_step(changes, step):
    total = summed(changes, [1] * len(changes))
    assert scaled_fedavg.server_step([total], at_most=4) == pytest.approx(step)


def test_a_lab_clips_single_weights_and_the_whole_change():
    assert summed([[150] + [0] * 99], [1])[0][0] == 100
    assert summed([[50, -50]], [1])[0].tolist() == [25, -25]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_lab_sends_no_change_that_is_not_finite(value):
    with pytest.raises(FloatingPointError):
        summed([[1, value]], [1])


def test_lab_weights_are_coarse_and_capped():
    assert [updates.lab_weight(photos) for photos in (2, 299, 900, 3000, 125_000)] == [1, 1, 2, 4, 4]


@given(st.lists(st.sampled_from([1, 2, 4]), min_size=1, max_size=updates.MAX_LABS), st.floats(1e-3, 1e6))
def test_honest_sums_never_overflow_and_pass_the_check(weights, scale):
    changes = np.random.default_rng(0).normal(size=(len(weights), 40)) * scale
    changes[:, 0] = 1e3 * scale
    levels = updates.levels_for(sum(weights))
    total = summed(changes, weights, limit=1, levels=levels)
    assert total.change[0] > 0
    assert decoding.plausible([total], levels=levels, size=40)


@pytest.mark.parametrize(("total", "energy"), [([90] * 4, 32400), ([20] * 4, 10), ([101] + [0] * 99, 10201)])
def test_sums_that_clipping_cannot_give_fail_the_check(total, energy):
    assert not decoding.plausible([decoding.Summed(np.array(total, np.int16), energy, 1)], levels=100, size=len(total))


def test_a_part_may_hold_all_of_a_backbones_change():
    part = decoding.Summed(np.full(4, 90, np.int16), 32400, 1)
    assert decoding.plausible([part], levels=100, size=100)
