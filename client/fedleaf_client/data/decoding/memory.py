"""The memory that decoding takes: reckoned from a photo's header, and shared out among threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin

MAX_BYTES = 800 * 10**6
"""For all the photos that are being decoded at one time. The pictures made of them fit in the rest of 1 GB."""

_BYTES_A_PIXEL = {"GIF": 10, "WEBP": 16, "AVIF": 20}
_FILE_COPIES = {"WEBP": 3, "AVIF": 3, "HEIF": 3}
_room = threading.Condition()
_taken = 0


def for_file(kind: str, length: int) -> int:
    """Some decoders copy the whole file before they read its header."""
    return length * _FILE_COPIES.get(kind, 1)


def for_pixels(stored: Image.Image, file: IO[bytes]) -> int:
    """The most that decoding takes, for a picture that has just been opened from `file`."""
    pixels = stored.width * stored.height
    if isinstance(stored, JpegImagePlugin.JpegImageFile):
        return pixels // 2 + (0 if _in_one_scan(stored, file) else int(2 * pixels * _samples_a_pixel(stored)))
    if isinstance(stored, TiffImagePlugin.TiffImageFile):
        turned = stored.tag_v2.get(ExifTags.Base.Orientation, 1) != 1
        return (12 if turned else 10) * pixels + 8 * _unpacked_at_once(stored)
    if stored.format == "HEIF":
        samples = {420: 1.5, 422: 2}.get(stored.info.get("chroma", 0), 3) + 2 * stored.has_transparency_data
        return int(pixels * (6 + 2 * samples) * (1.5 if stored.info.get("bit_depth", 8) > 8 else 1))
    if stored.format == "PNG" and ";16" in str(getattr(stored, "tile", "")):
        return 8 * pixels
    return pixels * _BYTES_A_PIXEL.get(stored.format or "", 4)


@contextmanager
def reserved(needed: int) -> Iterator[None]:
    """Wait until other threads leave room for this many bytes."""
    global _taken
    with _room:
        _room.wait_for(lambda: _taken + needed <= MAX_BYTES)
        _taken += needed
    try:
        yield
    finally:
        with _room:
            _taken -= needed
            _room.notify_all()


def is_short(needed: int) -> bool:
    """Whether the machine refuses this many bytes. Most decoders report that as they report a broken file."""
    try:
        np.empty(needed, np.uint8)
    except MemoryError:
        return True
    return False


def _in_one_scan(stored: JpegImagePlugin.JpegImageFile, file: IO[bytes]) -> bool:
    """Such a JPEG is scaled down as it is read; any other is first held whole. Opening ends after a scan's header."""
    length = 6 + 2 * stored.layers
    file.seek(-length - 2, 1)
    return file.read(length + 2).startswith(b"\xff\xda" + length.to_bytes(2)) and "progressive" not in stored.info


def _samples_a_pixel(stored: JpegImagePlugin.JpegImageFile) -> float:
    samples = [across * down for _, across, down, _ in stored.layer]
    return sum(samples) / max(samples)


def _unpacked_at_once(stored: TiffImagePlugin.TiffImageFile) -> int:
    """The pixels of one compressed strip or tile."""
    tags = stored.tag_v2
    if stored.info.get("compression") == "raw":
        return 0
    if TiffImagePlugin.TILEWIDTH in tags:
        return int(tags[TiffImagePlugin.TILEWIDTH] * tags[TiffImagePlugin.TILELENGTH])
    height = tags[TiffImagePlugin.IMAGELENGTH]
    return int(tags[TiffImagePlugin.IMAGEWIDTH] * min(tags.get(TiffImagePlugin.ROWSPERSTRIP, height), height))
