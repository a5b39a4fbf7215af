"""Trunk output on disk, so that a photo's view passes through each trunk once."""

from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fedleaf_common import files


class TrunkCache:
    """A bounded store that never changes a result: what does not fit, or cannot be read back, is computed again.

    It never takes the last of a disk, and gives space back when something else does.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._room = limit_bytes - sum(path.stat().st_size for path in self._stored())
        self.full = self._room <= 0
        self.make_way()

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def get(self, key: str) -> Tensor | None:
        try:
            return safetensors.torch.load(self._path(key).read_bytes())["features"]
        except (OSError, SafetensorError):
            return None

    def put(self, key: str, features: Tensor) -> None:
        if self.full:
            return
        data, path = safetensors.torch.save({"features": features.contiguous()}), self._path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.full = len(data) > min(self._room, files.spare_bytes(self._folder))
            self._room -= 0 if self.full else path.write_bytes(data)
        except OSError:
            self.full = True
            with suppress(OSError):
                path.unlink()

    def make_way(self) -> None:
        """Delete the newest entries, which are the least used, while the cache is over its limit or the disk short."""
        with suppress(OSError):
            owed = -min(self._room, files.spare_bytes(self._folder))
            for path in sorted(self._stored(), key=lambda path: -path.stat().st_mtime) if owed > 0 else ():
                size, self.full = path.stat().st_size, True
                path.unlink()
                self._room += size
                if (owed := owed - size) <= 0:
                    return

    def _stored(self) -> list[Path]:
        return list(self._folder.rglob("*.safetensors"))

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"
