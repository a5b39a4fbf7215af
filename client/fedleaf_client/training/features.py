"""The hardware, cache and backbones that all labs in one process share."""

import gc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedleaf_client.imaging.views import View
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.training.cache import TrunkCache
from fedleaf_client.training.device import Hardware, is_out_of_memory, pick_hardware
from fedleaf_common.arrays import Floats
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress

T = TypeVar("T")

_TRUNK_BATCH = {"cpu": 4, "cuda": 16}
"""Always exactly this many: kernels round differently at other sizes, and a view must not depend on its company."""
_SCORING_BATCH = 32
_RECENT = 12


class BackbonePool:
    """One copy of each backbone, however many labs use it."""

    def __init__(self, settings: Settings, cache_folder: Path, progress: Progress, sharers: int = 1) -> None:
        """`sharers` counts the processes that divide the disk cache among them."""
        self.settings = settings
        self.hardware = pick_hardware(settings.device, progress, bfloat16=settings.bfloat16)
        self.cache = TrunkCache(cache_folder, int(settings.cache_gb * 1e9), self.hardware.cache_bytes, sharers)
        self.recent: dict[str, Floats] = {}
        self._backbones: dict[MemberRecipe, Backbone] = {}
        self._progress = progress

    def backbone(self, member: MemberRecipe) -> Backbone:
        member = member.model_copy(update={"layers": None})
        if member not in self._backbones:
            self._backbones[member] = backbone = Backbone(member, self.settings.weights)
            self.within_memory(lambda: backbone.move_to(self.hardware.device))
        return self._backbones[member]

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do `work`, which must be safe to repeat. If the GPU's memory runs out, drop its cache, then take the CPU."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if self.hardware.device.type == "cpu" or not is_out_of_memory(error):
                    raise
            if self.cache.leave_device():
                self._progress.note("The GPU is short of memory, so trunk output is now cached on disk only.")
            else:
                self.hardware = pick_hardware("cpu", self._progress, bfloat16=self.settings.bfloat16)
                for backbone in self._backbones.values():
                    backbone.move_to(self.hardware.device)
                self._progress.note(f"The GPU is out of memory. Going on with the {self.hardware}.")
            gc.collect()
            torch.cuda.empty_cache()


class FeatureExtractor:
    """The backbones of one ensemble, and their trunks' output."""

    def __init__(self, spec: EnsembleSpec, backbone_pool: BackbonePool) -> None:
        self.spec = spec
        self.plan = backbone_pool.settings.plan
        self.backbones = {name: backbone_pool.backbone(member) for name, member in spec.backbones.items()}
        self.digests = {name: backbone.pin.digest for name, backbone in self.backbones.items()}
        self.within_memory = backbone_pool.within_memory
        self._backbone_pool = backbone_pool
        self._cache = backbone_pool.cache
        self._recent = backbone_pool.recent

    @property
    def hardware(self) -> Hardware:
        return self._backbone_pool.hardware

    @property
    def _batch(self) -> int:
        return _TRUNK_BATCH[self.hardware.device.type]

    def prepare(self, views: Sequence[View], advance: Callable[[], None]) -> None:
        """Cache views for every trunk that sees them while there is room, decoding and augmenting each once."""
        for batch in self._batches(views):
            self.within_memory(partial(self._store, batch))
            for _ in batch:
                advance()

    def _store(self, views: Sequence[View]) -> None:
        for batch in self._batches(views):  # A batch for the GPU makes several for the CPU.
            if not self._cache.full and (names := self._lacking(batch)):
                pixels = self._pixels(batch)
                for name in names:
                    self._compute(name, batch, pixels)

    def uncached(self, views: Sequence[View]) -> list[View]:
        """The distinct views that `prepare` has yet to store."""
        distinct = {(view.transform, view.photo.digest, view.number, view.exact): view for view in views}.values()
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
        return [
            n for n in views[0].transform.backbones if not all(self._cache.has(self._key(n, view)) for view in views)
        ]

    def _batches(self, views: Sequence[View]) -> Iterator[list[View]]:
        for kind in dict.fromkeys((view.transform, view.exact) for view in views):
            alike = [view for view in views if (view.transform, view.exact) == kind]
            size = self._batch
            yield from (alike[start : start + size] for start in range(0, len(alike), size))

    def _pixels(self, views: Sequence[View]) -> Tensor:
        size = views[0].transform.preparation.size
        pixels = np.zeros((self._batch, size, size, 3), np.uint8)
        pixels[: len(views)] = [view.transform.pixels(view.photo, view.number) for view in views]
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
        prefix = _prefix(self.digests[name], self.hardware)
        return f"{prefix}/{view.photo.digest}-{view.transform.key(view.number)}{'-exact' * view.exact}"


@cache
def _prefix(backbone_digest: str, hardware: Hardware) -> str:
    return hashlib.sha256(f"{backbone_digest} {hardware}".encode()).hexdigest()[:16]
