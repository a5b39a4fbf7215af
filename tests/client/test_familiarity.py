import numpy as np
import pytest

from fedleaf_client.diagnosis.answers import Diagnosis, combine
from fedleaf_client.export import ood_statistics

RNG = np.random.default_rng(0)
FACTORS = RNG.normal(size=(4, 60))


def photos(count, seed):
    rng = np.random.default_rng(seed)
    return 3 * rng.normal(size=(count, 4)) @ FACTORS + rng.normal(size=(count, 60))


def fit(points):
    return ood_statistics.fit([points], np.arange(len(points)) % 3, np.arange(len(points)))


def test_new_photos_of_the_kind_pass_and_others_as_far_from_the_mean_do_not():
    known, own = fit(photos(200, 1)), photos(500, 2)
    assert 0.9 < (ood_statistics.distance(known.clouds, [own]) <= known.limit).mean() < 0.995
    assert (ood_statistics.distance(known.clouds, [own[:, ::-1]]) > known.limit).mean() > 0.95


@pytest.mark.parametrize("length", [1.5, 4, 100])
def test_no_stored_vector_points_at_one_odd_photo(length):
    points, odd = photos(100, 1), np.random.default_rng(3).normal(size=60)
    points[0] = length * odd
    known = fit(points)
    (cloud,) = known.clouds
    for stored in (cloud.mean, *cloud.axes[:-1] * cloud.scale):
        assert abs(np.corrcoef(stored, odd)[0, 1]) < 0.6
    assert length < 4 or ood_statistics.distance(known.clouds, [points[:1]]) > known.limit


def test_too_few_photos_store_nothing_and_identical_ones_break_nothing():
    assert fit(photos(ood_statistics.MIN_PHOTOS - 1, 1)) is None
    assert np.isfinite(ood_statistics.distance(fit(np.ones((20, 6))).clouds, [np.zeros((1, 6))])).all()


def test_a_class_without_photos_gets_a_wider_limit():
    labels = np.arange(150) % 3
    points = photos(150, 1) + 2 * np.random.default_rng(4).normal(size=(3, 60))[labels]
    known = ood_statistics.fit([points], labels, np.arange(150))
    assert known.unseen_limit > 1.5 * known.limit
    lopsided = ood_statistics.fit([photos(100, 1)], (np.arange(100) < 2).astype(int), np.arange(100))
    assert lopsided.unseen_limit < 1.2 * lopsided.limit


def answer(rust, doubt=None, affected=None):
    label = "rust" if rust > 0.5 else "healthy"
    return Diagnosis("a", label, {"healthy": 1 - rust, "rust": rust}, not doubt, doubt, affected=affected)


@pytest.mark.parametrize(
    ("answers", "label", "doubt", "rust"),
    [
        ([answer(0.9), answer(0.45, "unclear")], "rust", None, 0.675),
        ([answer(0.0), *[answer(0.9, "unfamiliar")] * 3], "healthy", "set_aside", 0),
        ([*[answer(0.0)] * 9, answer(0.9, "unfamiliar")], "healthy", "set_aside", 0),
        ([answer(0.9), answer(0.8, "unfamiliar")], "rust", "set_aside", 0.9),
        ([answer(0.9), Diagnosis("b", error="it is empty")], "rust", "set_aside", 0.9),
        ([*[answer(0.9)] * 3, answer(0.6, "unfamiliar"), Diagnosis("b", error="it is empty")], "rust", None, 0.9),
        ([answer(0.0), answer(0.0), answer(0.9)], "healthy", "conflicting", 0.3),
        ([answer(0.55, "unclear")] * 9, "rust", "unclear", 0.55),
        ([answer(1.0, "unfamiliar")], "rust", "unfamiliar", 1),
    ],
)
def test_one_plant(answers, label, doubt, rust):
    plant = combine("plant", answers, 0.6, ["rust"])
    assert (plant.label, plant.doubt, plant.sure, plant.unverified) == (label, doubt, not doubt, label == "rust")
    assert plant.probabilities["rust"] == pytest.approx(rust)
