import numpy as np
import pytest
from scipy.special import softmax

from fedleaf_common.fusion.calibration import calibrated, calibration_error, fit_temperature
from fedleaf_common.fusion.rules import Fusion, fuse, soft_vote

RULES = ["soft_vote", "majority_vote", "weighted_average", "fuzzy_rank", "nonlinear"]


def members_and_truth(sharpness, photos=3000):
    """Three members that are `sharpness` times too confident of the chances that the truth is drawn from."""
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 2, (photos, 5))
    truth = (logits + chance.gumbel(size=logits.shape)).argmax(1)
    return softmax(sharpness * (logits + chance.normal(0, 0.3, (3, photos, 5))), -1), truth


@pytest.mark.parametrize("sharpness", [0.4, 2])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_is_calibrated_and_keeps_its_winner(rule, sharpness):
    fusion = Fusion(rule=rule, weights=(1, 0.5, 1), means=(0.8,) * 3, deviations=(0.05,) * 3)
    members, truth = members_and_truth(sharpness)
    temperature = fit_temperature(fusion, members[:, :1000], truth[:1000], usual=1)
    probabilities = calibrated(fusion, members[:, 1000:], temperature)
    right = probabilities.argmax(1) == truth[1000:]
    assert calibration_error(probabilities.max(1), right) < 0.05 < calibration_error(members[0, 1000:].max(1), right)
    assert (probabilities.argmax(1) == fuse(fusion, members[:, 1000:]).argmax(1)).all()
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_a_few_photos_that_are_all_right_do_not_make_a_model_certain():
    members = np.tile([0.6, 0.4], (1, 8, 1))
    assert 0.6 < fit_temperature(soft_vote(1), members, np.zeros(8, int), usual=1) < 1
    assert fit_temperature(soft_vote(1), members[:, :0], np.zeros(0, int), usual=0.7) == 0.7


def test_calibration_error_by_hand():
    confidence, right = np.array([1, 0.9, 0.55, 0.55]), np.array([True, False, True, True])
    assert calibration_error(confidence, right) == pytest.approx((0.9 + 0.9) / 4)
