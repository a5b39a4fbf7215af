"""What a program may give as a photo: a file's path, a Pillow image or a NumPy array."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedleaf_client.data.labels import folders
from fedleaf_common.errors import FedleafError

Given = str | os.PathLike[str] | Image.Image | NDArray[Any]


def source_of(photo: Given) -> Path | Image.Image:
    """What the caller gave as a photo, as a path or a picture."""
    if isinstance(photo, Image.Image):
        return photo
    if isinstance(photo, np.ndarray):
        return _picture_of(photo)
    if isinstance(photo, str | os.PathLike):
        return Path(os.fsdecode(photo))
    raise FedleafError(
        f"A value of type {type(photo).__name__} is no photo. Give a file's path, a PIL image or a NumPy array."
    )


def name_of(photo: Given, unnamed: str) -> str:
    """The name under which a given photo is reported."""
    path = os.fspath(photo) if isinstance(photo, str | os.PathLike) else getattr(photo, "filename", None)
    return folders.printable(path) if path else unnamed


def _picture_of(array: NDArray[Any]) -> Image.Image:
    pixels = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))):
        raise FedleafError(
            f"An array of shape {array.shape} is no photo. Give one of (height, width, 3), in the order RGB."
        )
    if pixels.dtype == np.uint8:
        return Image.fromarray(pixels)
    if pixels.dtype.kind not in "uif" or not (pixels.min() >= 0 and pixels.max() <= _white(pixels)):
        raise FedleafError(
            f"This array of {array.dtype} does not hold a photo's values. Give whole numbers from 0 to 255, or "
            "fractions from 0 to 1."
        )
    return Image.fromarray(np.rint(pixels * np.float32(255 / _white(pixels))).astype(np.uint8))


def _white(pixels: NDArray[Any]) -> int:
    if pixels.dtype == np.uint16:
        return 65535
    return 1 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 255
