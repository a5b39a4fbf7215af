"""Trunk output in memory and on disk, so that a photo's view passes through each trunk once."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from fedleaf_client.training.device import Hardware
from fedleaf_common.storage.disk_cache import DiskCache

FEATURES_FOLDER = "features"
"""The cache's folder, in the user's cache folder or in a lab's home."""
FILE_NAME = "features.sqlite"


class TrunkCache:
    """A bounded store that never changes a result: what does not fit, or comes back damaged, is computed again.

    Entries go to the disk, where later runs find them. The first ones are also held on the device, as far as the
    hardware has room when the first one comes. A CPU holds only vectors: maps are large, and the system caches files.
    """

    def __init__(self, folder: Path, limit_bytes: int, hardware: Callable[[], Hardware]) -> None:
        self.disk = DiskCache(folder / FILE_NAME, limit_bytes)
        self._hardware = hardware
        self._held: dict[str, Tensor] = {}

    @cached_property
    def _device_room(self) -> int:
        return self._hardware().cache_bytes()

    def has_room(self, like: Tensor) -> bool:
        """Whether an entry of this shape and type can still be stored."""
        return not self.disk.full or self._can_hold(like)

    def absent(self, keys: Collection[str]) -> set[str]:
        """The keys that are not stored. The others are kept for this run, though one may prove damaged."""
        not_held = {key for key in keys if key not in self._held}
        return not_held - self.disk.claim(not_held)

    def get(self, keys: Collection[str], like: Tensor) -> dict[str, Tensor]:
        """The entries that are stored and whole. All have the shape and type of `like`."""
        found = {key: self._held[key] for key in keys if key in self._held}
        if not_held := [key for key in keys if key not in found]:
            self.disk.make_way()
            for key, data in self.disk.get(not_held).items():
                found[key] = self._hold(key, torch.frombuffer(bytearray(data), dtype=like.dtype).view(like.shape))
        return found

    def put(self, entries: Mapping[str, Tensor]) -> None:
        """Store entries, as far as there is room."""
        for key, features in entries.items():
            self._hold(key, features)
        if not self.disk.full:
            self.disk.put({key: to_bytes(features) for key, features in entries.items()})

    def leave_device(self) -> bool:
        """Give the device's memory back for good. Returns whether the cache held any."""
        held = bool(self._held)
        self._held = {}
        self._device_room = 0
        return held

    def _can_hold(self, features: Tensor) -> bool:
        is_worth_it = features.ndim == 1 or self._hardware().device.type != "cpu"
        return is_worth_it and features.nbytes <= self._device_room

    def _hold(self, key: str, features: Tensor) -> Tensor:
        """Keep a copy on the device if it fits. Returns that copy, or else the features as they came."""
        if key not in self._held and self._can_hold(features):
            self._held[key] = features.to(self._hardware().device, copy=True, memory_format=torch.contiguous_format)
            self._device_room -= features.nbytes
        return self._held.get(key, features)


def to_bytes(features: Tensor) -> bytes:
    """A tensor's values, row by row."""
    return features.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
