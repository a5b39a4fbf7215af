"""AHKM-FCM: K-means with an elbow choice, refined by fuzzy C-means (doi:10.1038/s41598-025-93225-9).

The elbow on the logarithm of the error, its floor of three clusters and the stopping rule are our reading.
"""

import cv2
import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.config.preprocessing import Clustering

_MAX_CLUSTERS = 6
_MIN_CLUSTERS = 3
_REFERENCE_PIXELS = 256**2


def hybrid_centres(points: Floats, settings: Clustering) -> Floats:
    """Cluster centres for points shaped (count, channels). The same points always give the same centres."""
    most = min(_MAX_CLUSTERS, len(np.unique(points, axis=0)))
    fits = [k_means(points, k, settings.attempts) for k in range(1, most + 1)]
    chosen = min(max(elbow([error for error, _ in fits]), _MIN_CLUSTERS), most)
    return fuzzy_c_means(points, fits[chosen - 1][1], settings)


def k_means(points: Floats, k: int, attempts: int) -> tuple[float, Floats]:
    """The squared error and the centres of the best of several starts."""
    if k == 1:
        return float(points.var(0).sum() * len(points)), points.mean(0, keepdims=True)
    cv2.setRNGSeed(0)
    stop = (cv2.TERM_CRITERIA_EPS + cv2.TERM_CRITERIA_MAX_ITER, 10, 0.3)
    labels = np.zeros((len(points), 1), np.int32)
    error, _, centres = cv2.kmeans(points.astype(np.float32), k, labels, stop, attempts, cv2.KMEANS_PP_CENTERS)
    return error, np.asarray(centres, np.float32)


def elbow(errors: list[float]) -> int:
    """The number of clusters, from 1, whose error lies furthest below the chord."""
    curve = np.log(np.array(errors) + 1e-12)
    return int((np.linspace(curve[0], curve[-1], len(curve)) - curve).argmax()) + 1


def fuzzy_c_means(points: Floats, centres: Floats, settings: Clustering) -> Floats:
    """The centres after fuzzy C-means, which starts from those given."""
    before = memberships(points, centres, settings.fuzzifier)
    for _ in range(settings.iterations):
        weights = before**settings.fuzzifier
        centres = weights @ points / weights.sum(1, keepdims=True)
        after = memberships(points, centres, settings.fuzzifier)
        if np.linalg.norm(after - before) * np.sqrt(_REFERENCE_PIXELS / len(points)) <= settings.epsilon:
            break
        before = after
    return centres.astype(np.float32)


def memberships(points: Floats, centres: Floats, fuzzifier: float) -> Floats:
    """How far each point belongs to each cluster, shaped (clusters, points). Each column sums to 1."""
    distances = np.maximum(((points[None].astype(float) - centres[:, None]) ** 2).sum(-1), 1e-12)
    closeness = distances ** (-1 / (fuzzifier - 1))
    return np.asarray(closeness / closeness.sum(0))


def nearest(points: Floats, centres: Floats) -> Integers:
    """Each point's cluster. The nearest centre is also the one of highest membership."""
    return np.asarray((points @ (-2 * centres.T) + (centres**2).sum(1)).argmin(-1))


def fidelity_cost(points: Floats, settings: Clustering) -> float:
    """1/(variance + correlation) between points and their centres, as we read the paper. The best value is 0.5."""
    centres = hybrid_centres(points, settings)
    original, clustered = (values - values.mean(0) for values in (points, centres[nearest(points, centres)]))
    spread = float((original**2).sum())
    kept = float((clustered**2).sum())
    if not spread or not kept:
        return 0.5 if not spread else 1e6
    return float(1 / max(min(kept / spread, 1) + float((original * clustered).sum()) / np.sqrt(spread * kept), 1e-6))
