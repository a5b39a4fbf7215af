"""Segmentations and heat maps as pictures."""

import math

import cv2
import numpy as np
from PIL import Image

from fedleaf_client.imaging.segmentation import BACKGROUND, LESION, Segmentation
from fedleaf_common.arrays import Floats, Pixels

_PALETTE = [0, 0, 0, 40, 160, 70, 230, 40, 40]
_OUTLINE = (255, 0, 200)
_HEAT_SIDE = 640


def mask_of(segmentation: Segmentation) -> Image.Image:
    """The labels as a picture with a palette: black background, green leaf and red lesions."""
    mask = Image.fromarray(segmentation.labels)
    mask.putpalette(_PALETTE)
    return mask


def overlay(pixels: Pixels, segmentation: Segmentation) -> Image.Image:
    """The photo with its background dimmed and its lesions outlined, so that what was marked can still be seen."""
    shown = np.where(segmentation.labels[..., None] == BACKGROUND, pixels // 4, pixels)
    outlines, _ = cv2.findContours(
        (segmentation.labels == LESION).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
    )
    return Image.fromarray(cv2.drawContours(shown, outlines, -1, _OUTLINE, max(1, max(pixels.shape) // 400)))


def heat_overlay(picture: Image.Image, heat: Floats) -> Image.Image:
    """The photo, dimmed but for what speaks for the answer, which is tinted in a colour that no leaf has."""
    zoom = min(2, _HEAT_SIDE / max(picture.size))
    shown = picture.resize((math.ceil(zoom * picture.width), math.ceil(zoom * picture.height)))
    smooth = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(shown.size, Image.Resampling.BICUBIC))
    share = (smooth / max(float(smooth.max()), 1e-9)).clip(0, 1)[..., None]
    lit = np.asarray(shown) * (0.45 + 0.55 * np.minimum(2 * share, 1))
    pixels = (lit + 0.22 * share * (np.array(_OUTLINE) - lit)).astype(np.uint8)
    outlines, _ = cv2.findContours((share[..., 0] > 0.5).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return Image.fromarray(cv2.drawContours(pixels, outlines, -1, (255, 255, 255), 1, cv2.LINE_AA))
