"""A recipe's preprocessing, the same in training, in the preview and in diagnosis."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, assert_never

import numpy as np
from PIL import Image

from fedleaf_client.data.decoding.decode import to_input
from fedleaf_client.imaging import clustering, custom_stages, filters, segmentation
from fedleaf_common.arrays import Floats, Pixels
from fedleaf_common.config import preprocessing
from fedleaf_common.config.preprocessing import Clustering, Custom, LeafCrop, Preparation, Segment, Stage
from fedleaf_common.fusion import metaheuristics

if TYPE_CHECKING:
    from fedleaf_client.data.dataset import Photo

_TUNING_PHOTOS = 8
_TUNING_SIDE = 64
_MIN_KEPT = 0.1
_RANGES = {"attempts": (2, 10), "fuzzifier": (2, 20), "epsilon": (1, 10), "iterations": (10, 100)}


def prepare(picture: Image.Image, preparation: Preparation) -> Pixels:
    """A network's input: the picture after its last stage."""
    if not preparation.stages:
        return to_input(picture, preparation.size).copy()  # Pillow's arrays cannot be written to.
    _, image = list(after_each_stage(picture, preparation))[-1]
    return filters.to_pixels(image)


def after_each_stage(picture: Image.Image, preparation: Preparation) -> Iterator[tuple[str, Floats]]:
    """The square photo, then each stage's name and result."""
    image = filters.to_floats(to_input(picture, preparation.size))
    yield "photo", image
    for stage in preparation.stages:
        image = _apply(stage, image, picture)
        name = stage.name if isinstance(stage, Custom) else stage.stage
        yield name, image


def framed(picture: Image.Image, preparation: Preparation) -> Image.Image:
    """The part of a photo that a preparation keeps."""
    for stage in preparation.stages:
        if isinstance(stage, LeafCrop):
            return _cropped_to_leaf(picture, stage.margin)
    return picture


def tuned_on(preparation: Preparation, photos: Sequence["Photo"], seed: int) -> Preparation:
    """The preparation, with the settings that IRV-WSA finds on a few photos for each segmentation that asks for it."""
    stages = list(preparation.stages)
    for index, stage in enumerate(stages):
        if isinstance(stage, Segment) and stage.tune and stage.method == "ahkm-fcm":
            before = Preparation(size=_TUNING_SIDE, stages=tuple(stages[:index]))
            pictures = (photo.open(_TUNING_SIDE) for photo in photos[:_TUNING_PHOTOS])
            found = _search([segmentation.chroma_sample(prepare(picture, before)) for picture in pictures], stage, seed)
            stages[index] = stage.model_copy(update=dict(found) | {"tune": 0})
    return Preparation(size=preparation.size, stages=tuple(stages))


def _apply(stage: Stage, image: Floats, picture: Image.Image) -> Floats:
    """The one table of what each stage does to `image`. A crop comes first, and works on the whole `picture`."""
    match stage:
        case preprocessing.LeafCrop():
            return filters.to_floats(to_input(_cropped_to_leaf(picture, stage.margin), len(image)))
        case preprocessing.Median():
            return filters.median(image, stage.window)
        case preprocessing.Bilateral():
            return filters.bilateral(image, stage.window, stage.space, stage.colour)
        case preprocessing.Wiener():
            return filters.wiener(image, stage.window)
        case preprocessing.Clahe():
            equalised = [filters.clahe(image, space, stage.clip, stage.tiles) for space in stage.spaces]
            return np.asarray(np.mean(equalised, 0))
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
        case preprocessing.Custom():
            return filters.to_floats(custom_stages.apply_stage(stage.name, filters.to_pixels(image)))
        case _:
            assert_never(stage)


def _cropped_to_leaf(picture: Image.Image, margin: float) -> Image.Image:
    leaf = segmentation.find_leaf(np.asarray(picture))
    if leaf is None:
        return picture
    places = np.argwhere(leaf)
    top, left = places.min(0)
    bottom, right = places.max(0) + 1
    wide = round(margin * (right - left))
    tall = round(margin * (bottom - top))
    return picture.crop(
        (max(left - wide, 0), max(top - tall, 0), min(right + wide, picture.width), min(bottom + tall, picture.height))
    )


def _search(samples: Sequence[Floats], stage: Segment, seed: int) -> Clustering:
    """The clustering settings that fit the samples best. The stage's own open the population, and win a tie."""
    low, high = np.array(list(_RANGES.values())).T

    def settings(point: Floats) -> Clustering:
        attempts, fuzzifier, epsilon, iterations = (low + point * (high - low)).tolist()
        return Clustering(attempts=round(attempts), fuzzifier=fuzzifier, epsilon=epsilon, iterations=round(iterations))

    def cost(point: Floats) -> float:
        return float(np.mean([clustering.fidelity_cost(sample, settings(point)) for sample in samples]))

    start = (np.array([[getattr(stage, name) for name in _RANGES]]) - low) / (high - low)
    best, _ = metaheuristics.minimise(cost, "irv-wsa", start, stage.tune, seed)
    return settings(best)
