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


@dataclass(frozen=True)
class Tile(Photo):
    """A square of a photo at full resolution. What lies beyond the photo's edge is black."""

    whole: Photo
    box: tuple[int, int, int, int]

    def open(self, size: int) -> Image.Image:
        """The tile, whatever size is asked for."""
        return self.whole.open(_FULL_SIZE).crop(self.box)


@dataclass(frozen=True)
class Blend(Photo):
    """A sample `share` of the way from one to another, taken after both are preprocessed."""

    ends: tuple[Photo, Photo]
    share: float


def extra_samples(photos: Sequence[Photo], balance: Balance, size: int, seed: int) -> list[Photo]:
    """The samples that fill each class. `photos` are training photos, so none can reach validation or test."""
    classes = {label: [p for p in photos if p.label == label] for label in sorted({photo.label for photo in photos})}
    largest = max(map(len, classes.values()))
    extra = []
    for label, own in classes.items():
        added: list[Photo] = []
        if balance.tiles:
            added += _tiles(own, size, largest - len(own), seed)
        if balance.smote:
            added += _blends([*own, *added], largest - len(own) - len(added), derive_seed(seed, label))
        extra += added
    return extra


def _tiles(photos: Sequence[Photo], size: int, count: int, seed: int) -> list[Tile]:
    """Tiles from each photo in turn, so that no large photo stands for its whole class."""
    cuts = [_cut(photo, size, np.random.default_rng(derive_seed(seed, photo.digest))) for photo in photos[:count]]
    turns = (tile for turn in itertools.zip_longest(*cuts) for tile in turn if tile)
    return list(itertools.islice(turns, count))


def _cut(photo: Photo, size: int, rng: np.random.Generator) -> list[Tile]:
    """A photo's tiles, side by side from the top left corner and shuffled, without those over half padding."""
    width, height = photo.open(_FULL_SIZE).size
    corners = [(left, top) for top in range(0, height, size) for left in range(0, width, size)]
    boxes = [
        (x, y, x + size, y + size) for x, y in corners if 2 * min(size, width - x) * min(size, height - y) >= size**2
    ]
    tiles = [Tile(photo.path, _digest(photo.digest, box), photo.label, photo.side, photo, box) for box in boxes]
    return [tiles[index] for index in rng.permutation(len(tiles))]


def _blends(samples: Sequence[Photo], count: int, seed: int) -> list[Photo]:
    """SMOTE (Chawla et al., 2002): points between a sample and one of its nearest neighbours, by their thumbnails."""
    if count < 1 or len(samples) < 2:
        return []
    from sklearn.neighbors import NearestNeighbors

    samples = samples[:_MAX_ORIGINALS]
    thumbnails = np.array([to_input(sample.open(_THUMBNAIL), _THUMBNAIL).ravel() for sample in samples], float)
    finder = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(samples) - 1)).fit(thumbnails)
    neighbours = finder.kneighbors(return_distance=False)
    pairs = [(samples[index], samples[other]) for index, others in enumerate(neighbours) for other in others]
    rng = np.random.RandomState(seed % 2**32)  # Another generator would change the samples of a resumed run.
    chosen = rng.randint(len(pairs), size=count)
    shares = rng.uniform(size=count)
    return [_blend(*pairs[index], share) for index, share in zip(map(int, chosen), shares.tolist(), strict=True)]


def _blend(first: Photo, second: Photo, share: float) -> Blend:
    """The blend of two samples, which starts from the nearer of them."""
    if share > 0.5:
        return _blend(second, first, 1 - share)
    share = round(share, 6)
    digest = _digest(first.digest, second.digest, share)
    return Blend(first.path, digest, first.label, first.side, (first, second), share)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
