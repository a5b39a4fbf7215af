"""Trunk output on the device or on disk, so that a photo's view passes through each trunk once."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fedleaf_common.storage import files


class TrunkCache:
    """A bounded store that never changes a result: what does not fit, or comes back damaged, is computed again.

    It never takes the last of a disk, and gives space back when something else does. The first entries stay where they
    were computed, and never reach the disk: as many bytes as `device_bytes` allows when the first one comes.
    """

    def __init__(self, folder: Path, limit_bytes: int, device_bytes: Callable[[], int], sharers: int = 1) -> None:
        """`sharers` counts the processes that divide the disk's limit among them."""
        self._folder = folder
        self._device_bytes = device_bytes
        self._held: dict[str, Tensor] = {}
        self._room = (limit_bytes - sum(path.stat().st_size for path in self._stored())) // sharers
        self._disk_full = self._room <= 0
        self.make_way()

    @cached_property
    def _device_room(self) -> int:
        return self._device_bytes()

    @property
    def full(self) -> bool:
        """Whether nothing more can be stored."""
        return self._disk_full and not self._device_room

    def has(self, key: str) -> bool:
        """Whether an entry is stored, though it may prove damaged."""
        return key in self._held or self._path(key).exists()

    def get(self, key: str) -> Tensor | None:
        """An entry, or None if it is absent or damaged."""
        if key in self._held:
            return self._held[key]
        try:
            data = self._path(key).read_bytes()
        except OSError:
            return None
        with suppress(SafetensorError, KeyError):
            stored = safetensors.torch.load(data)
            if stored["crc32"].item() == _checksum(key, stored["features"]):
                return stored["features"]
        with suppress(OSError):
            self._path(key).unlink()
            self._room += len(data)
            self._disk_full = False
        return None

    def put(self, key: str, features: Tensor) -> None:
        """Store an entry, if there is room for it."""
        if features.nbytes <= self._device_room:
            self._held[key] = features.clone(memory_format=torch.contiguous_format)
            self._device_room -= features.nbytes
            return
        self._device_room = 0
        if self._disk_full:
            return
        features = features.cpu().contiguous()
        data = safetensors.torch.save({"features": features, "crc32": torch.tensor(_checksum(key, features))})
        path = self._path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._disk_full = len(data) > min(self._room, files.spare_bytes(self._folder))
            if not self._disk_full:
                self._room -= path.write_bytes(data)
        except OSError:
            self._disk_full = True
            with suppress(OSError):
                path.unlink()

    def leave_device(self) -> bool:
        """Give the device's memory back for good. Returns whether the cache held any."""
        held = bool(self._held)
        self._held = {}
        self._device_room = 0
        return held

    def make_way(self) -> None:
        """Delete the newest entries, which are the least used, while the cache is over its limit or the disk short."""
        with suppress(OSError):
            owed = -min(self._room, files.spare_bytes(self._folder))
            if owed <= 0:
                return
            for path in sorted(self._stored(), key=lambda path: -path.stat().st_mtime):
                size = path.stat().st_size
                self._disk_full = True
                path.unlink()
                self._room += size
                owed -= size
                if owed <= 0:
                    return

    def _stored(self) -> list[Path]:
        return list(self._folder.rglob("*.safetensors"))

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"


def _checksum(key: str, features: Tensor) -> int:
    described = zlib.crc32(f"{key} {features.dtype} {tuple(features.shape)}".encode())
    return zlib.crc32(features.flatten().view(torch.uint8).numpy().data, described)
