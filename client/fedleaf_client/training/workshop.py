"""The hardware, cache and backbones that all labs in one process share."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedleaf_client.training.backbone import Backbone
from fedleaf_client.training.cache import TrunkCache
from fedleaf_client.training.device import pick_hardware
from fedleaf_client.training.views import View
from fedleaf_common.arrays import Floats
from fedleaf_common.config import Settings
from fedleaf_common.design import Design
from fedleaf_common.recipe import MemberRecipe

_TRUNK_BATCH = {"cpu": 4, "cuda": 16}
"""Always exactly this many: kernels round differently at other sizes, and a view must not depend on its company."""
_SCORING_BATCH = 32
_RECENT = 12


class Stock:
    """One copy of each backbone, however many labs use it."""

    def __init__(self, settings: Settings, cache_folder: Path, sharers: int = 1) -> None:
        """`sharers` counts the processes that divide the cache's limits among them."""
        self.settings, self.hardware = settings, pick_hardware(settings.device, bfloat16=settings.bfloat16)
        self.cache = TrunkCache(cache_folder, int(settings.cache_gb * 1e9), self.hardware.cache_bytes(), sharers)
        self._backbones: dict[MemberRecipe, Backbone] = {}
        self.recent: dict[str, Floats] = {}

    def backbone(self, member: MemberRecipe) -> Backbone:
        member = member.model_copy(update={"layers": None})
        if member not in self._backbones:
            self._backbones[member] = Backbone(member, self.settings.weights, self.hardware.device)
        return self._backbones[member]


class Workshop:
    """The backbones of one design, and their trunks' output."""

    def __init__(self, design: Design, stock: Stock) -> None:
        self.design, self.plan, self.hardware, self._cache = design, stock.settings.plan, stock.hardware, stock.cache
        self._recent = stock.recent
        self.backbones = {name: stock.backbone(member) for name, member in design.backbones.items()}
        self.digests = {name: backbone.pin.digest for name, backbone in self.backbones.items()}
        self._batch = _TRUNK_BATCH[self.hardware.device.type]
        self._prefixes = {
            name: hashlib.sha256(f"{digest} {self.hardware}".encode()).hexdigest()[:16]
            for name, digest in self.digests.items()
        }

    def prepare(self, views: Sequence[View], advance: Callable[[], None]) -> None:
        """Cache views for every trunk that sees them while there is room, decoding and augmenting each once."""
        for batch in self._batches(views):
            if not self._cache.full and (names := self._lacking(batch)):
                pixels = self._pixels(batch)
                for name in names:
                    self._compute(name, batch, pixels)
            for _ in batch:
                advance()

    def uncached(self, views: Sequence[View]) -> list[View]:
        """The distinct views that `prepare` has yet to store."""
        distinct = {(view.viewer, view.photo.digest, view.number, view.exact): view for view in views}.values()
        return [view for view in distinct if self._lacking([view])]

    def features(self, name: str, views: Sequence[View]) -> Tensor:
        """One trunk's output for a batch, on the device. A view that is new is cached for the other trunks too."""
        self._cache.make_way()
        found = {view: kept for view in views if (kept := self._cache.get(self._key(name, view))) is not None}
        missing = [view for view in views if view not in found]
        for batch in self._batches(missing):
            pixels = self._pixels(batch)
            found.update(zip(batch, self._compute(name, batch, pixels), strict=True))
            for other in [] if self._cache.full else self._lacking(batch):
                self._compute(other, batch, pixels)
        rows, device = [found[view] for view in views], self.hardware.device
        stacked = torch.stack([row.to(device) for row in rows] if len({row.device for row in rows}) > 1 else rows).to(
            device
        )
        return stacked.permute(0, 3, 1, 2) if stacked.ndim == 4 else stacked

    def mapped(self, name: str, views: Sequence[View], apply: Callable[[Tensor], Tensor], what: str = "") -> Floats:
        """`apply` to a trunk's output, in batches. If `what` names it, labs with the same photos share the result."""
        key = hashlib.sha256(" ".join([what, *(self._key(name, view) for view in views)]).encode()).hexdigest()
        if (result := self._recent.pop(key, None)) is None:
            batches = (views[start : start + _SCORING_BATCH] for start in range(0, len(views), _SCORING_BATCH))
            with torch.no_grad():
                result = torch.cat([apply(self.features(name, batch)) for batch in batches]).cpu().numpy()
        if what:
            self._recent[key] = result
            for old in list(self._recent)[:-_RECENT]:
                del self._recent[old]
        return result

    def _lacking(self, views: Sequence[View]) -> list[str]:
        return [n for n in views[0].viewer.backbones if not all(self._cache.has(self._key(n, view)) for view in views)]

    def _batches(self, views: Sequence[View]) -> Iterator[list[View]]:
        for kind in dict.fromkeys((view.viewer, view.exact) for view in views):
            alike = [view for view in views if (view.viewer, view.exact) == kind]
            yield from (alike[start : start + self._batch] for start in range(0, len(alike), self._batch))

    def _pixels(self, views: Sequence[View]) -> Tensor:
        size = views[0].viewer.preparation.size
        pixels = np.zeros((self._batch, size, size, 3), np.uint8)
        pixels[: len(views)] = [view.viewer.pixels(view.photo, view.number) for view in views]
        return torch.from_numpy(pixels).to(self.hardware.device)

    def _compute(self, name: str, views: Sequence[View], pixels: Tensor) -> list[Tensor]:
        """Feature maps are kept with their channels last, the order in which the tail reads them."""
        exact = views[0].exact
        with torch.no_grad(), self.hardware.autocast(exact=exact):
            output = self.backbones[name].features(pixels)[: len(views)]
        output = output.to(torch.float32 if exact else self.hardware.dtype)
        rows = list(output.permute(0, 2, 3, 1) if output.ndim == 4 else output)
        for view, row in zip(views, rows, strict=True):
            self._cache.put(self._key(name, view), row)
        return rows

    def _key(self, name: str, view: View) -> str:
        return f"{self._prefixes[name]}/{view.photo.digest}-{view.viewer.key(view.number)}{'-exact' * view.exact}"
