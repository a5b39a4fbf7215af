"""The papers' filters, on float32 RGB from 0 to 1. Borders are mirrored."""

import cv2
import numpy as np

from fedleaf_common.arrays import Flags, Floats, Pixels

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def to_floats(pixels: Pixels) -> Floats:
    """The pixels as values from 0 to 1."""
    return pixels.astype(np.float32) / 255


def to_pixels(image: Floats) -> Pixels:
    """The values, clipped to 0 and 1, as uint8."""
    return np.asarray(np.rint(255 * image.clip(0, 1)), np.uint8)


def luma(image: Floats) -> Floats:
    """Each pixel's brightness."""
    return np.asarray(image @ _LUMA)


def median(image: Floats, window: int) -> Floats:
    """The median of each pixel's window, channel by channel."""
    margin = window // 2
    padded = np.pad(to_pixels(image), ((margin, margin), (margin, margin), (0, 0)), "reflect")
    return to_floats(np.asarray(cv2.medianBlur(padded, window)[margin:-margin, margin:-margin], np.uint8))


def bilateral(image: Floats, window: int, space: float, colour: float) -> Floats:
    """A bilateral filter of each channel by itself, over OpenCV's round window."""
    channels = [cv2.bilateralFilter(np.ascontiguousarray(c), window, colour, space) for c in image.transpose(2, 0, 1)]
    return np.asarray(np.stack(channels, -1), np.float32)


def wiener(image: Floats, window: int) -> Floats:
    """A Wiener filter that takes each channel's mean local variance for that of its noise."""
    mean, variance = _local_moments(image, window)
    gain = np.maximum(variance - variance.mean((0, 1)), 0) / np.maximum(variance, 1e-12)
    return np.asarray(mean + gain * (image - mean))


def clahe(image: Floats, space: str, clip: float, tiles: int) -> Floats:
    """Equalise Y and keep I and Q, or equalise intensity and keep hue and saturation."""
    brightness = luma(image) if space == "yiq" else image.mean(-1)
    equalised = to_floats(np.asarray(cv2.createCLAHE(clip, (tiles, tiles)).apply(to_pixels(brightness)), np.uint8))
    if space == "yiq":
        return np.asarray((image + (equalised - brightness)[..., None]).clip(0, 1))
    return np.asarray((image * (equalised / np.maximum(brightness, 1e-6))[..., None]).clip(0, 1))


def decorrelate(image: Floats) -> Floats:
    """Make the channels uncorrelated, each with its own mean and deviation as before."""
    points = image.reshape(-1, 3).astype(float)
    mean = points.mean(0)
    covariance = np.cov(points.T, bias=True)
    variances, axes = np.linalg.eigh(covariance)
    stretch = np.sqrt(np.diag(covariance))[:, None] * (axes / np.sqrt(np.maximum(variances, 1e-4))) @ axes.T
    return np.asarray((mean + (points - mean) @ stretch.T).clip(0, 1).reshape(image.shape), np.float32)


def above_local_threshold(grey: Floats, window: int, deviations: float) -> Flags:
    """The pixels above Niblack's threshold. The margin keeps rounding from speckling a flat area."""
    mean, variance = _local_moments(grey, window)
    return np.asarray(grey >= mean + deviations * np.sqrt(variance) - 1e-6)


def _local_moments(image: Floats, window: int) -> tuple[Floats, Floats]:
    values = np.ascontiguousarray(image, float)
    mean, square = (np.asarray(cv2.blur(power, (window, window)), float) for power in (values, values**2))
    return mean.astype(np.float32), np.maximum(square - mean**2, 0).astype(np.float32)
