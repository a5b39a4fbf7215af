"""The views of a photo that the trunks see: the plain one, and a few augmented ones that depend only on the seed."""

from typing import NamedTuple

import albumentations
import numpy as np

from fedleaf_client.photos.collection import Photo
from fedleaf_client.photos.decode import to_input
from fedleaf_common.arrays import Pixels
from fedleaf_common.config import Augmentation
from fedleaf_common.seeds import derive_seed

PLAIN = 0


class View(NamedTuple):
    """An `exact` view is computed in float32 throughout, as the exported model will compute it."""

    photo: Photo
    number: int
    exact: bool = False


class Viewer:
    def __init__(self, augmentation: Augmentation, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._augment = albumentations.Compose(
            [
                albumentations.RandomResizedCrop((size, size), scale=(augmentation.min_area, 1)),
                albumentations.D4(p=1),
                albumentations.RandomBrightnessContrast(augmentation.brightness, augmentation.contrast, p=0.8),
            ]
        )

    def pixels(self, view: View) -> Pixels:
        picture = view.photo.open(self._size)
        if view.number == PLAIN:
            return to_input(picture, self._size)
        # Crop from a square, as the plain view is one: a wide photo's crops would otherwise all be its centre.
        side = min(max(*picture.size, self._size), round(1.3 * self._size))
        self._augment.set_random_seed(derive_seed(self._seed, view.photo.digest, view.number) % 2**32)
        return np.asarray(self._augment(image=to_input(picture, side))["image"])
