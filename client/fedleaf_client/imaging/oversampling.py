"""Samples that fill a lab's smaller classes: tiles of its training photos, and SMOTE's blends of them."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.decoding.decode import to_input
from fedleaf_common.config.recipe import Balance
from fedleaf_common.seeds import derive_seed

_FULL_SIZE = 10**6
_THUMBNAIL = 32
_NEIGHBOURS = 5
_MAX_ORIGINALS = 2000
_TAG = 1e-6


@dataclass(frozen=True)
class Tile(Photo):
    """A square of a photo at full resolution. What lies beyond the photo's edge is black."""

    whole: Photo
    box: tuple[int, int, int, int]

    def open(self, size: int) -> Image.Image:
        return self.whole.open(_FULL_SIZE).crop(self.box)


@dataclass(frozen=True)
class Blend(Photo):
    """`share` of the way from one sample to another, taken after both are preprocessed."""

    ends: tuple[Photo, Photo]
    share: float


def extra_samples(photos: Sequence[Photo], balance: Balance, size: int, seed: int) -> list[Photo]:
    """`photos` are training photos alone, so nothing made from them can reach validation or test."""
    classes = {label: [p for p in photos if p.label == label] for label in sorted({photo.label for photo in photos})}
    largest, extra = max(map(len, classes.values())), []
    for label, own in classes.items():
        added: list[Photo] = []
        if balance.tiles:
            added += _tiles(own, size, largest - len(own), seed)
        if balance.smote:
            added += _blends([*own, *added], largest - len(own) - len(added), derive_seed(seed, label))
        extra += added
    return extra


def _tiles(photos: Sequence[Photo], size: int, count: int, seed: int) -> list[Tile]:
    """One from each photo in turn, so that no large photo stands for its whole class."""
    cuts = [_cut(photo, size, np.random.default_rng(derive_seed(seed, photo.digest))) for photo in photos[:count]]
    turns = (tile for turn in itertools.zip_longest(*cuts) for tile in turn if tile)
    return list(itertools.islice(turns, count))


def _cut(photo: Photo, size: int, rng: np.random.Generator) -> list[Tile]:
    """Side by side from the top left corner, without those that are over half padding, and shuffled."""
    width, height = photo.open(_FULL_SIZE).size
    corners = [(left, top) for top in range(0, height, size) for left in range(0, width, size)]
    boxes = [
        (x, y, x + size, y + size) for x, y in corners if 2 * min(size, width - x) * min(size, height - y) >= size**2
    ]
    tiles = [Tile(photo.path, _digest(photo.digest, box), photo.label, photo.side, photo, box) for box in boxes]
    return [tiles[index] for index in rng.permutation(len(tiles))]


def _blends(samples: Sequence[Photo], count: int, seed: int) -> list[Photo]:
    """SMOTE finds neighbours on thumbnails. A faint tag on each shows which two it blended, and how far."""
    if count < 1 or len(samples) < 2:
        return []
    from imblearn.over_sampling import SMOTE

    samples = samples[:_MAX_ORIGINALS]
    known = len(samples)
    thumbnails = np.array([to_input(sample.open(_THUMBNAIL), _THUMBNAIL).ravel() for sample in samples], float)
    points = np.hstack([thumbnails, _TAG * np.eye(known)])
    smote = SMOTE(
        sampling_strategy={1: known + count}, k_neighbors=min(_NEIGHBOURS, known - 1), random_state=seed % 2**32
    )
    made, _ = smote.fit_resample(np.vstack([points, points[:1]]), [1] * known + [0])  # It wants a second class.
    blends: list[Photo] = []
    for tags in made[known + 1 :, -known:] / _TAG:
        first, second = np.argsort(-tags)[:2]
        a, b, share = samples[first], samples[second], round(float(tags[second]), 6)
        blends.append(Blend(a.path, _digest(a.digest, b.digest, share), a.label, a.side, (a, b), share))
    return blends


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
