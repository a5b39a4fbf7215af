"""The moments, the limits of familiarity and the temperature that come from sums over labs."""

import numpy as np
import pytest
from scipy.special import softmax

from fedleaf_common import moments, remoteness
from fedleaf_common.classes import names
from fedleaf_common.fusion import calibration
from fedleaf_common.fusion.rules import soft_vote

RNG = np.random.default_rng(0)


def test_summed_moments_centre_the_labs_together_and_favour_features_that_tell_classes_apart():
    labels = np.arange(400) % 2
    small, large = (RNG.normal(centre, 1, (400, 3)) * [1, 1, 50] + np.outer(labels, [8, 0, 0]) for centre in (1, 0.8))
    total = moments.encode(small, labels, 1) + moments.encode(large, labels, 2)
    mean, log_scale = np.split(moments.standardisation(total, 3), 2)
    standard = (np.concatenate([small, large, large]) - mean) / np.exp(log_scale)
    np.testing.assert_allclose(standard.mean(0), 0, atol=1e-4)
    assert standard.var(0).mean() == pytest.approx(1, rel=0.01)
    telling, plain, wide = standard.var(0)
    assert telling > 5 * plain and wide == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize(
    "total", [moments.encode(np.zeros((2, 3)), np.arange(2), 1), np.full(9, -(2**63)), np.full(9, 2**63 - 1)]
)
def test_constant_features_and_false_totals_give_moments_that_can_travel(total):
    assert np.isfinite(moments.standardisation(total, 1).astype(np.float16)).all()


def test_each_crop_gets_a_limit_that_covers_all_its_labs_and_no_other_crop():
    studio, field, beans = RNG.normal(-4, 0.4, 300), RNG.normal(-3, 0.6, 20), RNG.normal(0, 0.5, 50)
    total = remoteness.encode({"Potato": studio, "beans": beans}) + remoteness.encode({"potato": field})
    table = remoteness.filled_rows(total)
    limit = remoteness.limit(table, "potato")
    assert (field <= limit).mean() >= 0.8, "the small lab counts as much as the large one"
    assert (studio <= limit).all() and limit < beans.min()
    assert (beans <= remoteness.limit(table, "beans")).mean() > 0.85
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
