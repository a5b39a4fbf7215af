"""The one decoder, and the one resize, behind training, evaluation and prediction."""

import struct
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedleaf_common.arrays import Pixels
from fedleaf_common.errors import FedleafError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".heic", ".heif"}
"""Files that are meant as photos. One that cannot be decoded is named, never passed over in silence."""

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP")
_HEADROOM = 2

# Pillow warns from 89 megapixels, which phones exceed. It still refuses twice that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadablePhotoError(FedleafError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the photo {path}: {reason}. Replace it with a JPEG or PNG copy, or remove it.")
        self.reason = reason


def decode(path: Path, size: int, content: IO[bytes] | None = None) -> Image.Image:
    """An upright RGB picture. A large JPEG is decoded only to the detail that an input of `size` pixels needs."""
    try:
        with Image.open(content or path, formats=_FORMATS) as stored:
            stored.draft("RGB", (_HEADROOM * size, _HEADROOM * size))
            return _to_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError as error:
        raise UnreadablePhotoError(path, "it is not a JPEG, PNG, WebP, TIFF or BMP picture") from error
    except Image.DecompressionBombError as error:
        raise UnreadablePhotoError(path, "it has more than 178 megapixels") from error
    except (OSError, ValueError, SyntaxError, TypeError, struct.error) as error:
        raise UnreadablePhotoError(path, getattr(error, "strerror", None) or "it is damaged or cut short") from error


def to_input(picture: Image.Image, size: int) -> Pixels:
    """The whole picture squeezed to a square, shaped (size, size, 3)."""
    return np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR))


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
