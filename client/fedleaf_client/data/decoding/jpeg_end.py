"""JPEGs that lack their end mark, as some phones save panoramas. A decoder takes those for cut files."""

import hashlib
import io
import re
from typing import IO

from PIL.JpegImagePlugin import JpegImageFile

_END_MARK = b"\xff\xd9"
_ZEROS = bytes(8)
_PADDINGS = (b"\x00" * 64, b"\xa5" * 64)
_NO_PART_OF_A_SCAN = re.compile(rb"\xff[^\x00\xc4\xd0-\xd7\xda\xdd\xff]")
_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01.{5}|\x0a\x02.{7}|\x0c\x03.{9}|\x0e\x04.{11})", re.DOTALL)
_MAX_PROGRESSIVE_PIXELS = 50_000_000


def ends_in_zeros(file: IO[bytes]) -> bool:
    """Whether zeros stand for the end mark, as after a failed copy. `file` is at its first scan.

    A decoder would turn them into pixels without a word.
    """
    scans_start = file.tell()
    file.seek(-len(_ZEROS), io.SEEK_END)
    if file.read() != _ZEROS:
        return False
    file.seek(scans_start)
    return _END_MARK not in file.read()


def with_end_mark(content: bytes) -> bytes | None:
    """The JPEG made whole, or None if it lacks pixels too: then bytes put before the mark change the picture."""
    header = JpegImageFile(file := io.BytesIO(content))
    scans_start = content.rfind(b"\xff\xda", 0, file.tell())
    trailer = _NO_PART_OF_A_SCAN.search(content, file.tell())
    content = content[: trailer.start() if trailer else None]
    if content.endswith(_ZEROS):
        content = content.rstrip(b"\x00")
    is_progressive = "progressive" in header.info
    if is_progressive and (
        header.width * header.height > _MAX_PROGRESSIVE_PIXELS
        or _coefficients(content[scans_start:]) < 64 * header.layers
    ):
        return None
    pictures = set()
    for padding in _PADDINGS:
        picture = JpegImageFile(io.BytesIO(content + padding + _END_MARK))
        if not is_progressive:
            picture.draft(None, (1, 1))
        pictures.add(hashlib.sha256(picture.tobytes()).digest())
    return content + _END_MARK if len(pictures) == 1 else None


def _coefficients(scans: bytes) -> int:
    """How many coefficients, over all layers, a progressive JPEG's scans give down to their last bit."""
    headers = [header for header in _SCAN_HEADER.findall(scans) if not header[-1] & 0x0F]
    return sum(header[4] * (header[-2] - header[-3] + 1) for header in headers)
