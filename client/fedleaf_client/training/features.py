"""The hardware, cache and backbones that all labs in one process share."""

import gc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedleaf_client.imaging.views import View
from fedleaf_client.models import pooling
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.training.cache import TrunkCache
from fedleaf_client.training.device import Hardware, is_out_of_memory, pick_hardware
from fedleaf_common.arrays import Floats
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.messages import array_digest

T = TypeVar("T")

_TRUNK_BATCH = {"cpu": 4, "cuda": 16}
"""The views in a trunk's batch. It is padded to this many, since kernels round differently at other sizes."""
_SCORING_BATCH = 32
_REMEMBERED = 12


class _Projected(NamedTuple):
    """What decides the result of `FeatureExtractor.projected`."""

    offset_digest: str
    views_digest: str


class _Moments(NamedTuple):
    """What decides the result of `FeatureExtractor.moments`."""

    views_digest: str


class BackbonePool:
    """One copy of each backbone, however many labs use it."""

    def __init__(self, settings: Settings, cache_folder: Path, progress: Progress, sharers: int = 1) -> None:
        """`sharers` counts the processes that divide the disk cache among them."""
        self.settings = settings
        self.hardware = pick_hardware(settings.device, progress, bfloat16=settings.bfloat16)
        self.cache = TrunkCache(cache_folder, int(settings.cache_gb * 1e9), self.hardware.cache_bytes, sharers)
        self._results: dict[_Projected | _Moments, Floats] = {}
        self._backbones: dict[tuple[str, MemberRecipe], Backbone] = {}
        self._progress = progress

    def backbone(self, name: str, member: MemberRecipe) -> Backbone:
        """The copy that goes by a name. Two members of one ensemble never share one, as they have offsets apart."""
        member = member.model_copy(update={"layers": None})
        if (name, member) not in self._backbones:
            self._backbones[name, member] = backbone = Backbone(member, self.settings.weights)
            self.within_memory(lambda: backbone.move_to(self.hardware.device))
        return self._backbones[name, member]

    def remembered(self, question: _Projected | _Moments, compute: Callable[[], Floats]) -> Floats:
        """One of the last few results, or else a new one. Labs that are parts of one site share their test photos."""
        result = self._results.pop(question) if question in self._results else compute()
        self._results[question] = result
        if len(self._results) > _REMEMBERED:
            del self._results[next(iter(self._results))]
        return result

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do `work`, which must be safe to repeat. If the GPU's memory runs out, drop its cache, then take the CPU."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if self.hardware.device.type == "cpu" or not is_out_of_memory(error):
                    raise
            if self.cache.leave_device():
                self._progress.warn("The GPU is short of memory, so trunk output is now cached on disk only.")
            else:
                self.hardware = pick_hardware("cpu", self._progress, bfloat16=self.settings.bfloat16)
                for backbone in self._backbones.values():
                    backbone.move_to(self.hardware.device)
                self._progress.warn(f"The GPU is out of memory. Going on with the {self.hardware}.")
            gc.collect()
            torch.cuda.empty_cache()


class FeatureExtractor:
    """The backbones of one ensemble, and their trunks' output."""

    def __init__(self, spec: EnsembleSpec, backbone_pool: BackbonePool) -> None:
        self.spec = spec
        self.plan = backbone_pool.settings.plan
        self.backbones = {name: backbone_pool.backbone(name, member) for name, member in spec.backbones.items()}
        self.digests = {name: backbone.pin.digest for name, backbone in self.backbones.items()}
        self.within_memory = backbone_pool.within_memory
        self._backbone_pool = backbone_pool
        self._cache = backbone_pool.cache

    @property
    def hardware(self) -> Hardware:
        """Where the backbones are now."""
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
            if not self._cache.full:
                for other in self._lacking(batch):
                    self._compute(other, batch, pixels)
        rows = [found[view] for view in views]
        if len({row.device for row in rows}) > 1:
            rows = [row.to(self.hardware.device) for row in rows]
        stacked = torch.stack(rows).to(self.hardware.device)
        return stacked.permute(0, 3, 1, 2) if stacked.ndim == 4 else stacked

    def mapped(self, name: str, views: Sequence[View], apply: Callable[[Tensor], Tensor]) -> Floats:
        """The result of `apply` on a trunk's output, worked out in batches and without gradients."""
        batches = (views[start : start + _SCORING_BATCH] for start in range(0, len(views), _SCORING_BATCH))
        with torch.no_grad():
            return torch.cat([apply(self.features(name, batch)) for batch in batches]).cpu().numpy()

    def projected(self, name: str, offset: Floats, views: Sequence[View]) -> Floats:
        """A backbone's output before the head, at an offset."""

        def compute() -> Floats:
            with self.backbones[name].using(offset) as model:
                return self.mapped(name, views, model.from_trunk)

        if not views[0].exact:
            return compute()
        return self._backbone_pool.remembered(_Projected(array_digest(offset), self._digest(name, views)), compute)

    def moments(self, name: str, views: Sequence[View]) -> Floats:
        """The mean and the deviation of each channel of a trunk's output."""

        def compute() -> Floats:
            return self.mapped(name, views, lambda features: pooling.moments(features.float()))

        if not views[0].exact:
            return compute()
        return self._backbone_pool.remembered(_Moments(self._digest(name, views)), compute)

    def _digest(self, name: str, views: Sequence[View]) -> str:
        return hashlib.sha256(" ".join(self._key(name, view) for view in views).encode()).hexdigest()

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
        """Run a trunk and cache its output. Maps are kept with their channels last, as the tail reads them."""
        exact = views[0].exact
        with torch.no_grad(), self.hardware.autocast(exact=exact):
            output = self.backbones[name].trunk_output(pixels)[: len(views)]
        output = output.to(torch.float32 if exact else self.hardware.dtype)
        rows = list(output.permute(0, 2, 3, 1) if output.ndim == 4 else output)
        for view, row in zip(views, rows, strict=True):
            self._cache.put(self._key(name, view), row)
        return rows

    def _key(self, name: str, view: View) -> str:
        prefix = _prefix(self.digests[name], self.hardware)
        key = f"{prefix}/{view.photo.digest}-{view.transform.key(view.number)}"
        return f"{key}-exact" if view.exact else key


@cache
def _prefix(backbone_digest: str, hardware: Hardware) -> str:
    return hashlib.sha256(f"{backbone_digest} {hardware}".encode()).hexdigest()[:16]
