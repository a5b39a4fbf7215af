"""Which photos are copies of one another, and which must therefore stay on one side of a split."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from fedleaf_client.data import signatures
from fedleaf_client.data.digests import representative_order
from fedleaf_common.arrays import Pixels

_NEIGHBOURS = 4
_MAX_KEY_DISTANCE = 0.2
_ROUGHNESS = 2
"""Neighbours may be three times as far as the nearest. A copy is about ten times nearer than any other photo."""
_MIN_LIKENESS = 0.8
_MIN_SIDE = 16
_CHUNK = 2048


def originals(digests: Sequence[str], seen: Sequence[np.void]) -> dict[str, str]:
    """For each file's digest, the digest that stands for all copies of its picture.

    Each photo is compared only with its nearest few in a tree. Those may all be copies that it has already met, so
    the search is repeated with one photo for each group, until it finds nothing.
    """
    usable = {digest: look for digest, look in zip(digests, seen, strict=True) if look["shorter_side"] >= _MIN_SIDE}
    names = sorted(usable)
    sets = DisjointSet(digests)
    if len(names) > 1:
        rings = np.array([usable[name]["rings"] for name in names])
        keys = np.concatenate([signatures.search_keys(rings[i : i + _CHUNK]) for i in range(0, len(rings), _CHUNK)])
        standing = asking = np.flatnonzero(keys.any(1))
        while len(asking):
            merged = [a for a, b in _matches(keys, rings, standing, asking) if sets.merge(names[a], names[b])]
            standing = np.array(list({sets[names[i]]: i for i in standing}.values()))
            grown = {sets[names[i]] for i in merged}
            asking = standing[[sets[names[i]] in grown for i in standing]]
    return _by_representative(sets.subsets())


def groups(pictures: Sequence[str], plots: Sequence[tuple[int, str] | None]) -> dict[str, str]:
    """For each of the `originals`, a digest for all that it shares a plot with, directly or through a copy.

    A plot is a lab's number and a name. The number keeps labs' plots apart, in digits that decide no side or order.
    """
    sets = DisjointSet(pictures)
    marks = set()
    for picture, plot in zip(pictures, plots, strict=True):
        if plot is not None:
            number, name = plot
            digest = hashlib.sha256(ascii(name).encode()).hexdigest()
            marks.add(mark := f"{digest[:8]}{number:08x}{digest[16:]}")
            sets.add(mark)
            sets.merge(picture, mark)
    return {
        name: chosen for same in sets.subsets() for chosen in [_representative(same & marks or same)] for name in same
    }


def _matches(keys: np.ndarray, rings: Pixels, standing: np.ndarray, asking: np.ndarray) -> Iterable[tuple[int, int]]:
    _, near = KDTree(keys[standing]).query(
        keys[asking], _NEIGHBOURS + 1, eps=_ROUGHNESS, distance_upper_bound=_MAX_KEY_DISTANCE, workers=-1
    )
    rows, columns = np.nonzero(near < len(standing))
    pairs = np.unique(np.sort(np.stack([asking[rows], standing[near[rows, columns]]], 1)), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    for start in range(0, len(pairs), _CHUNK):
        some = pairs[start : start + _CHUNK]
        yield from some[signatures.likeness(rings[some[:, 0]], rings[some[:, 1]]) >= _MIN_LIKENESS].tolist()


def _by_representative(subsets: Iterable[set[str]]) -> dict[str, str]:
    return {name: chosen for same in subsets for chosen in [_representative(same)] for name in same}


def _representative(digests: set[str]) -> str:
    """Chosen by digits that the split does not read, so that a large group is no likelier to land on any side."""
    return min(digests, key=representative_order)
