"""Which labels are doubted, and which unlabelled photos come first."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fedleaf_client.review import coordinates, doubts, ridge
from fedleaf_client.review.listing import listing
from fedleaf_client.review.ridge import RIDGE, Ridge
from fedleaf_client.review.teaching import teaching_order
from reviewing import decide, paint


def points_of(features):
    return coordinates.coordinates(features.astype(np.float32).__getitem__, len(features))


def test_left_out_scores_are_those_of_a_fit_without_the_group(monkeypatch):
    monkeypatch.setattr(ridge, "_BLOCK", 7)
    monkeypatch.setattr(ridge, "_GROUPS_TOGETHER", 2)
    rng = np.random.default_rng(0)
    points = points_of(rng.normal(size=(25, 40)))
    rows = np.array([0, *range(20)])
    groups = np.array([0, 0, 1, 2, 1, 1, 3, 3, *range(4, 17)])
    targets = rng.random((21, 3))
    scores = Ridge(points, rows, groups.tolist()).left_out(targets)
    for group in set(groups):
        rest = points[rows[groups != group]]
        weights = np.linalg.solve(rest.T @ rest + RIDGE * np.eye(26), rest.T @ targets[groups != group])
        assert scores[groups == group] == pytest.approx(points[rows[groups == group]] @ weights, abs=1e-4)


def test_photos_beyond_the_landmarks_keep_their_likeness_in_a_basis_that_does_not_grow(monkeypatch):
    monkeypatch.setattr(coordinates, "LANDMARKS", 30)
    monkeypatch.setattr(coordinates, "_BLOCK", 16)
    features = np.random.default_rng(0).normal(size=(100, 10))
    scaled = (features - features[:30].mean(0)) / features[:30].std(0)
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    points = points_of(features)
    assert points.shape == (100, 31)
    assert points[:, :-1] @ points[:, :-1].T == pytest.approx(scaled @ scaled.T, abs=0.01)


def test_later_passes_find_swaps_that_the_first_misses():
    rng = np.random.default_rng(0)
    truth = np.arange(400) % 4
    points = points_of(rng.normal(size=(4, 300))[truth] * 0.3 + rng.normal(size=(400, 300)))
    labels = truth.copy()
    labels[:80] = (truth[:80] + rng.integers(1, 4, 80)) % 4
    fit = Ridge(points, np.arange(400), range(400))
    first, last = (
        (np.argsort(-doubts.weigh(fit, labels, np.zeros(400, bool), passes).doubts)[:80] < 80).mean()
        for passes in (0, 6)
    )
    assert first < last


def test_a_close_call_comes_first_and_its_twin_waits():
    features = np.random.default_rng(0).normal(size=(14, 200))
    features[11] = features[10] + 0.01 * features[11]
    scores = np.array([[0.5, 0.5], [0.5, 0.5], [0.55, 0.45], [1, 0]])
    order = teaching_order(Ridge(points_of(features), np.arange(10), range(10)), np.arange(10, 14), scores)
    assert order[0] in (0, 1)
    assert (order[1], order[3]) == (2, 3)


def test_copies_do_not_vouch_for_a_wrong_label(lab, review_of):
    shutil.copy(lab / "healthy/wrong.png", lab / "healthy/wrong copy.png")
    Image.open(lab / "healthy/wrong.png").rotate(90).save(lab / "healthy/wrong turned.png")
    shutil.copy(lab / "healthy/0.png", lab / "unlabelled/known.png")
    found = listing(review_of(lab))
    (suspect,) = [suspect for suspect in found.suspects if suspect.doubt > 0.5]
    assert {suspect.path, *suspect.copies} == {f"healthy/wrong{end}.png" for end in ("", " copy", " turned")}
    assert (suspect.label, suspect.suggested) == ("healthy", "leaf_rust")
    assert [path.partition("/")[0] for path in suspect.similar] == ["leaf_rust"] * 3
    assert [(entry.path, entry.suggested) for entry in found.unlabelled] == [("unlabelled/new.png", "leaf_rust")]


def test_of_a_picture_under_two_classes_the_wrong_one_is_doubted(lab, review_of):
    shutil.copy(lab / "healthy/0.png", lab / "leaf_rust/twice.png")
    likely = {suspect.path for suspect in listing(review_of(lab)).suspects if suspect.doubt > 0.5}
    assert likely == {"leaf_rust/twice.png", "healthy/wrong.png"}


def test_a_class_of_one_photo_is_named_and_not_doubted(lab, review_of):
    paint(lab / "rare/only.png", "no leaf")
    (lab / "wanted").mkdir()
    found = listing(review_of(lab))
    assert "rare" not in {suspect.label for suspect in found.suspects}
    assert found.notes == ["Not checked, since they have only one picture or plant: rare."]


def test_a_lab_can_start_from_no_labels_at_all(tmp_path, review_of):
    for number in range(6):
        paint(tmp_path / f"lab/{number}.png", ("rust", "healthy")[number % 2])
    review = review_of(tmp_path / "lab")
    for number, label in enumerate(["rust", "healthy"]):
        assert [entry.suggested for entry in listing(review).unlabelled] == [None] * (6 - number)
        decide(review, f"{number}.png", label)
        review.rank_again()
    suggested = {entry.path: entry.suggested for entry in listing(review).unlabelled}
    assert suggested == {"2.png": "rust", "3.png": "healthy", "4.png": "rust", "5.png": "healthy"}
