"""Pictures of more than 8 bits a sample. Cameras put 10, 12 or 14 bits into 16-bit files, and do not say so."""

import re
import sys
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageFile

Box = tuple[int, int, int, int]
Cutter = Callable[[Box], Image.Image]
"""Gives a part of a picture, at 8 bits a sample."""

_STRIP_PIXELS = 10**6
_DEPTHS = (8, 10, 12, 14, 16)
_MAX_FRACTION = 2
"""Floats run from 0 to 1, but highlights may overshoot."""
_OTHER_BYTE = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}


def strips(picture: Image.Image, multiple: int = 1) -> Iterator[Box]:
    """Bands of rows, so that no step needs a second copy of a large picture."""
    rows = multiple * max(1, _STRIP_PIXELS // picture.width // multiple)
    for top in range(0, picture.height, rows):
        yield 0, top, picture.width, min(top + rows, picture.height)


def cutter(picture: Image.Image) -> Cutter:
    """Deep grey is scaled by the least depth that holds its brightest value."""
    if not picture.mode.startswith(("I", "F")):
        return picture.crop
    most = max(float(np.nan_to_num(np.asarray(picture.crop(box)), posinf=0).max()) for box in strips(picture))
    scale = np.float32(255 if picture.mode == "F" and most <= _MAX_FRACTION else _scale(most))

    def cut(box: Box) -> Image.Image:
        values = np.nan_to_num(np.asarray(picture.crop(box)), posinf=most, neginf=0)
        return Image.fromarray((values * scale).clip(0, 255).astype(np.uint8))

    return cut


def file_cutter(stored: ImageFile.ImageFile, open_again: Callable[[], ImageFile.ImageFile]) -> Cutter:
    """The `Cutter` for a picture in a file.

    Of 16-bit colour, Pillow keeps the high bytes. If those are not filled, a second reading gets the low ones.
    """
    deep = re.search(r"'(RGB[AX]?;16)([LBN])'", str(stored.tile[:1]))
    stored.load()
    if not deep:
        return cutter(stored)
    most = max(int(np.asarray(stored.crop(box))[..., :3].max()) for box in strips(stored))
    if most >= 2 ** (_DEPTHS[-2] - 8):
        return stored.crop
    low = open_again()
    layout = deep[1] + _OTHER_BYTE[deep[2]]
    low.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout) for tile in low.tile
    ]
    scale = np.float32(_scale(256 * most + 255))

    def cut(box: Box) -> Image.Image:
        values = 256 * np.asarray(stored.crop(box), np.uint16) + np.asarray(low.crop(box))
        return Image.fromarray((values * scale).clip(0, 255).astype(np.uint8))

    return cut


def _scale(most: float) -> float:
    return next((256 / 2**bits for bits in _DEPTHS if most < 2**bits), 255 / max(most, 1))
