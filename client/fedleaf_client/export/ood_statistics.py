"""How unlike a lab's photos a picture is: a Mahalanobis distance in each backbone's pooled features.

Only a mean, a spread and a few directions are kept, each of them shared by many photos.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedleaf_common.arrays import Flags, Floats, Integers

MIN_PHOTOS = 8
_PHOTOS_PER_AXIS = 8
_MAX_AXES = 48
_MAX_LEVERAGE = 0.5
_STRAY = 4
_FOLDS = 5
_ACCEPTED = 0.95
_ACCEPTED_UNSEEN = 0.9
_WIDEST_UNSEEN = 2


class LowRankGaussian(NamedTuple):
    """One backbone's features. Along the `axes`, distance is shrunk by as much as the photos vary more there."""

    mean: Any
    scale: Any
    axes: Any
    shrink: Any


@dataclass(frozen=True)
class OodStatistics:
    """How a lab's photos lie in each backbone's features.

    `limit` is the distance that its own photos rarely pass, and `unseen_limit` that for a class with no photos here.
    """

    clouds: tuple[LowRankGaussian, ...]
    limit: float
    unseen_limit: float


def distance(clouds: Sequence[LowRankGaussian], signatures: Sequence[Any], xp: Any = np) -> Any:
    """For each photo, the geometric mean over the backbones of its squared distance."""
    logs = []
    for cloud, signature in zip(clouds, signatures, strict=True):
        centred = (signature - cloud.mean) / cloud.scale
        logs.append(xp.log(((centred - ((centred @ cloud.axes.T) * cloud.shrink) @ cloud.axes) ** 2).mean(-1) + 1e-9))
    return xp.exp(sum(logs) / len(logs))


def fit(signatures: Sequence[Floats], labels: Integers, groups: Integers) -> OodStatistics | None:
    """The statistics of a lab's photos, or None if they are too few.

    Each limit comes from photos that were left out: by group, and by whole class.
    """
    count = len(labels)
    if count < MIN_PHOTOS:
        return None

    def left_out(parts: Integers, least: int) -> list[float]:
        """Each photo's distance from the other parts, if those have enough photos to tell."""
        distances: list[float] = []
        for part in np.unique(parts):
            out = parts == part
            if (~out).sum() >= least:
                distances.extend(distance(_clouds(signatures, ~out), [signature[out] for signature in signatures]))
        return distances

    folds = (groups if len(np.unique(groups)) >= _FOLDS else np.arange(count)) % _FOLDS
    limit = float(np.quantile(left_out(folds, MIN_PHOTOS // 2), _ACCEPTED))
    by_class = left_out(np.unique(labels, return_inverse=True)[1] % _FOLDS, MIN_PHOTOS) or [limit]
    unseen = np.clip(np.quantile(by_class, _ACCEPTED_UNSEEN), limit, _WIDEST_UNSEEN * limit)
    return OodStatistics(_clouds(signatures, np.ones(count, bool)), limit, float(unseen))


def _clouds(signatures: Sequence[Floats], rows: Flags) -> tuple[LowRankGaussian, ...]:
    return tuple(_cloud(signature[rows].astype(float)) for signature in signatures)


def _cloud(points: Floats) -> LowRankGaussian:
    """The Gaussian of some points. A stray one is left out, and so is any axis that rests mostly on one photo."""
    remoteness = (((points - np.median(points, 0)) / _spread(points)) ** 2).mean(1)
    points = points[remoteness <= _STRAY * np.median(remoteness)]
    mean = points.mean(0)
    spread = _spread(points)
    scaled = (points - mean) / spread
    squares, weights = np.linalg.eigh(scaled @ scaled.T)  # Photos are fewer than features, so this beats an SVD.
    lengths = np.sqrt(squares[::-1].clip(min=0))
    weights = weights[:, ::-1]
    leading = np.arange(len(lengths)) < min(_MAX_AXES, len(points) // _PHOTOS_PER_AXIS, points.shape[1] // 2)
    kept = leading & ((weights**2).max(0) <= _MAX_LEVERAGE)
    variances = lengths**2 / len(points) + 1e-9
    rest = variances[~kept].sum() / (points.shape[1] - kept.sum())
    # An axis of zeros changes nothing, and spares the graph an empty matrix.
    shrink = np.append(1 - np.sqrt(rest / variances[kept]), 0)
    axes = np.pad((weights[:, kept] / (lengths[kept] + 1e-9)).T @ scaled, ((0, 1), (0, 0)))
    return LowRankGaussian(*(part.astype(np.float32) for part in (mean, spread * np.sqrt(rest), axes, shrink)))


def _spread(points: Floats) -> Floats:
    variances = points.var(0)
    return np.asarray(np.sqrt(variances + 0.1 * variances.mean() + 1e-12))
