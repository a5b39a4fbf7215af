"""Segmentations as pictures."""

import cv2
import numpy as np
from PIL import Image

from fedleaf_client.pictures.segmentation import BACKGROUND, LESION, Segmentation
from fedleaf_common.arrays import Pixels

_PALETTE = [0, 0, 0, 40, 160, 70, 230, 40, 40]
_OUTLINE = (255, 0, 200)


def mask_of(segmentation: Segmentation) -> Image.Image:
    mask = Image.fromarray(segmentation.labels)
    mask.putpalette(_PALETTE)
    return mask


def overlay(pixels: Pixels, segmentation: Segmentation) -> Image.Image:
    """The background is dimmed and lesions are outlined, so that what was marked can still be seen."""
    shown = np.where(segmentation.labels[..., None] == BACKGROUND, pixels // 4, pixels)
    outlines, _ = cv2.findContours(
        (segmentation.labels == LESION).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
    )
    return Image.fromarray(cv2.drawContours(shown, outlines, -1, _OUTLINE, max(1, max(pixels.shape) // 400)))
