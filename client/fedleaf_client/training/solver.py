"""A lab's work on a solved member: exact steps of least squares on cached features, with no backward pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.imaging.views import View, ViewTransform
from fedleaf_client.models import solved
from fedleaf_client.models.solved import Remoteness, SolvedModel
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_client.training.least_squares import BLOCK, LeastSquares
from fedleaf_common import moments, schedule
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.seeds import derive_seed

_OWN_RIDGE = 0.3
_FINISHING_STEPS = 7
"""A finish is as short as one of so many steps, if the weights hold the lab's work already."""
_RIDGE_PER_PHOTO = 0.001
_ALONE_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0)
_FAMILIARITY_RIDGE = 4.0
"""A lower one declines no better, and lets the layer's error tell nearly every training photo from others."""
_FAMILIARITY_PHOTOS = 100
"""Beyond so many photos that ridge grows with them, or a large lab would teach the layer to imitate on any picture."""
_FEWEST_STEPS = 0.5
_JITTER = 0.2
_SURVEYED_SHARE = 2 / 3


class Fit(NamedTuple):
    """A change to a solved member's offset, and the mean cross-entropy of the training photos before it."""

    change: Floats
    loss: float


class _Problem(NamedTuple):
    """The least squares of both layers, from one offset."""

    projection: LeastSquares
    familiarity: LeastSquares
    loss: float


