"""The one decoder, and the one resize, behind inspection, training, evaluation and prediction."""

import importlib.util
import io
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fedleaf_common.arrays import Pixels
from fedleaf_common.errors import FedleafError

MAX_PIXELS = 250_000_000
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif")
}
"""Files that are meant as photos. One that cannot be decoded is named, never passed over in silence."""

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF"]
INSTALL_HEIC = "run `pip install pillow-heif`, which is fedleaf's extra `heic`"
NEEDS_HEIC = f"it is a HEIC photo; to read those, {INSTALL_HEIC}"
_HEIC_BRANDS = {b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1"}
_HEADROOM = 1.3
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns above its limit, and refuses a picture of twice that from the header alone.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", module=r"PIL\.")

if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()
    FORMATS.append("HEIF")


class UnreadablePhotoError(FedleafError):
    def __init__(self, path: Path, reason: str) -> None:
        remedy = "" if reason == NEEDS_HEIC else " Replace it with a JPEG or PNG copy, or remove it."
        super().__init__(f"Cannot read the photo {path}: {reason}.{remedy}")
        self.reason = reason


def decode(path: Path, size: int, content: bytes | None = None) -> Image.Image:
    """An upright RGB picture. A large JPEG is decoded only to the detail that an input of `size` pixels needs."""
    try:
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            start = file.read(12)
            with Image.open(file, formats=FORMATS) as stored:
                stored.draft("RGB", (round(_HEADROOM * size),) * 2)
                stored.load()
                return _upright(_to_rgb(stored), stored)
    except UnidentifiedImageError as error:
        raise UnreadablePhotoError(path, _unknown(start)) from error
    except Image.DecompressionBombError as error:
        raise UnreadablePhotoError(path, f"it has more than {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # Each decoder raises its own kinds.
        raise UnreadablePhotoError(path, getattr(error, "strerror", None) or "it is damaged or cut short") from error


def from_image(picture: Image.Image, size: int) -> Image.Image:
    """What `decode` makes of a file, made of a picture that is already open. The caller's picture stays as it is."""
    name = Path(str(getattr(picture, "filename", "") or "in memory"))
    if not picture.width or not picture.height:
        raise UnreadablePhotoError(name, "it is empty")
    if picture.width * picture.height > MAX_PIXELS:
        raise UnreadablePhotoError(name, f"it has more than {MAX_PIXELS // 10**6} megapixels")
    try:
        picture.load()
        return _upright(_to_rgb(picture), picture)
    except Exception as error:  # Each decoder raises its own kinds.
        raise UnreadablePhotoError(name, "it is damaged, cut short or closed") from error


def is_picture(path: Path) -> bool:
    """Whether a file starts as a picture does, whatever its name."""
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def to_input(picture: Image.Image, size: int) -> Pixels:
    """The whole picture squeezed to a square, shaped (size, size, 3)."""
    return np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR))


def _unknown(start: bytes) -> str:
    if start[4:] in _HEIC_BRANDS:
        return "it is damaged or cut short" if "HEIF" in FORMATS else NEEDS_HEIC
    return "it is no picture, or one in a format that fedleaf does not read" if start else "it is empty"


def _upright(picture: Image.Image, stored: Image.Image) -> Image.Image:
    """Cameras and editors often leave broken tags beside sound pixels, so only the orientation is read."""
    picture.info = {}  # Or its tags would be applied a second time.
    with suppress(Exception):
        return picture.transpose(_UPRIGHT[stored.getexif()[ExifTags.Base.Orientation]])
    return picture


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(picture))
        most = 65535 if picture.mode.startswith("I;16") else values.max()
        scale = 255 if most <= 1 else 1 if most <= 255 else 1 / 256 if most <= 65535 else 255 / most
        picture = Image.fromarray((values * np.float32(scale)).clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
