"""A recipe's preprocessing, the same in training, in the preview and in diagnosis."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from fedleaf_client.data.decoding.decode import to_input
from fedleaf_client.imaging import clustering, filters, segmentation
from fedleaf_common.arrays import Floats, Pixels
from fedleaf_common.config import preprocessing
from fedleaf_common.config.preprocessing import Clustering, LeafCrop, Preparation, Segment, Stage
from fedleaf_common.fusion import metaheuristics

if TYPE_CHECKING:
    from fedleaf_client.data.dataset import Photo

_TUNING_PHOTOS = 8
_TUNING_SIDE = 64
_MIN_KEPT = 0.1
_RANGES = {"attempts": (2, 10), "fuzzifier": (2, 20), "epsilon": (1, 10), "iterations": (10, 100)}


def prepare(picture: Image.Image, preparation: Preparation) -> Pixels:
    *_, (_, image) = after_each_stage(picture, preparation)
    return filters.to_pixels(image)


def after_each_stage(picture: Image.Image, preparation: Preparation) -> Iterator[tuple[str, Floats]]:
    """The square photo, then each stage's name and result."""
    image = filters.to_floats(to_input(picture, preparation.size))
    yield "photo", image
    for stage in preparation.stages:
        if isinstance(stage, LeafCrop):
            image = filters.to_floats(to_input(framed(picture, preparation), preparation.size))
        else:
            image = _apply(stage, image)
        yield stage.stage, image


def tuned_on(preparation: Preparation, photos: Sequence["Photo"], seed: int) -> Preparation:
    """With the settings that IRV-WSA finds on a few of these photos, for each segmentation that asks for it."""
    steps = list(preparation.stages)
    for index, stage in enumerate(steps):
        if isinstance(stage, Segment) and stage.tune and stage.method == "ahkm-fcm":
            before = Preparation(size=_TUNING_SIDE, stages=tuple(steps[:index]))
            pictures = (photo.open(_TUNING_SIDE) for photo in photos[:_TUNING_PHOTOS])
            found = _search([segmentation.chroma_sample(prepare(picture, before)) for picture in pictures], stage, seed)
            steps[index] = stage.model_copy(update=dict(found) | {"tune": 0})
    return Preparation(size=preparation.size, stages=tuple(steps))


def _search(samples: Sequence[Floats], stage: Segment, seed: int) -> Clustering:
    """The stage's own settings open the population, and win a tie."""
    low, high = np.array(list(_RANGES.values())).T

    def settings(point: Floats) -> Clustering:
        attempts, fuzzifier, epsilon, iterations = (low + point * (high - low)).tolist()
        return Clustering(attempts=round(attempts), fuzzifier=fuzzifier, epsilon=epsilon, iterations=round(iterations))

    def cost(point: Floats) -> float:
        return float(np.mean([clustering.fidelity_cost(sample, settings(point)) for sample in samples]))

    start = (np.array([[getattr(stage, name) for name in _RANGES]]) - low) / (high - low)
    return settings(metaheuristics.minimise(cost, "irv-wsa", start, stage.tune, seed)[0])


def framed(picture: Image.Image, preparation: Preparation) -> Image.Image:
    """The part of a photo that a preparation keeps."""
    margin = next((stage.margin for stage in preparation.stages if isinstance(stage, LeafCrop)), None)
    if margin is None or (leaf := segmentation.find_leaf(np.asarray(picture))) is None:
        return picture
    (top, left), (bottom, right) = np.argwhere(leaf).min(0), np.argwhere(leaf).max(0) + 1
    wide, tall = round(margin * (right - left)), round(margin * (bottom - top))
    return picture.crop(
        (max(left - wide, 0), max(top - tall, 0), min(right + wide, picture.width), min(bottom + tall, picture.height))
    )


def _apply(stage: Stage, image: Floats) -> Floats:
    match stage:
        case preprocessing.Median():
            return filters.median(image, stage.window)
        case preprocessing.Bilateral():
            return filters.bilateral(image, stage.window, stage.space, stage.colour)
        case preprocessing.Wiener():
            return filters.wiener(image, stage.window)
        case preprocessing.Clahe():
            return np.asarray(np.mean([filters.clahe(image, s, stage.clip, stage.tiles) for s in stage.spaces], 0))
        case preprocessing.Decorrelation():
            return filters.decorrelate(image)
        case preprocessing.Gamma():
            return np.asarray(image.clip(0, 1) ** stage.power)
        case preprocessing.AdaptiveThreshold():
            bright = filters.above_local_threshold(filters.luma(image), stage.window, stage.deviations)
            return np.where(bright[..., None], image, image * stage.keep)
        case preprocessing.Segment():
            leaf = segmentation.find_leaf(filters.to_pixels(image), stage.method, stage)
            return image if leaf is None or leaf.mean() < _MIN_KEPT else image * leaf[..., None]
    raise AssertionError("a crop works on the photo itself")
