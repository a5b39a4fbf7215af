import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from fedleaf_client.models import solved
from fedleaf_client.training.least_squares import LeastSquares
from fedleaf_common.classes import names

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(30, 12))
RESIDUALS = RNG.normal(size=(30, 3))


def problem(*blocks):
    least_squares = LeastSquares()
    for rows in blocks:
        least_squares.add(torch.tensor(FEATURES[rows]), torch.tensor(RESIDUALS[rows]))
    return least_squares


def outputs(change, features):
    return features @ change[:-3].reshape(3, -1).numpy().T + change[-3:].numpy()


@pytest.mark.parametrize("blocks", [[slice(30)], [slice(10), slice(10, 20), slice(20, 30)]])
def test_one_block_and_many_give_the_ridge_fit(blocks):
    with_constant = np.pad(FEATURES, ((0, 0), (0, 1)), constant_values=0.5)
    expected = Ridge(0.7, fit_intercept=False).fit(with_constant, RESIDUALS).predict(with_constant)
    np.testing.assert_allclose(outputs(problem(*blocks).change(0.7), FEATURES), expected, atol=1e-9)


def test_left_out_residuals_are_those_of_fitting_again_without_each_group():
    groups = [[0, 7, 8], *([photo] for photo in range(1, 7)), *([photo] for photo in range(9, 30))]
    left_out = problem(slice(30)).left_out(0.7, groups)
    for group in groups:
        change = problem(np.setdiff1d(range(30), group)).change(0.7)
        np.testing.assert_allclose(left_out[group], RESIDUALS[group] - outputs(change, FEATURES[group]), atol=1e-9)


def test_features_that_are_no_numbers_are_a_divergence():
    broken = LeastSquares()
    broken.add(torch.full((3, 2), torch.nan), torch.zeros(3, 1))
    with pytest.raises(FloatingPointError):
        broken.change(1)


@pytest.mark.parametrize("classes", [2, 37, 128, 500])
def test_the_head_reads_each_class_from_its_anchor(classes):
    anchors = names.anchors([f"crop/{number}" for number in range(classes)])
    logits = anchors @ solved.head_for(anchors).T
    assert (logits.argmax(1) == np.arange(classes)).all()
    assert logits.diagonal().mean() == pytest.approx(solved.SHARPNESS, rel=1e-4)
    if classes < 64:
        np.testing.assert_allclose(logits / solved.SHARPNESS, np.eye(classes), atol=0.02)
