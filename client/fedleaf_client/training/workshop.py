"""The backbones, hardware and cache that all labs in one process share."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedleaf_client.training.backbone import Backbone
from fedleaf_client.training.cache import TrunkCache
from fedleaf_client.training.device import pick_hardware
from fedleaf_client.training.pretrained import weights_file
from fedleaf_client.training.views import View, Viewer
from fedleaf_common.config import Recipe, Settings

_TRUNK_BATCH = {"cpu": 4, "cuda": 16}
"""Always exactly this many: kernels round differently at other sizes, and a view must not depend on its company."""


class Workshop:
    def __init__(self, recipe: Recipe, settings: Settings, cache_folder: Path) -> None:
        self.recipe, self.plan = recipe, settings.plan
        self.hardware = pick_hardware(settings.device, bfloat16=settings.bfloat16)
        self.size = max(member.size for member in recipe.members)
        self.backbones = {
            member.backbone: Backbone(member, weights_file(member.backbone, settings.weights), self.hardware.device)
            for member in recipe.members
        }
        self.digests = {name: backbone.pin.digest for name, backbone in self.backbones.items()}
        self._viewer = Viewer(recipe.augmentation, self.size, settings.seed)
        self._cache = TrunkCache(cache_folder, int(settings.cache_gb * 1e9))
        self._batch = _TRUNK_BATCH[self.hardware.device.type]
        shared = f"{recipe.augmentation} {self.size} {settings.seed} {self.hardware}"
        self._prefixes = {
            name: hashlib.sha256(f"{digest} {shared}".encode()).hexdigest()[:16]
            for name, digest in self.digests.items()
        }

    def prepare(self, views: Sequence[View], advance: Callable[[], None]) -> None:
        """Cache views for every trunk while there is room, decoding and augmenting each once."""
        for batch in self._batches(views):
            if not self._cache.full:
                pixels = self._pixels(batch)
                for name in self.backbones:
                    self._compute(name, batch, pixels)
            for _ in batch:
                advance()

    def uncached(self, views: Sequence[View]) -> list[View]:
        """The distinct views that `prepare` has yet to store."""
        distinct = {(view.photo.digest, view.number, view.exact): view for view in views}.values()
        return [view for view in distinct if not all(self._cache.has(self._key(name, view)) for name in self.backbones)]

    def features(self, name: str, views: Sequence[View]) -> Tensor:
        """One trunk's output for a batch, on the device."""
        found = {view: kept for view in views if (kept := self._cache.get(self._key(name, view))) is not None}
        missing = [view for view in views if view not in found]
        for batch in self._batches(missing):
            found.update(zip(batch, self._compute(name, batch, self._pixels(batch)), strict=True))
        stacked = torch.stack([found[view] for view in views]).to(self.hardware.device)
        return stacked.permute(0, 3, 1, 2) if stacked.ndim == 4 else stacked

    def _batches(self, views: Sequence[View]) -> Iterator[list[View]]:
        for exact in (False, True):
            alike = [view for view in views if view.exact == exact]
            yield from (alike[start : start + self._batch] for start in range(0, len(alike), self._batch))

    def _pixels(self, views: Sequence[View]) -> Tensor:
        pixels = np.zeros((self._batch, self.size, self.size, 3), np.uint8)
        pixels[: len(views)] = [self._viewer.pixels(view) for view in views]
        return torch.from_numpy(pixels).to(self.hardware.device)

    def _compute(self, name: str, views: Sequence[View], pixels: Tensor) -> list[Tensor]:
        """Feature maps are kept with their channels last, the order in which the tail reads them."""
        exact = views[0].exact
        with torch.no_grad(), self.hardware.autocast(exact=exact):
            output = self.backbones[name].features(pixels)[: len(views)]
        output = output.to("cpu", torch.float32 if exact else self.hardware.dtype)
        rows = list(output.permute(0, 2, 3, 1) if output.ndim == 4 else output)
        for view, row in zip(views, rows, strict=True):
            self._cache.put(self._key(name, view), row)
        return rows

    def _key(self, name: str, view: View) -> str:
        return f"{self._prefixes[name]}/{view.photo.digest}-{view.number}{'-exact' * view.exact}"
