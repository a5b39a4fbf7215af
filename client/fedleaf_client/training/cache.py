"""Trunk output on disk, so that a photo's view passes through each trunk once."""

from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor


class TrunkCache:
    """A bounded store that never changes a result: what does not fit, or cannot be read back, is computed again."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._room = limit_bytes - sum(path.stat().st_size for path in folder.rglob("*.safetensors"))

    @property
    def full(self) -> bool:
        return self._room <= 0

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def get(self, key: str) -> Tensor | None:
        try:
            return safetensors.torch.load(self._path(key).read_bytes())["features"]
        except (OSError, SafetensorError):
            return None

    def put(self, key: str, features: Tensor) -> None:
        data, path = safetensors.torch.save({"features": features.contiguous()}), self._path(key)
        self._room -= len(data)
        if self._room < 0:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except OSError:
            self._room = 0
            with suppress(OSError):
                path.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"
