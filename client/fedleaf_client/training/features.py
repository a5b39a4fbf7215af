"""The hardware, cache and backbones that all labs in one process share."""

import gc
import hashlib
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fedleaf_client.imaging.views import View
from fedleaf_client.models import pooling
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.training import passes
from fedleaf_client.training.cache import TrunkCache
from fedleaf_client.training.device import Hardware, is_out_of_memory, pick_hardware
from fedleaf_client.training.passes import Output
from fedleaf_client.training.trunks import Trunk, TrunkRunner
from fedleaf_common.arrays import Floats
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.messages import array_digest

T = TypeVar("T")

_SCORING_BATCH = 32
_STORED_TOGETHER = 64
_REMEMBERED_BYTES = 100 * 10**6


class _Projected(NamedTuple):
    """What decides the result of `FeatureExtractor.projected`."""

    backbone: Backbone
    offset_digest: str
    views_digest: str


class _Moments(NamedTuple):
    """What decides the result of `FeatureExtractor.moments`."""

    views_digest: str


class BackbonePool:
    """One copy of each backbone, however many labs use it."""

    def __init__(self, settings: Settings, cache_folder: Path, progress: Progress) -> None:
        self.settings = settings
        self.hardware = pick_hardware(settings.device, progress, bfloat16=settings.bfloat16)
        self.cache = TrunkCache(cache_folder, int(settings.cache_gb * 1e9), lambda: self.hardware)
        if not self.cache.disk.is_usable:
            progress.warn(f"{cache_folder} cannot be written, so photos may pass through the backbones many times.")
        self._results: dict[_Projected | _Moments, Floats] = {}
        self._backbones: dict[tuple[str, MemberRecipe], Backbone] = {}
        self._trunks: dict[Backbone, Trunk] = {}
        self._progress = progress

    def backbone(self, name: str, member: MemberRecipe) -> Backbone:
        """The copy that goes by a name. Two members of one ensemble never share one, as they have offsets apart."""
        member = member.model_copy(update={"layers": None})
        if (name, member) not in self._backbones:
            self._backbones[name, member] = backbone = Backbone(member, self.settings.weights)
            self._trunks[backbone] = Trunk(backbone)
            self.within_memory(lambda: backbone.move_to(self.hardware.device))
        return self._backbones[name, member]

    def runner(self, backbone: Backbone, side: int, *, exact: bool) -> TrunkRunner:
        """The way to a backbone's trunk output on the present hardware, for pictures of one side."""
        return self._trunks[backbone].runner(self.hardware, side, exact=exact)

    def remembered(self, question: _Projected | _Moments, compute: Callable[[], Floats]) -> Floats:
        """A recent result, or else a new one. Labs that are parts of one site share their test photos."""
        result = self._results.pop(question) if question in self._results else compute()
        self._results[question] = result
        while sum(kept.nbytes for kept in self._results.values()) > _REMEMBERED_BYTES:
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
    def offered(self) -> list[str]:
        """The backbones that the lab lets a run share. With local heads, a solved one could gain nothing."""
        return [name for name in self.backbones if not (self.plan.local_heads and name in self.spec.solved)]

    def prepare(self, views: Sequence[View], advance: Callable[[], None]) -> None:
        """Cache views for every trunk that sees them while there is room. `advance` is called once for each view."""
        unreported = set(views)

        def report(view: View) -> None:
            if view in unreported:
                unreported.remove(view)
                advance()

        self.within_memory(partial(self._store, views, report))
        for _ in unreported:
            advance()

    def uncached(self, views: Sequence[View]) -> list[View]:
        """The distinct views that `prepare` has yet to store. What is cached of the others stays for this run."""
        return self.within_memory(lambda: list(self._lacking(views)))

    def features(self, name: str, views: Sequence[View]) -> Tensor:
        """One trunk's output for a batch of like views, on the device. New views are cached for all their trunks."""
        runner = self._runner(name, views[0])
        keys = [_key(runner, view) for view in views]
        found = self._cache.get(keys, runner.like)
        if missing := list({key: view for key, view in zip(keys, views, strict=True) if key not in found}.values()):
            lacking = self._lacking(missing)
            work = {view: list(dict.fromkeys([runner, *lacking.get(view, ())])) for view in missing}
            for stored in self._computed(work):
                found |= {_key(output.runner, output.view): output.features for output in stored}
        rows = [found[key] for key in keys]
        if len({row.device for row in rows}) > 1:
            rows = [row.to(self.hardware.device) for row in rows]
        stacked = torch.stack(rows).to(self.hardware.device)
        return stacked.permute(0, 3, 1, 2) if stacked.ndim == 4 else stacked

    def mapped(self, name: str, views: Sequence[View], apply: Callable[[Tensor], Tensor]) -> Floats:
        """The result of `apply` on a trunk's output, worked out in batches and without gradients."""
        if views[0].exact:  # These may be new, and threads work further ahead on all of them than on a batch.
            self._store(views, lambda view: None)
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
        question = _Projected(self.backbones[name], array_digest(offset), self._digest(name, views))
        return self._backbone_pool.remembered(question, compute)

    def moments(self, name: str, views: Sequence[View]) -> Floats:
        """The mean and the deviation of each channel of a trunk's output."""

        def compute() -> Floats:
            return self.mapped(name, views, lambda features: pooling.moments(features.float()))

        if not views[0].exact:
            return compute()
        return self._backbone_pool.remembered(_Moments(self._digest(name, views)), compute)

    def _digest(self, name: str, views: Sequence[View]) -> str:
        runner = self._runner(name, views[0])
        return hashlib.sha256(" ".join(_key(runner, view) for view in views).encode()).hexdigest()

    def _runner(self, name: str, view: View) -> TrunkRunner:
        return self._backbone_pool.runner(self.backbones[name], view.transform.preparation.size, exact=view.exact)

    def _lacking(self, views: Sequence[View]) -> dict[View, list[TrunkRunner]]:
        """For each view, the trunks whose output is not cached but could be. No output is listed twice."""
        wanted: dict[str, tuple[View, TrunkRunner]] = {}
        for view in views:
            for name in view.transform.seen_by(view):
                runner = self._runner(name, view)
                wanted.setdefault(_key(runner, view), (view, runner))
        absent = self._cache.absent(wanted)
        lacking: dict[View, list[TrunkRunner]] = {}
        for key, (view, runner) in wanted.items():
            if key in absent and self._cache.has_room(runner.like):
                lacking.setdefault(view, []).append(runner)
        return lacking

    def _store(self, views: Sequence[View], report: Callable[[View], None]) -> None:
        """Cache what is lacking of some views, until there is no more room."""
        with closing(self._computed(self._lacking(views))) as lots:
            for lot in lots:
                for output in lot:
                    report(output.view)
                if not any(self._cache.has_room(output.runner.like) for output in lot):
                    return

    def _computed(self, work: Mapping[View, Sequence[TrunkRunner]]) -> Generator[list[Output], None, None]:
        """Run trunks, and cache their output. It comes in the lots in which it is stored."""
        with closing(passes.outputs_of(work, self.hardware.threads)) as outputs:
            while lot := list(islice(outputs, _STORED_TOGETHER)):
                self._cache.put({_key(output.runner, output.view): output.features for output in lot})
                yield lot


def _key(runner: TrunkRunner, view: View) -> str:
    """A name for all that decides a trunk's output."""
    return f"{runner.identity}/{view.photo.digest}-{view.transform.key(view.number)}"
