"""How class names act across labs without being sent.

The functions of a name here belong to the stored format: trained backbones are useless if they change. They use
SHAKE-256 alone, so they give the same result on every platform.
"""

import hashlib
import re
import secrets
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from fedleaf_common.arrays import Floats, Integers

ANCHOR_WIDTH = 128
CROP_WIDTH = 64
SKETCH_SLOTS = 16384
CROP_SLOTS = 1024
_SLOTS_PER_CROP = 3
_SLOTS_PER_CLASS = 8


def normalise(name: str) -> str:
    """Drop the differences that are only spelling: Unicode form, case, spaces, `_` and `-`."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\s_\-\u2010-\u2015]+", "", folded)


def words(name: str) -> list[str]:
    """The words of a name in lower case, whatever parts them: `LeafSpot_2` has three."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\s_\-\u2010-\u2015.,:;/()\[\]#]+", spaced.casefold())


def class_key(crop: str, name: str, *, lab: str) -> str:
    """The identity of a class. A bare number means something else in every lab, so it is tied to its lab."""
    key = f"{normalise(crop)}/{normalise(name)}"
    return f"{key}/{lab}" if normalise(name).isdecimal() else key


def anchors(keys: Sequence[str]) -> Floats:
    """One fixed unit vector per class, shaped (classes, ANCHOR_WIDTH)."""
    return _unit_rows(b"".join(_hash("anchor", key, ANCHOR_WIDTH // 8) for key in keys), ANCHOR_WIDTH)


def crop_matrix(crop: str, features: int) -> Floats:
    """A crop's fixed matrix, shaped (features, CROP_WIDTH), which a solved member learns to imitate on that crop."""
    return _unit_rows(_hash("crop", normalise(crop), features * CROP_WIDTH // 8), CROP_WIDTH) / 4


def crop_slots(crop: str) -> Integers:
    """The rows in which a crop's values lie, in a table of CROP_SLOTS rows that is summed over labs."""
    data = _hash("crop slots", normalise(crop), 2 * _SLOTS_PER_CROP)
    return np.unique(np.frombuffer(data, ">u2") % CROP_SLOTS)


def sketch(keys: Iterable[str]) -> Integers:
    """A Bloom filter of classes. Summed over labs, it tells a lab whether anyone trained a class that it wants."""
    slots = np.zeros(SKETCH_SLOTS, np.int16)
    for key in keys:
        slots[_slots(key)] = 1
    return slots


def blinded(slots: Integers) -> Integers:
    """A sketch with random values for its ones, so that a sum shows which slots are set but not by how many labs."""
    noise = np.frombuffer(secrets.token_bytes(slots.nbytes), slots.dtype)
    return np.asarray(np.where(slots != 0, noise, 0), slots.dtype)


def in_sketch(key: str, slots: Integers) -> bool:
    """Never wrongly false; wrongly true about 5 times in a million when the sketch holds 500 classes."""
    return bool(slots[_slots(key)].all())


def _unit_rows(data: bytes, width: int) -> Floats:
    """Rows of unit length, with a sign from each bit."""
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).reshape(-1, width)
    return np.asarray((2.0 * bits - 1) / np.sqrt(width), np.float32)


def _slots(key: str) -> Integers:
    return np.asarray(np.frombuffer(_hash("sketch", key, 2 * _SLOTS_PER_CLASS), ">u2") % SKETCH_SLOTS)


def _hash(purpose: str, key: str, size_bytes: int) -> bytes:
    return hashlib.shake_256(f"fedleaf {purpose} 1\0{key}".encode()).digest(size_bytes)
