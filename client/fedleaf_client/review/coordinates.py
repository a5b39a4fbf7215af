"""Photos as points: a solved member's features, in a basis of bounded size."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import linalg

from fedleaf_client.data.dataset import Photo
from fedleaf_client.imaging.preparation import tuned_on
from fedleaf_client.imaging.views import View, ViewTransform
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_common.arrays import Floats
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Advance, Progress

LANDMARKS = 2048
"""The most photos whose features span the basis. Nothing is lost for a lab that has no more."""

_BLOCK = 256
_JITTER = 1e-3
_FLOOR = 1e-6
_RELATIVE_FLOOR = 1e-4
"""The least variance, as a share of the squared mean. A feature that varies less holds mostly rounding."""
_CONSTANT = 0.5
"""The coordinate that stands for the bias, beside others whose length together is 1."""


def recipe_for(given: str | None, own: str | None) -> Recipe:
    """The recipe to review with: the `given` one, or else the lab's `own` if it can serve, or else the default."""
    recipe = checked_recipe(given or own or "default")
    if any(member.solved for member in recipe.members):
        return recipe
    if given:
        raise FedleafError(f"The recipe {given} has no solved member, which a review needs. Give default or fast.")
    return checked_recipe("default")


class Locator:
    """A recipe's first solved member, which gives photos their coordinates. Training finds its features in `cache`."""

    def __init__(self, recipe: Recipe, settings: Settings, cache: Path, progress: Progress) -> None:
        member = next(member for member in recipe.members if member.solved)
        spec = EnsembleSpec(recipe.model_copy(update={"members": (member,)}))
        progress.note(f"Loading {', '.join(spec.own.backbones)}")
        (self._name,) = spec.backbones
        self._extractor = FeatureExtractor(spec, BackbonePool(settings, cache, progress))
        self._recipe = recipe
        self._progress = progress

    def locate(self, photos: Sequence[Photo]) -> Floats:
        """The `coordinates` of some photos."""
        extractor = self._extractor
        preparation = tuned_on(self._recipe.preparation, photos, extractor.plan.seed)
        transform = ViewTransform(preparation, self._recipe.augmentation, extractor.plan.seed, [self._name])
        views = [View(transform, photo) for photo in photos]
        uncached = extractor.uncached(views)
        with self._progress.bar("Looking at new photos", len(uncached)) as advance:
            extractor.prepare(uncached, advance)

        def features(rows: slice) -> Floats:
            return extractor.within_memory(lambda: extractor.features(self._name, views[rows]).float().cpu().numpy())

        with self._progress.bar("Comparing photos", len(photos)) as advance:
            return coordinates(features, len(photos), advance)


def coordinates(features: Callable[[slice], Floats], count: int, advance: Advance = lambda steps=1: None) -> Floats:
    """A row for each of `count` photos, such that rows have the dot products of the standardised `features`.

    The first photos are the landmarks, and the others are projected on their span. Time and memory thus grow linearly.
    """
    size = min(count, LANDMARKS)
    sample = np.concatenate([features(slice(start, min(start + _BLOCK, size))) for start in range(0, size, _BLOCK)])
    # Not by the spread within classes, as in training: that would rest on the labels that are to be judged.
    mean = sample.mean(0)
    deviation = np.sqrt(sample.var(0) + _RELATIVE_FLOOR * np.square(mean) + _FLOOR)

    def standardised(rows: Floats) -> Floats:
        if not np.isfinite(rows).all():
            raise FedleafError("A backbone gave features that are no numbers. Give other --weights or --device cpu.")
        scaled = (rows - mean) / deviation
        return np.asarray(scaled / (np.linalg.norm(scaled, axis=1, keepdims=True) + 1e-6), np.float32)

    landmarks = standardised(sample)
    factor = np.linalg.cholesky(landmarks @ landmarks.T + _JITTER * np.eye(size)).astype(np.float32)
    points = np.full((count, size + 1), _CONSTANT, np.float32)
    points[:size, :-1] = factor
    advance(size)
    for start in range(size, count, _BLOCK):
        rows = standardised(features(block := slice(start, start + _BLOCK)))
        points[block, :-1] = linalg.solve_triangular(factor, landmarks @ rows.T, lower=True, check_finite=False).T
        advance(len(rows))
    return points
