"""Masks that lie among the photos: pictures of a few flat colours, named after a photo."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fedleaf_client.data.decoding.decode import UnreadablePhotoError, decode
from fedleaf_common.arrays import Floats
from fedleaf_common.classes.names import words

_SIDE = 48
_COLOURS = 4
_FLAT_SHARE = 0.93
_BLURRED_SHARE = 0.7
"""Enough among known masks, whose edges JPEG may have blurred."""
_WORD = r"[^\W\d_]+"
_AFFIXES = [
    re.compile(affix) for affix in (rf"[-_. ]?{_WORD}$", rf"[-_. ]{_WORD}[-_. ]?({_WORD}|\d)$", rf"^{_WORD}[-_. ]")
]
"""What a mask's name adds to its photo's: `_mask`, `_leaf_mask` or `_label_1`, and `mask_`."""
_NAMESAKES = 4
_TRIES = 5


def masks_among(photos: Sequence[Path]) -> set[Path]:
    """Pictures of one folder that differ from their photos' names alike are judged together, by a few of them."""
    by_stem = defaultdict(list)
    for photo in photos:
        by_stem[photo.stem.casefold()].append(photo)
    masks = {photo for photo in photos if words(photo.parent.name)[-1:] in (["mask"], ["masks"])}
    alike = defaultdict(list)
    for photo in photos:
        stem = photo.stem.casefold()
        for base in {stem, *(affix.sub("", stem) for affix in _AFFIXES)}:
            if namesakes := [other for other in by_stem.get(base, [])[:_NAMESAKES] if other != photo]:
                alike[photo.parent, photo.suffix, stem.replace(base, "")].append((photo, namesakes))
    for pairs in alike.values():
        if any(_is_mask_of(photo, namesakes) for photo, namesakes in pairs[:: 1 + len(pairs) // _TRIES]):
            masks.update(photo for photo, _ in pairs if _shares(photo).sum() >= _BLURRED_SHARE)
    return masks


def _is_mask_of(picture: Path, namesakes: Sequence[Path]) -> bool:
    """A blank picture may be a mask, but does not show that its folder holds masks."""
    shares = _shares(picture)
    is_drawn = shares.sum() >= _FLAT_SHARE and len(shares) > 1
    return bool(is_drawn) and any(0 < _shares(photo).sum() < _FLAT_SHARE / 2 for photo in namesakes)


def _shares(picture: Path) -> Floats:
    """The share of pixels in each of the few commonest colours. A file that cannot be read has none."""
    try:
        pixels = np.asarray(decode(picture, 4 * _SIDE).resize((_SIDE, _SIDE), Image.Resampling.NEAREST))
    except UnreadablePhotoError:
        return np.zeros(0)
    _, counts = np.unique(pixels // 8 @ [1, 32, 1024], return_counts=True)
    return np.sort(counts)[-_COLOURS:] / _SIDE**2
