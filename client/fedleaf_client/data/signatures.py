"""What a photo looks like, in a few numbers: enough to find its copies, and to tell if it is dark, blurred or tiny."""

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from fedleaf_common.arrays import Floats, Pixels

SIDE = 192
_SMALL = 64
_RINGS = 16
_ANGLES = 96
_BORDER = 5
_HARMONICS = 6

LOOK = np.dtype(
    [
        ("rings", np.uint8, (_RINGS, _ANGLES)),
        ("border", np.uint8, (18,)),
        ("light", np.uint8),
        ("sharpness", np.float32),
        ("shorter_side", np.uint16),
    ]
)
"""`rings` are grey circles about the centre of the squeezed photo, so a turn shifts them and a flip reverses them."""

_RADII = (np.arange(_RINGS) + 2.5) / (_RINGS + 2) * (_SMALL / 2 - 1.5)
_POINTS = _RADII[:, None] * np.exp(2j * np.pi * np.arange(_ANGLES) / _ANGLES) + (_SMALL - 1) * (1 + 1j) / 2
_X = _POINTS.real.astype(np.float32)
_Y = _POINTS.imag.astype(np.float32)
_RIM = np.pad(np.zeros((_SMALL - 2 * _BORDER,) * 2, bool), _BORDER, constant_values=True)


def look_of(picture: Image.Image) -> np.void:
    """A picture's LOOK."""
    square = np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    small = cv2.resize(cv2.blur(square, (3, 3)), (_SMALL, _SMALL), interpolation=cv2.INTER_AREA)
    grey = np.asarray(cv2.cvtColor(small, cv2.COLOR_RGB2GRAY), np.uint8)
    rim = np.sort(cv2.cvtColor(small, cv2.COLOR_RGB2Lab)[_RIM], axis=0, kind="stable")
    border = [*rim[len(rim) * np.array([5, 25, 50, 75, 95]) // 100].ravel(), *rim.std(0)]
    light = np.sort(grey, axis=None, kind="stable")[grey.size * 9 // 10]
    rings = cv2.remap(grey, _X, _Y, cv2.INTER_LINEAR)
    look: np.void = np.array((rings, border, light, _sharpness(square), min(*picture.size, 2**16 - 1)), LOOK)[()]  # type: ignore[assignment]
    return look


def search_keys(rings: Pixels) -> Floats:
    """A short unit vector for each photo, which no turn, flip, or change of size or brightness moves far."""
    bands = rings.reshape(len(rings), 4, _RINGS // 4, _ANGLES).mean(2, dtype=np.float32)
    spectrum = np.fft.rfft(bands - bands.mean((1, 2), keepdims=True))[..., :_HARMONICS]
    keys = np.concatenate([spectrum[..., :1].real, np.abs(spectrum[..., 1:])], -1).reshape(len(rings), -1)
    return np.asarray(keys / (np.linalg.norm(keys, axis=1, keepdims=True) + 1e-6))


def likeness(first: Pixels, second: Pixels) -> Floats:
    """For pairs of photos' rings, the correlation of their fine detail under the best turn and flip."""
    a = np.fft.rfft(_detail(first))
    b = np.fft.rfft(_detail(second))
    turned, flipped = (np.fft.irfft((a * other).sum(1), 2 * _ANGLES).max(1) for other in (b.conj(), b))
    return np.asarray(2 * np.maximum(turned, flipped))


def _detail(rings: Pixels) -> Floats:
    """The square root keeps one strong edge, such as a midrib or an outline, from outweighing the texture."""
    values = rings.astype(np.float32)
    fine = values - gaussian_filter(values, (1.5, 3), mode=("nearest", "wrap"), axes=(1, 2))
    fine = np.sign(fine) * np.sqrt(np.abs(fine))
    fine -= fine.mean(2, keepdims=True)
    return np.asarray(fine / (np.linalg.norm(fine, axis=(1, 2), keepdims=True) + 1e-6))


def _sharpness(square: Pixels) -> float:
    """The finest detail against the next coarser, so that contrast does not count."""
    grey = cv2.cvtColor(square, cv2.COLOR_RGB2GRAY).astype(np.float32)
    soft = cv2.GaussianBlur(grey, (0, 0), 1)
    softer = cv2.GaussianBlur(grey, (0, 0), 2.5)
    fine, coarse = (cv2.meanStdDev(cv2.absdiff(a, b))[1].item() for a, b in ((grey, soft), (soft, softer)))
    return float(fine / (coarse + 1e-3))
