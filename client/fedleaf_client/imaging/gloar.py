"""GLOAR, the jute paper's augmentation (doi:10.3390/info16080638). It gives ranges but no formulas: those are ours."""

from typing import Any

import albumentations
import cv2
import numpy as np
from scipy.stats import entropy

from fedleaf_client.imaging import filters
from fedleaf_common.arrays import Floats, Pixels


class Gloar(albumentations.ImageOnlyTransform):  # type: ignore[misc]
    """Geometric localised occlusion and adaptive rescaling, for uint8 RGB."""

    def __init__(self, p: float = 1.0) -> None:
        super().__init__(p=p)

    def get_params(self) -> dict[str, int]:
        """The seed of one photo's changes."""
        return {"seed": int(self.random_generator.integers(2**63))}

    def apply(self, img: Pixels, seed: int, **params: Any) -> Pixels:
        """The photo after warping, disturbing some patches, and recolouring."""
        alpha = strength(img)
        rng = np.random.default_rng(seed)
        image = _warped(filters.to_floats(img), alpha, rng)
        for _ in range(1 + int(4 * alpha)):
            _disturb_patch(image, rng)
        return filters.to_pixels(_recoloured(image, alpha, rng))


def strength(pixels: Pixels) -> float:
    """How much to alter a photo, from 0.1 to 1. A well-exposed, detailed one is altered most."""
    grey = filters.luma(filters.to_floats(pixels))
    bits = entropy(np.bincount(filters.to_pixels(grey).ravel(), minlength=256), base=2)
    return float(np.clip(0.5 * bits / 8 + 0.5 * (1 - abs(2 * grey.mean() - 1)), 0.1, 1))


def _warped(image: Floats, alpha: float, rng: np.random.Generator) -> Floats:
    sides = np.array(image.shape[1::-1])
    turn, scale, shear, *shift = alpha * rng.uniform(-1, 1, 5) * (30, 0.2, 15, 0.15, 0.15)
    linear = cv2.getRotationMatrix2D((0, 0), turn, 1 + scale)[:, :2] @ [[1, np.tan(np.radians(shear))], [0, 1]]
    matrix = np.eye(3)
    matrix[:2] = np.column_stack([linear, sides / 2 - linear @ sides / 2 + sides * shift])
    if rng.random() < alpha:
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * sides
        moved = corners + rng.uniform(-0.1, 0.1, (4, 2)) * sides
        matrix = cv2.getPerspectiveTransform(corners.astype(np.float32), moved.astype(np.float32)) @ matrix
    return np.asarray(
        cv2.warpPerspective(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE), np.float32
    )


def _disturb_patch(image: Floats, rng: np.random.Generator) -> None:
    side = max(2, round(rng.uniform(0.08, 0.15) * min(image.shape[:2])))
    top, left = (rng.integers(length - side + 1) for length in image.shape[:2])
    patch = image[top : top + side, left : left + side]
    match int(rng.integers(3)):
        case 0:
            turn = cv2.getRotationMatrix2D((side / 2, side / 2), rng.uniform(-15, 15), 1)
            patch[:] = cv2.warpAffine(patch, turn, (side, side), borderMode=cv2.BORDER_REPLICATE)
        case 1:
            patch[:] = rng.permutation(patch.reshape(-1, 3)).reshape(patch.shape)
        case _:
            patch[:] = cv2.GaussianBlur(patch, (0, 0), 1.5)


def _recoloured(image: Floats, alpha: float, rng: np.random.Generator) -> Floats:
    image = image * (1 + 0.2 * alpha * rng.uniform(-1, 1))
    image = image.mean() + (image - image.mean()) * (1 + 0.3 * alpha * rng.uniform(-1, 1))
    hsv = np.asarray(cv2.cvtColor(image.clip(0, 1).astype(np.float32), cv2.COLOR_RGB2HSV), np.float32)
    hsv[..., 0] = (hsv[..., 0] + rng.uniform(-10, 10)) % 360
    hsv[..., 1] = (hsv[..., 1] * rng.uniform(0.9, 1.1)).clip(0, 1)
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), np.float32)
