"""Our side: the product's own simulation, with a stopwatch on it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch

from fedleaf_client.models.backbone import Backbone
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import updates
from fedleaf_common.arrays import Floats
from fedleaf_common.config.recipe import Recipe, load_recipe
from fedleaf_common.progress import Progress
from fedleaf_common.secure_sum.terms import MIN_LABS
from fedleaf_common.storage import files
from fedleaf_simulations import setup, simulate
from fedleaf_simulations.bench.records import Ours, Task
from fedleaf_simulations.request import SimulationRequest

RESULT_FILE = "ours.json"
_MASKED_ROUNDS = 4


def recipe() -> Recipe:
    """The default recipe's MobileNetV3 alone."""
    default = load_recipe("default")
    return default.model_copy(update={"members": default.members[:1]})


def run(task: Task, folder: Path, started: float) -> None:
    """Run the simulation, and store its times and accuracies in `folder`. `started` is when this process was."""
    settings = task.settings.model_copy(update={"export": False})
    request = SimulationRequest(task.photos, folder / "run", settings, recipe=recipe(), cache=folder / "cache")
    simulation = setup.prepare(request, Progress(quiet=True))
    trainers = simulation.trainers
    stopwatch = _Stopwatch(trainers, trainers[0].extractor.backbones[task.backbone])
    seconds = []
    worked = []
    offsets_by_round = []

    def after_round(round_number: int, offsets: Mapping[str, Floats]) -> None:
        seconds.append(time.time() - started)
        worked.append(stopwatch.seconds)
        offsets_by_round.append(offsets[task.backbone].astype(updates.OFFSET))

    results = simulate.perform(simulation, Progress(quiet=True), after_round)
    masked_seconds = _masked_seconds(request, folder / "masked") if len(trainers) >= MIN_LABS else None
    measured = Ours(
        seconds=seconds,
        accuracy=[_accuracy(trainers, task.backbone, offset) for offset in offsets_by_round],
        hardware=str(trainers[0].extractor.hardware),
        bare_seconds=median(sum(_bare_seconds(trainer, task.backbone) for trainer in trainers) for _ in range(3)),
        coordination_seconds=median(np.diff(seconds) - np.diff(worked)),
        masked_seconds=masked_seconds,
        upload_bytes=max(lab.upload_bytes_per_round for lab in results.labs.values()),
        download_bytes=max(lab.download_bytes_per_round for lab in results.labs.values()),
    )
    files.save(folder / RESULT_FILE, measured)


class _Stopwatch:
    """The seconds that some trainers spend in training and validation, less those that only move weights about.

    It wraps the methods of these objects, not of their classes.
    """

    def __init__(self, trainers: Sequence[LocalTrainer], backbone: Backbone) -> None:
        self.seconds = 0.0
        for trainer in trainers:
            self._watch(trainer, ("train", "logits"), sign=1)
        self._watch(backbone, ("_load", "change"), sign=-1)

    def _watch(self, owner: object, methods: Sequence[str], sign: int) -> None:
        for name in methods:
            setattr(owner, name, partial(self._timed, getattr(owner, name), sign))

    def _timed(self, work: Callable[..., object], sign: int, /, *arguments: object, **options: object) -> object:
        started = time.perf_counter()
        try:
            return work(*arguments, **options)
        finally:
            self.seconds += sign * (time.perf_counter() - started)


def _masked_seconds(request: SimulationRequest, out: Path) -> float:
    """The seconds of a typical round of the same simulation under masks."""
    settings = request.settings.model_copy(update={"masking": True, "rounds": _MASKED_ROUNDS})
    simulation = setup.prepare(replace(request, out=out, settings=settings), Progress(quiet=True))
    ends: list[float] = []
    simulate.perform(simulation, Progress(quiet=True), lambda round_number, offsets: ends.append(time.time()))
    return float(median(np.diff(ends)))


def _bare_seconds(trainer: LocalTrainer, name: str) -> float:
    """The seconds that a round's batches take through the tail and back, with their features at hand."""
    backbone = trainer.extractor.backbones[name]
    hardware = trainer.extractor.hardware
    batches = [trainer.extractor.features(name, views) for views in trainer.batches(trainer.own_pipeline, 1)]
    with backbone.using(np.zeros(backbone.pin.length, np.float32)) as model:
        started = time.perf_counter()
        for features in batches:
            model.zero_grad()
            loss = model.from_trunk(features).square().mean()
            loss.backward()  # type: ignore[no-untyped-call]
        if hardware.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started


def _accuracy(trainers: Sequence[LocalTrainer], name: str, offset: Floats) -> float:
    """The mean test accuracy, as for the peer: afterwards, in float32, over the classes that any lab trained."""
    distinct = {photo.digest: photo for trainer in trainers for photo in trainer.dataset.on("test")}
    rows = trainers[0].projected(name, offset, list(distinct.values()), exact=True)
    projected = dict(zip(distinct, rows, strict=True))
    trained = {trainer.dataset.classes[label].key for trainer in trainers for label in trainer.own}
    accuracies = []
    for trainer in trainers:
        photos = trainer.dataset.on("test")
        if not photos:
            continue
        known = np.array([leaf_class.key in trained for leaf_class in trainer.dataset.classes])
        logits = np.where(known, np.array([projected[photo.digest] for photo in photos]) @ trainer.anchors.T, -np.inf)
        accuracies.append(float((logits.argmax(1) == trainer.truth(photos)).mean()))
    return fmean(accuracies)
