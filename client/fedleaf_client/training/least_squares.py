"""Ridge regression for a linear layer with a bias, in whichever form is cheaper for the number of photos."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

BLOCK = 2048
"""The most photos that are solved by their products with each other. More are taken in blocks of this many."""

_CONSTANT = 0.5
"""The feature that stands for the bias, beside others whose length together is about 1."""


class LeastSquares:
    """The change to a layer that best removes its `residuals` on some photos, under a ridge on the change.

    Memory does not grow beyond one block of photos and a square of the features, and time grows linearly.
    """

    def __init__(self, weight: float = 1) -> None:
        """Each row counts as much as its `weight` against the ridge."""
        self._weight = weight
        self._first: tuple[Tensor, Tensor] | None = None
        self._sums: tuple[Tensor, Tensor] | None = None

    def add(self, features: Tensor, residuals: Tensor) -> None:
        """Take in up to BLOCK photos, a row for each."""
        rows = torch.nn.functional.pad(features, (0, 1), value=_CONSTANT)
        if self._first is None and self._sums is None:
            self._first = rows, residuals
            return
        if self._first is not None:
            self._sums = self._first[0].T @ self._first[0], self._first[0].T @ self._first[1]
            self._first = None
        assert self._sums is not None
        self._sums[0].addmm_(rows.T, rows)
        self._sums[1].addmm_(rows.T, residuals)

    def change(self, ridge: float) -> Tensor:
        """The change to the layer's weight and then to its bias, as one flat vector."""
        if self._first is not None:
            rows, residuals = self._first
            solution = rows.T @ torch.cholesky_solve(residuals, _factor(rows @ rows.T, ridge / self._weight))
        else:
            assert self._sums is not None
            solution = torch.cholesky_solve(self._sums[1], _factor(self._sums[0].clone(), ridge / self._weight))
        return torch.cat([solution[:-1].T.flatten(), _CONSTANT * solution[-1]])

    def left_out(self, ridge: float, groups: Iterable[Sequence[int]]) -> Tensor | None:
        """What each photo's residual would be after the change, had its group been left out of it.

        This has a closed form. It is None for more than one block of photos.
        """
        if self._first is None:
            return None
        rows, residuals = self._first
        inverse = torch.cholesky_inverse(_factor(rows @ rows.T, ridge / self._weight))
        weights = inverse @ residuals
        left = weights / inverse.diagonal()[:, None]
        for group in (list(group) for group in groups if len(group) > 1):
            left[group] = torch.linalg.solve(inverse[group][:, group], weights[group])
        return left


def _factor(gram: Tensor, ridge: float) -> Tensor:
    """The Cholesky factor of a matrix with a ridge, which is added to it in place."""
    gram.diagonal().add_(ridge)
    factor, failure = torch.linalg.cholesky_ex(gram)
    if failure:
        raise FloatingPointError("a backbone gave features that are no numbers")
    return torch.as_tensor(factor)
