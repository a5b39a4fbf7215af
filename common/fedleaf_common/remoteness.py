"""How remote a photo of a crop may be and still count as familiar, from a table that is summed over labs.

A photo's remoteness is a logarithm, which `fedleaf_client.models.solved` defines. For each of its crops a lab adds one
row to the table, in the slots that the crop's name gives: a one, and the mean and mean square of its validation photos'
remoteness. So each lab counts alike, and none sends a number of photos.
"""

from collections.abc import Mapping

import numpy as np

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names

SHAPE = (names.CROP_SLOTS, 3)
MIN_PHOTOS = 4
"""The fewest photos of a crop whose remoteness a lab sums up. Fewer would come close to scores of single photos."""

Table = Mapping[int, tuple[int, int, int]]
"""The rows of the summed table that are not empty, by slot."""

_UNIT = 2**16
_LARGEST = 30
_DEVIATIONS = 1.65
_LEAST_DEVIATION = 0.3


def encode(by_crop: Mapping[str, Floats]) -> Integers:
    """Return a lab's table, from the remoteness of its photos of each crop."""
    table = np.zeros(SHAPE, np.int64)
    for crop, values in by_crop.items():
        if len(values) >= MIN_PHOTOS:
            bounded = np.nan_to_num(values, nan=_LARGEST).clip(-_LARGEST, _LARGEST).astype(float)
            table[names.crop_slots(crop)] += [1, round(_UNIT * bounded.mean()), round(_UNIT * (bounded**2).mean())]
    return table


def filled_rows(table: Integers) -> dict[int, tuple[int, int, int]]:
    """Return a summed table without its empty rows, or those that honest labs could not have sent."""
    rows = enumerate(table.tolist())
    return {
        slot: (labs, total, squares)
        for slot, (labs, total, squares) in rows
        if labs > 0 and abs(total) <= labs * _UNIT * _LARGEST and 0 <= squares <= labs * _UNIT * _LARGEST**2
    }


def limit(table: Table, crop: str) -> float | None:
    """Return the remoteness that a crop's photos rarely pass, or None if no lab gave any.

    Of a crop's slots, the one with the fewest labs is the least likely to hold another crop too.
    """
    labs, total, squares = min(table.get(slot, (0, 0, 0)) for slot in names.crop_slots(crop).tolist())
    if labs <= 0:
        return None
    mean = total / (labs * _UNIT)
    deviation = np.sqrt(max(squares / (labs * _UNIT) - mean**2, _LEAST_DEVIATION**2))
    return float(min(mean + _DEVIATIONS * deviation, _LARGEST))


def own_limit(values: Floats, crop: str) -> float | None:
    """Return the limit that one lab's photos of a crop give by themselves."""
    return limit(filled_rows(encode({crop: values})), crop)
