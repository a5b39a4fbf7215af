"""From a photo's own colour space to sRGB."""

import functools
import io
import itertools
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageCms

from fedleaf_common.arrays import Floats

Conversion = Callable[[Image.Image], Image.Image]

# HEIC and AVIF may name their primaries and transfer curve by the numbers of ITU-T H.273, in place of a profile.
_SRGB_PRIMARIES = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_P3_PRIMARIES = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_WIDE_PRIMARIES = {9: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)), 11: _P3_PRIMARIES, 12: _P3_PRIMARIES}
_WHITE = (0.3127, 0.329)
_LINEAR = 8
_PQ = 16
_HLG = 18
_HDR_WHITE_NITS = 203
_HLG_WHITE = 0.265
_SHOULDER = 0.75
_LIGHT_STEPS = 8191
_ROUNDING = 2


def conversion(stored: Image.Image) -> Conversion | None:
    """What brings this picture's colours to sRGB. None if they are sRGB, or if its profile cannot be believed."""
    if isinstance(profile := stored.info.get("icc_profile"), bytes) and profile:
        grey = Image.getmodebase(stored.mode) == "L" and profile[16:20] == b"GRAY"
        mode = "CMYK" if stored.mode == "CMYK" else "L" if grey else "RGB"
        return _by_profile(profile, mode) if stored.mode != "LAB" else None
    if named := stored.info.get("nclx_profile"):
        return _by_numbers(named["color_primaries"], named["transfer_characteristics"])
    return None


def named_in_avif(header: bytes) -> dict[str, int]:
    """An AVIF's colour numbers as pillow-heif gives a HEIC's. Pillow does not read them."""
    numbers = header.partition(b"colrnclx")[2]
    return {"color_primaries": int.from_bytes(numbers[:2]), "transfer_characteristics": int.from_bytes(numbers[2:4])}


@functools.lru_cache(maxsize=16)
def _by_profile(profile: bytes, mode: str) -> Conversion | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None

    def convert(picture: Image.Image) -> Image.Image:
        return transform.apply(picture.convert(mode))

    black_to_white = list(itertools.product(range(0, 256, 51), repeat=3))
    samples = Image.fromarray(np.array([black_to_white], np.uint8)).convert(mode)
    plain, converted = (np.asarray(picture, int)[0] for picture in (samples.convert("RGB"), convert(samples)))
    believable = converted[0].max() < 100 and converted[-1].min() > 200
    return convert if believable and np.abs(converted - plain).max() > _ROUNDING else None


@functools.lru_cache(maxsize=16)
def _by_numbers(primaries: int, transfer: int) -> Conversion | None:
    if primaries not in _WIDE_PRIMARIES and transfer not in (_LINEAR, _PQ, _HLG):
        return None
    light_of = _light(np.arange(256, dtype=np.float32) / 255, transfer)
    matrix = np.linalg.solve(_to_xyz(_SRGB_PRIMARIES), _to_xyz(_WIDE_PRIMARIES.get(primaries, _SRGB_PRIMARIES)))
    steps = np.linspace(0, 1, _LIGHT_STEPS + 1)
    srgb_of = np.rint(255 * np.where(steps < 0.0031308, 12.92 * steps, 1.055 * steps ** (1 / 2.4) - 0.055))

    def convert(picture: Image.Image) -> Image.Image:
        light = light_of[np.asarray(picture.convert("RGB"))] @ matrix.T.astype(np.float32)
        if transfer in (_PQ, _HLG):
            light = _with_highlights_softened(light)
        return Image.fromarray(srgb_of.astype(np.uint8)[np.rint(light.clip(0, 1) * _LIGHT_STEPS).astype(np.uint16)])

    return convert


def _light(signal: Floats, transfer: int) -> Floats:
    """Linear light, with white paper at 1. The HDR curves are those of ITU-R BT.2100; others are taken for sRGB's."""
    if transfer == _LINEAR:
        return signal
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        share = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        return np.asarray(share * 10_000 / _HDR_WHITE_NITS)
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.asarray(np.where(signal < 0.5, signal**2 / 3, bright) / _HLG_WHITE)
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _with_highlights_softened(light: Floats) -> Floats:
    """HDR goes far beyond white. All three channels are dimmed alike, so that a sunlit leaf keeps its hue."""
    peak = np.maximum(light.max(-1, keepdims=True), _SHOULDER)
    room = 1 - _SHOULDER
    return np.asarray(light * (_SHOULDER + room * np.tanh((peak - _SHOULDER) / room)) / peak)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Floats:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _WHITE))
    return np.asarray(np.transpose(colours) * np.linalg.solve(np.transpose(colours), white))