@dataclass(frozen=True)
class Solver:
    """One lab's solving of the member `name`, whose targets are `anchors`: a row for each of the lab's classes.

    `photos` are those that it trains on, and `validation` those that it only scores.
    """

    extractor: FeatureExtractor
    name: str
    transform: ViewTransform
    dataset: Dataset
    photos: Sequence[Photo]
    validation: Sequence[Photo]
    anchors: Floats

    @property
    def crops(self) -> list[str]:
        """The crops of the lab's classes."""
        return sorted({leaf_class.crop for leaf_class in self.dataset.classes})

    @cached_property
    def _samples(self) -> list[View]:
        """What the member is solved on: the plain view of each photo, then each further view of them all."""
        numbers = range(self.extractor.backbones[self.name].member.views)
        return [View(self.transform, photo, number) for number in numbers for photo in self.photos]

    def crop_indexes(self, labels: Sequence[int]) -> list[int]:
        """For each of some classes, the place of its crop in `crops`."""
        places = {crop: place for place, crop in enumerate(self.crops)}
        return [places[self.dataset.classes[label].crop] for label in labels]

    def survey(self, number: int, weight: int) -> Integers:
        """The lab's term in the sum of moments. It rests on a secret draw of photos, so no two sums cancel exactly."""
        drawn = self._secret_rng("survey", number).permutation(len(self.photos))
        count = min(round(_SURVEYED_SHARE * len(drawn)), BLOCK)
        return self._moments([self.photos[place] for place in drawn[:count]], weight)

    def round(self, offset: Floats, round_number: int, share: float) -> Fit:
        """One proximal step from an offset, for a lab that has this `share` in the mean over labs.

        The step's ridge is such that all the run's rounds amount to the member's `ridge`, however many labs and rounds
        there are. Each photo counts secretly a little more or less than once, so the server never gets the same change
        twice, to cancel between two sums.
        """
        weights = self._secret_rng("round", round_number).uniform(1 - _JITTER, 1 + _JITTER, len(self.photos))
        problem = self._problem(offset, np.resize(weights, len(self._samples)))
        steps = share * schedule.solved_steps(self.extractor.plan.rounds)
        ridge = max(steps * self.extractor.backbones[self.name].member.ridge, self._ridge_for_size)
        return Fit(self._change(problem, ridge, steps), problem.loss)

    def finished(self, offset: Floats, *, holds_own_work: bool) -> Floats:
        """An offset after one step by the lab itself. The step is a short one if the offset knows these photos."""
        steps = _FINISHING_STEPS if holds_own_work else 1
        return offset + self._change(self._problem(offset), max(steps * _OWN_RIDGE, self._ridge_for_size), steps)

    def alone(self) -> Floats:
        """The offset that the lab reaches by itself: with its own moments, and the ridge that suits it best."""
        start = self._own_start()
        problem = self._problem(start)
        return start + self._change(problem, self._best_ridge(start, problem))

    def left_out_remoteness(self, start: Floats | None, columns: Sequence[int]) -> Floats | None:
        """The remoteness that each training photo would have, had it been left out of `finished` from `start`.

        Without a start, that is for `alone`. A large lab gets None, and has validation photos enough.
        """
        own_start = self._own_start() if start is None else start
        problem = self._problem(own_start)
        ridge = self._best_ridge(own_start, problem) if start is None else max(_OWN_RIDGE, self._ridge_for_size)
        errors = problem.familiarity.left_out(self._familiarity_ridge, self._groups)
        residuals = problem.projection.left_out(ridge, self._groups)
        if errors is None or residuals is None:
            return None
        head = residuals.new_tensor(solved.head_for(self.anchors)[columns] / solved.SHARPNESS)
        plain = slice(len(self.photos))
        scores = (self._targets(self.photos) - residuals[plain]) @ head.T
        return solved.remoteness_of(errors[plain], scores).cpu().numpy()

    def remoteness(self, offset: Floats, photos: Sequence[Photo], columns: Sequence[int]) -> Floats:
        """How remote photos are from their own crops, for a model that can answer the classes in `columns`."""
        if not photos:
            return np.zeros(0)
        with self.extractor.backbones[self.name].using(offset) as model:
            assert isinstance(model, SolvedModel)
            measure = Remoteness(model, self.crops, solved.head_for(self.anchors)[columns])
            by_crop = self.extractor.mapped(self.name, self._views(photos), measure)
        return by_crop[np.arange(len(photos)), self.crop_indexes([photo.label for photo in photos])]

    def _validation_error(self, offset: Floats) -> float:
        """The summed squared distance of the validation photos from their anchors."""
        if not self.validation:
            return 0.0
        projected = self.extractor.projected(self.name, offset, self._views(self.validation))
        return float(np.square(projected - self.anchors[[photo.label for photo in self.validation]]).sum())

    @property
    def _ridge_for_size(self) -> float:
        """The least ridge of a step. With less, a large lab would fit every wrong label."""
        return _RIDGE_PER_PHOTO * len(self.photos)

    @property
    def _familiarity_ridge(self) -> float:
        return _FAMILIARITY_RIDGE * max(1, len(self.photos) / _FAMILIARITY_PHOTOS)

    @property
    def _groups(self) -> list[list[int]]:
        """The places of the samples that must be left out together: a photo's views, its copies, and its plot's."""
        places = defaultdict(list)
        for place, view in enumerate(self._samples):
            places[view.photo.group].append(place)
        return list(places.values())

    def _own_start(self) -> Floats:
        pin = self.extractor.backbones[self.name].pin
        start = np.zeros(pin.length, np.float32)
        sample = self.photos[:: -(-len(self.photos) // BLOCK)]
        start[pin.moments] = moments.standardisation(self._moments(sample, 1), 1)
        return start

    def _moments(self, photos: Sequence[Photo], weight: int) -> Integers:
        labels = np.array([photo.label for photo in photos])
        return moments.encode(self._features(photos).cpu().numpy(), labels, weight)

    def _best_ridge(self, start: Floats, problem: _Problem) -> float:
        """The ridge with the least error: on each training photo left out in turn, or on a large lab's validation."""

        def error(ridge: float) -> float:
            residuals = problem.projection.left_out(ridge, self._groups)
            if residuals is None:
                return self._validation_error(start + self._change(problem, ridge))
            return float(residuals[: len(self.photos)].square().sum())

        return min(_ALONE_RIDGES, key=error)

    def _change(self, problem: _Problem, ridge: float, steps: float = 1) -> Floats:
        """The change to the offset, as one of so many `steps` that the lab's photos get."""
        familiarity = problem.familiarity.change(self._familiarity_ridge * max(steps, _FEWEST_STEPS))
        solution = torch.cat([problem.projection.change(ridge), familiarity])
        return np.pad(solution.cpu().numpy(), (self.extractor.backbones[self.name].pin.moments.stop, 0))

    @torch.no_grad()
    def _problem(self, offset: Floats, weights: Floats | None = None) -> _Problem:
        # A photo's views are much alike, so together they count for less than as many photos.
        weight = self.extractor.backbones[self.name].member.views ** -0.5
        projection = LeastSquares(weight)
        familiarity = LeastSquares(weight)
        loss = 0.0
        with self.extractor.backbones[self.name].using(offset) as model:
            assert isinstance(model, SolvedModel)
            matrices = solved.crop_matrices(self.crops, model.familiarity.weight.T)
            head = matrices.new_tensor(solved.head_for(self.anchors))
            for block in self._blocks():
                photos = [view.photo for view in self._samples[block]]
                labels = [photo.label for photo in photos]
                counts = 1 if weights is None else head.new_tensor(weights[block])[:, None]
                features = self.extractor.features(self.name, self._samples[block])
                embedding = model.embed(features)
                projected = model.from_embedding(embedding)
                projection.add(embedding, counts * (self._targets(photos) - projected))
                deepest = model.standardise.deepest(features)
                imitated = (deepest @ matrices)[self.crop_indexes(labels), range(len(photos))]
                familiarity.add(deepest, counts * (imitated - model.familiarity(deepest)))
                loss -= float((projected @ head.T).log_softmax(1)[range(len(photos)), labels].sum())
        return _Problem(projection, familiarity, loss / len(self._samples))

    def _blocks(self) -> Iterator[slice]:
        return (slice(start, start + BLOCK) for start in range(0, len(self._samples), BLOCK))

    def _targets(self, photos: Sequence[Photo]) -> Tensor:
        return torch.tensor(self.anchors[[photo.label for photo in photos]], device=self.extractor.hardware.device)

    def _views(self, photos: Sequence[Photo]) -> list[View]:
        return [View(self.transform, photo) for photo in photos]

    def _features(self, photos: Sequence[Photo]) -> Tensor:
        return self.extractor.features(self.name, self._views(photos))

    def _secret_rng(self, *purpose: str | int) -> np.random.Generator:
        """A generator that only this lab can seed, since its photos are the secret. A run stays repeatable."""
        secret = "".join(photo.digest for photo in self.photos)
        return np.random.default_rng(derive_seed(self.extractor.plan.seed, secret, *purpose))
