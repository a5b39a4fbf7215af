"""Ridge regression that scores each photo as if it had been left out, for any number of photos."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from scipy import linalg

from fedleaf_common.arrays import Floats, Integers

RIDGE = 0.1
_BLOCK = 2048
_GROUPS_TOGETHER = 256


class Ridge:
    """A regression on some `rows` of the `points`. Rows with the same one of the `groups` are left out together.

    All that does not depend on the targets is worked out once, so that other targets cost little.
    """

    def __init__(self, points: Floats, rows: Integers, groups: Sequence[Hashable]) -> None:
        self._points = points
        self._rows = rows
        gram = RIDGE * np.eye(points.shape[1])
        for block in self._blocks():
            gram += block.T @ block
        inverse_factor, _ = linalg.lapack.dtrtri(np.linalg.cholesky(gram), lower=True)
        self._whitener = inverse_factor.T.astype(np.float32)
        leverages = [np.square(block @ self._whitener).sum(1) for block in self._blocks()]
        self._kept = 1 - np.concatenate([np.zeros(0), *leverages])
        places = defaultdict(list)
        for place, group in enumerate(groups):
            places[group].append(place)
        self._groups = [group for group in places.values() if len(group) > 1]
        self._corrections = list(self._corrections_of_groups())

    def scores(self, targets: Floats) -> Floats:
        """The scores of all the points, after a fit to a row of `targets` for each of the rows."""
        spread = np.zeros((len(self._points), targets.shape[1]), np.float32)
        np.add.at(spread, self._rows, targets)
        weights = self._whitener @ (self._whitener.T @ (self._points.T @ spread))
        return np.asarray(self._points @ weights)

    def left_out(self, targets: Floats) -> Floats:
        """The scores that each of the rows would get from a fit without its group."""
        residuals = targets - self.scores(targets)[self._rows]
        left = residuals / self._kept[:, None]
        for group, correction in zip(self._groups, self._corrections, strict=True):
            left[group] = correction @ residuals[group]
        return np.asarray(targets - left)

    def covariance(self, rows: Integers) -> Floats:
        """How far the fit leaves the scores of some points open, and how those move together."""
        whitened = self._points[rows] @ self._whitener
        return np.asarray(RIDGE * whitened @ whitened.T)

    def _blocks(self) -> Iterator[Floats]:
        return (self._points[self._rows[start : start + _BLOCK]] for start in range(0, len(self._rows), _BLOCK))

    def _corrections_of_groups(self) -> Iterator[Floats]:
        """For each group, the matrix that turns its residuals into those of a fit without it."""
        for start in range(0, len(self._groups), _GROUPS_TOGETHER):
            groups = self._groups[start : start + _GROUPS_TOGETHER]
            whitened = self._points[self._rows[np.concatenate(groups)]] @ self._whitener
            for own in np.split(whitened.astype(float), np.cumsum([len(group) for group in groups[:-1]], dtype=int)):
                yield np.linalg.inv(np.eye(len(own)) - own @ own.T)
