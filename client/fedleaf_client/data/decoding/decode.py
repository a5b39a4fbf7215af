"""The one decoder, and the one resize, behind inspection, training, evaluation and prediction."""

import importlib.util
import io
import math
import struct
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin

from fedleaf_client.data.decoding import colour, depth, jpeg_end, memory
from fedleaf_common.arrays import Pixels
from fedleaf_common.errors import FedleafError

MAX_PIXELS = 250_000_000
MAX_SIDE = 65_535
FULL_SIZE = "full_size"
"""The entry in a decoded picture's `info` that holds the upright photo's width and height, before any scaling down."""

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif")
}
"""Files that are meant as photos. One that cannot be decoded is named, never passed over in silence."""

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF"]
INSTALL_HEIC = "run `pip install pillow-heif`, which is fedleaf's extra `heic`"
NEEDS_HEIC = f"it is a HEIC photo; to read those, {INSTALL_HEIC}"
SHORT_OF_MEMORY = "there is not enough free memory to decode it"
_DAMAGED = "it is damaged or cut short"
_TOO_LARGE = f"decoding it would take over {memory.MAX_BYTES // 10**6} MB of memory, which is the limit"
_REMEDIES = {NEEDS_HEIC: "", SHORT_OF_MEMORY: " Close other programs, and try again."}
_HEIC_BRANDS = {b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1"}
_HEADROOM = 1.3
_MAX_KEPT_PIXELS = 25_000_000
_MAX_REDUCTION = 16
_AVIF_HEADER_BYTES = 2**16
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.init()
if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()
    FORMATS.append("HEIF")


class UnreadablePhotoError(FedleafError):
    """It has a `__cause__` only if reading failed, which may be the machine's fault and may pass."""

    def __init__(self, path: Path, reason: str) -> None:
        copy = "a smaller JPEG" if "limit" in reason or "megapixels" in reason else "a JPEG or PNG"
        remedy = _REMEDIES.get(reason, f" Replace it with {copy} copy, or remove it.")
        super().__init__(f"Cannot read the photo {path}: {reason}.{remedy}")
        self.reason = reason


def decode(path: Path, size: int, content: bytes | None = None, *, to_srgb: bool = True) -> Image.Image:
    """An upright RGB picture. A large one may be scaled down to the detail that an input of `size` pixels needs."""
    needed = memory.MAX_BYTES  # Until the header tells.
    try:
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            length = file.seek(0, io.SEEK_END)
            stored = _open(path, file)
            needed = memory.for_pixels(stored, file) + memory.for_file(stored.format or "", length)
            _require_within_limits(path, stored, needed)
            with memory.reserved(needed), closing(stored):
                try:
                    if stored.format == "JPEG" and jpeg_end.ends_in_zeros(file):
                        raise OSError("no end mark")
                    return _decoded(path, file, stored, size, to_srgb)
                except OSError as error:
                    file.seek(0)
                    if stored.format != "JPEG" or error.errno or not (whole := jpeg_end.with_end_mark(file.read())):
                        raise
                mended = io.BytesIO(whole)
                return _decoded(path, mended, _open(path, mended), size, to_srgb)
    except UnreadablePhotoError:
        raise
    except Exception as error:  # Each decoder raises its own kinds.
        raise UnreadablePhotoError(path, _reason(error, needed)) from error


def from_image(picture: Image.Image, size: int) -> Image.Image:
    """What `decode` makes of a file, made of a picture that is already open. The caller's picture stays as it is."""
    name = Path(str(getattr(picture, "filename", "") or "in memory"))
    needed = 4 * picture.width * picture.height
    _require_within_limits(name, picture, needed)
    try:
        with memory.reserved(needed):
            picture.load()
            flat = _flattened(picture, depth.cutter(picture), size, colour.conversion(picture))
            return _upright(flat, picture, picture.size)
    except Exception as error:  # Each decoder raises its own kinds.
        reason = _reason(error, needed)
        raise UnreadablePhotoError(name, "it is damaged or closed" if reason == _DAMAGED else reason) from error


def is_picture(path: Path) -> bool:
    """Whether a file starts as a picture does, whatever its name."""
    try:
        with path.open("rb") as file:
            _open(path, file)
    except UnreadablePhotoError as error:
        return error.reason == _TOO_LARGE
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError | MemoryError)
    return True


def to_input(picture: Image.Image, size: int) -> Pixels:
    """The whole picture squeezed to a square, shaped (size, size, 3)."""
    return np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR))


