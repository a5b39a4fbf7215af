"""The views of a photo that the trunks see: the plain one, and a few augmented ones that depend only on the seed."""

import hashlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import albumentations
import cv2
import numpy as np

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.decoding.decode import to_input
from fedleaf_client.imaging import custom_stages
from fedleaf_client.imaging.gloar import Gloar
from fedleaf_client.imaging.oversampling import Blend
from fedleaf_client.imaging.preparation import prepare
from fedleaf_common.arrays import Pixels
from fedleaf_common.config.preprocessing import Preparation
from fedleaf_common.config.recipe import Augmentation
from fedleaf_common.seeds import derive_seed

PLAIN = 0


class ViewTransform:
    """One recipe's way of showing photos to its `backbones`. Those in `solved_views` see only so many views."""

    def __init__(
        self,
        preparation: Preparation,
        augmentation: Augmentation,
        seed: int,
        backbones: Sequence[str],
        solved_views: Mapping[str, int] = MappingProxyType({}),
    ) -> None:
        self.preparation = preparation
        self.backbones = tuple(backbones)
        self._solved_views = dict(solved_views)
        self._seed = seed
        self._crops_first = augmentation.kind == "crop" and not preparation.stages
        self._augment = albumentations.Compose(_transforms(augmentation, preparation.size))
        self._plain_key = _short_digest(preparation.digest, *custom_stages.cache_tokens(preparation))
        self._augmented_key = _short_digest(self._plain_key, augmentation.digest, str(seed))

    def seen_by(self, view: "View") -> list[str]:
        """The backbones that see a view. A solved one sees no blend of two photos, and no tile of one."""
        is_whole = type(view.photo) is Photo
        solved = self._solved_views
        return [name for name in self.backbones if name not in solved or (is_whole and view.number < solved[name])]

    def key(self, view_number: int) -> str:
        """A name for all that decides a view's pixels, beside its photo."""
        return f"{self._plain_key if view_number == PLAIN else self._augmented_key}-{view_number}"

    def pixels(self, photo: Photo, view_number: int) -> Pixels:
        """One view of a photo, as a square of the preparation's size."""
        if view_number == PLAIN:
            return self._prepared(photo)
        if self._crops_first and not isinstance(photo, Blend):
            # Crop from a square, as the plain view is one: a wide photo's crops would otherwise all be its centre.
            size = self.preparation.size
            picture = photo.open(size)
            pixels = to_input(picture, min(max(*picture.size, size), round(1.3 * size)))
        else:
            pixels = self._prepared(photo)
        self._augment.set_random_seed(derive_seed(self._seed, photo.digest, view_number) % 2**32)
        return np.asarray(self._augment(image=pixels)["image"])

    def _prepared(self, photo: Photo) -> Pixels:
        if not isinstance(photo, Blend):
            return prepare(photo.open(self.preparation.size), self.preparation)
        first, second = (self._prepared(end).astype(np.float32) for end in photo.ends)
        return np.asarray(np.rint(first + photo.share * (second - first)), np.uint8)


class View(NamedTuple):
    """One view of one photo. An `exact` one is computed in float32 throughout, as the exported model will be."""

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
        return [crop, albumentations.D4(p=1), light, *_colour_changes(augmentation.colour)]
    affine = albumentations.Affine(
        scale=(1 - augmentation.zoom, 1 + augmentation.zoom),
        translate_percent=(-augmentation.shift, augmentation.shift),
        rotate=(-augmentation.rotate, augmentation.rotate),
        shear=(-augmentation.shear, augmentation.shear),
        border_mode=cv2.BORDER_REPLICATE,
        p=1,
    )
    transforms: list[Any] = []
    if augmentation.flips != "none":
        transforms.append(albumentations.HorizontalFlip())
    if augmentation.flips == "both":
        transforms.append(albumentations.VerticalFlip())
    transforms.append(affine)
    if augmentation.min_area < 1:
        transforms.append(crop)
    return transforms


def _colour_changes(strength: float) -> list[Any]:
    """Another camera's colours. At a strength of 0.4, hue moves by up to 18 degrees and each channel by up to 20."""
    if not strength:
        return []
    shift = (-50 * strength, 50 * strength)
    return [
        albumentations.ColorJitter((1, 1), (1, 1), (1 - strength, 1 + strength), (-strength / 8, strength / 8), p=1),
        albumentations.RGBShift(shift, shift, shift, p=1),
    ]


def _short_digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
