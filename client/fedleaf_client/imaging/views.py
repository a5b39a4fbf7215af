"""The views of a photo that the trunks see: the plain one, and a few augmented ones that depend only on the seed."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import albumentations
import cv2
import numpy as np

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.decoding.decode import to_input
from fedleaf_client.imaging.gloar import Gloar
from fedleaf_client.imaging.oversampling import Blend
from fedleaf_client.imaging.preparation import prepare
from fedleaf_common.arrays import Pixels
from fedleaf_common.config.preprocessing import Preparation
from fedleaf_common.config.recipe import Augmentation
from fedleaf_common.seeds import derive_seed

PLAIN = 0


class ViewTransform:
    """One recipe's way of showing photos to its `backbones`."""

    def __init__(
        self, preparation: Preparation, augmentation: Augmentation, seed: int, backbones: Sequence[str]
    ) -> None:
        self.preparation, self.backbones, self._seed = preparation, tuple(backbones), seed
        self._crops = augmentation.kind == "crop"
        self._augment = albumentations.Compose(_transforms(augmentation, preparation.size))
        self._digests = preparation.digest, hashlib.sha256(f"{preparation} {augmentation} {seed}".encode()).hexdigest()

    def key(self, number: int) -> str:
        """Names all that decides a view's pixels, beside its photo."""
        return f"{self._digests[number != PLAIN][:16]}-{number}"

    def pixels(self, photo: Photo, number: int) -> Pixels:
        size = self.preparation.size
        if number != PLAIN and self._crops and not self.preparation.stages and not isinstance(photo, Blend):
            # Crop from a square, as the plain view is one: a wide photo's crops would otherwise all be its centre.
            picture = photo.open(size)
            pixels = to_input(picture, min(max(*picture.size, size), round(1.3 * size)))
        else:
            pixels = self._prepared(photo)
        if number == PLAIN:
            return pixels
        self._augment.set_random_seed(derive_seed(self._seed, photo.digest, number) % 2**32)
        return np.asarray(self._augment(image=pixels)["image"])

    def _prepared(self, photo: Photo) -> Pixels:
        if not isinstance(photo, Blend):
            return prepare(photo.open(self.preparation.size), self.preparation)
        first, second = (self._prepared(end).astype(np.float32) for end in photo.ends)
        return np.asarray(np.rint(first + photo.share * (second - first)), np.uint8)


class View(NamedTuple):
    """An `exact` view is computed in float32 throughout, as the exported model will compute it."""

    transform: ViewTransform
    photo: Photo
    number: int = PLAIN
    exact: bool = False


def _transforms(augmentation: Augmentation, size: int) -> list[Any]:
    if augmentation.kind == "gloar":
        return [Gloar()]
    crop = albumentations.RandomResizedCrop((size, size), scale=(augmentation.min_area, 1))
    if augmentation.kind == "crop":
        light = albumentations.RandomBrightnessContrast(augmentation.brightness, augmentation.contrast, p=0.8)
        return [crop, albumentations.D4(p=1), light]
    flips = [albumentations.HorizontalFlip(), albumentations.VerticalFlip()]
    affine = albumentations.Affine(
        scale=(1 - augmentation.zoom, 1 + augmentation.zoom),
        translate_percent=(-augmentation.shift, augmentation.shift),
        rotate=(-augmentation.rotate, augmentation.rotate),
        shear=(-augmentation.shear, augmentation.shear),
        border_mode=cv2.BORDER_REPLICATE,
        p=1,
    )
    return [
        *flips[: ("none", "horizontal", "both").index(augmentation.flips)],
        affine,
        *[crop][: augmentation.min_area < 1],
    ]