def _open(path: Path, file: IO[bytes]) -> ImageFile.ImageFile:
    """As `Image.open`, less its pixel limit. That lies below the best phones', and is the host program's to set."""
    length = file.seek(0, io.SEEK_END)
    failure = None
    file.seek(0)
    start = file.read(16)
    for kind in FORMATS:
        opener, accepts = Image.OPEN[kind]
        if accepts and accepts(start) is True:
            if memory.for_file(kind, length) > memory.MAX_BYTES:
                raise UnreadablePhotoError(path, _TOO_LARGE)
            file.seek(0)
            try:
                # Of a JPEG with several pictures, as many phones save, only the first matters.
                return JpegImagePlugin.JpegImageFile(file) if kind == "JPEG" else opener(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error) as error:  # HEIC and AVIF may start alike.
                failure = error
    if start[4:12] in _HEIC_BRANDS and "HEIF" not in FORMATS:
        raise UnreadablePhotoError(path, NEEDS_HEIC)
    if failure:
        raise failure
    unknown = "it is no picture, or one in a format that fedleaf does not read"
    raise UnreadablePhotoError(path, unknown if start else "it is empty")


def _require_within_limits(path: Path, picture: Image.Image, needed: int) -> None:
    if not picture.width or not picture.height:
        raise UnreadablePhotoError(path, "it is empty")
    if picture.width * picture.height > MAX_PIXELS:
        raise UnreadablePhotoError(path, f"it has more than {MAX_PIXELS // 10**6} megapixels")
    if max(picture.size) > MAX_SIDE:
        raise UnreadablePhotoError(path, f"it has a side of over {MAX_SIDE:,} pixels, which is the limit")
    if needed > memory.MAX_BYTES:
        raise UnreadablePhotoError(path, _TOO_LARGE)


def _reason(error: Exception, needed: int) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return SHORT_OF_MEMORY if isinstance(error, MemoryError) or memory.is_short(needed) else _DAMAGED


def _decoded(path: Path, file: IO[bytes], stored: ImageFile.ImageFile, size: int, to_srgb: bool) -> Image.Image:
    full_size = stored.size
    if stored.format == "JPEG":  # A HEIC's draft is its preview, which need not show the same.
        side = min(round(_HEADROOM * size), min(full_size) // 2 ** math.ceil(math.log2(_least_reduction(stored))))
        stored.draft("RGB", (max(side, 1),) * 2)
    if stored.format == "AVIF":
        file.seek(0)
        stored.info["nclx_profile"] = colour.named_in_avif(file.read(_AVIF_HEADER_BYTES))
    cut = depth.file_cutter(stored, lambda: _open(path, file))
    return _upright(_flattened(stored, cut, size, colour.conversion(stored) if to_srgb else None), stored, full_size)


def _least_reduction(picture: Image.Image) -> int:
    """A huge picture goes down to half of what is kept, as it and its turned copy must fit beside the original."""
    pixels = picture.width * picture.height
    return math.ceil(math.sqrt(2 * pixels / _MAX_KEPT_PIXELS)) if pixels > _MAX_KEPT_PIXELS else 1


def _flattened(stored: Image.Image, cut: depth.Cutter, size: int, convert: colour.Conversion | None) -> Image.Image:
    """As RGB on white. A picture that is huge, or whose colours must be converted, is first scaled down."""
    reduction = _least_reduction(stored)
    if reduction > 1 or convert:
        reduction = max(reduction, min(min(stored.size) // round(_HEADROOM * size), _MAX_REDUCTION))
    if reduction == 1 and not convert and stored.mode == "RGB" and not stored.has_transparency_data:
        whole = cut((0, 0, *stored.size))  # Most photos need no more than this one copy.
        whole.info = {}
        return whole
    flat = Image.new("RGB", (math.ceil(stored.width / reduction), math.ceil(stored.height / reduction)))
    for box in depth.strips(stored, reduction):
        strip = cut(box)
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        strip = (strip if strip.mode in ("RGB", "CMYK") else strip.convert("RGB")).reduce(reduction)
        flat.paste(convert(strip) if convert else strip, (0, box[1] // reduction))
    return flat


def _upright(picture: Image.Image, stored: Image.Image, full_size: tuple[int, int]) -> Image.Image:
    """Cameras and editors often leave broken tags beside sound pixels, so only the orientation is read."""
    orientation = 1
    with suppress(Exception):
        orientation = int(stored.getexif()[ExifTags.Base.Orientation])
    if orientation in _UPRIGHT:
        picture = picture.transpose(_UPRIGHT[orientation])
    picture.info[FULL_SIZE] = full_size[::-1] if orientation in (5, 6, 7, 8) else full_size
    return picture
