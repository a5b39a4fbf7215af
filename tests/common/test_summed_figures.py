"""The moments, the limits of familiarity and the temperature that come from sums over labs."""

import numpy as np
import pytest
from scipy.special import softmax

from fedleaf_common import moments, remoteness
from fedleaf_common.classes import names
from fedleaf_common.fusion import calibration
from fedleaf_common.fusion.rules import soft_vote

RNG = np.random.default_rng(0)


def test_summed_moments_are_those_of_the_labs_together_by_their_weights():
    small, large = RNG.normal(3, 2, (50, 4)), RNG.normal(-1, 1, (50, 4))
    mean, log_deviation = np.split(moments.standardisation(moments.encode(small, 1) + moments.encode(large, 2), 3), 2)
    together = np.concatenate([small, large, large])
    np.testing.assert_allclose(mean, together.mean(0), rtol=1e-4)
    np.testing.assert_allclose(np.exp(log_deviation), together.std(0), rtol=1e-3)


@pytest.mark.parametrize("total", [moments.encode(np.zeros((2, 3)), 1), np.full(6, -(2**63)), np.full(6, 2**63 - 1)])
def test_constant_features_and_false_totals_give_moments_that_can_travel(total):
    assert np.isfinite(moments.standardisation(total, 1).astype(np.float16)).all()


def test_each_crop_gets_a_limit_that_covers_all_its_labs_and_no_other_crop():
    studio, field, beans = RNG.normal(-4, 0.4, 300), RNG.normal(-3, 0.6, 20), RNG.normal(0, 0.5, 50)
    total = remoteness.encode({"Potato": studio, "beans": beans}) + remoteness.encode({"potato": field})
    table = remoteness.filled_rows(total)
    limit = remoteness.limit(table, "potato")
    assert (field <= limit).mean() >= 0.8, "the small lab counts as much as the large one"
    assert (studio <= limit).all() and limit < beans.min()
    assert 0.85 < (beans <= remoteness.limit(table, "beans")).mean()
    assert remoteness.limit(table, "maize") is None


def test_a_lab_sends_no_number_of_photos_and_nothing_of_very_few():
    values = RNG.normal(size=10)
    assert (remoteness.encode({"rice": values}) == remoteness.encode({"rice": np.tile(values, 7)})).all()
    assert not remoteness.encode({"rice": values[: remoteness.MIN_PHOTOS - 1]}).any()


def test_the_functions_of_a_crops_name_never_change():
    assert names.crop_slots("Potato").tolist() == [171, 847, 902]
    assert np.sign(names.crop_matrix("Potato", 3)[2, :8]).tolist() == [1, 1, -1, 1, 1, 1, -1, -1]


def test_summed_costs_find_the_temperature_that_the_labels_were_drawn_at():
    total = 0
    for _ in range(60):
        logits = RNG.normal(0, 2, (15, 4))
        labels = np.array([RNG.choice(4, p=row) for row in softmax(logits / 1.5, 1)])
        total += calibration.encode_costs(soft_vote(1), softmax(logits, 1)[None], labels, 1)
    assert calibration.summed_temperature(total) == pytest.approx(1.5, rel=0.12)
