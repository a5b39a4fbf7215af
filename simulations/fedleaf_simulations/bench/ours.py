"""Our side: the product's own simulation, with a stopwatch on it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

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
from fedleaf_simulations.setup import SimulationRequest

RESULT_FILE = "ours.json"
_MASKED_ROUNDS = 4


def recipe() -> Recipe:
    """The default recipe's MobileNetV3 alone."""
    default = load_recipe("default")
    return default.model_copy(update={"members": default.members[:1]})


def run(task: Task, folder: Path, started: float) -> None:
    quiet, name = Progress(quiet=True), task.backbone
    settings = task.settings.model_copy(update={"export": False})
    order = SimulationRequest(task.photos, folder / "run", settings, recipe=recipe(), cache=folder / "cache")
    stage, seconds, worked, kept = setup.prepare(order, quiet), [], [], []
    with _stopwatch() as spent:

        def on_round(number: int, offsets: Mapping[str, Floats]) -> None:
            seconds.append(time.time() - started)
            worked.append(spent["work"] - spent["copying"])
            kept.append(offsets[name].astype(updates.OFFSET))

        results = simulate.perform(stage, quiet, on_round)
    marks, masked = list[float](), settings.model_copy(update={"masking": True, "rounds": _MASKED_ROUNDS})
    if len(stage.trainers) >= MIN_LABS:
        again = setup.prepare(replace(order, out=folder / "masked", settings=masked), quiet)
        simulate.perform(again, quiet, lambda number, offsets: marks.append(time.time()))
    measured = Ours(
        seconds=seconds,
        accuracy=[_accuracy(stage.trainers, name, offset) for offset in kept],
        hardware=str(stage.trainers[0].extractor.hardware),
        bare_seconds=median(sum(_bare(trainer, name) for trainer in stage.trainers) for _ in range(3)),
        coordination_seconds=median(np.diff(seconds) - np.diff(worked)),
        masked_seconds=median(np.diff(marks)) if marks else None,
        upload_bytes=max(lab.upload_bytes_per_round for lab in results.labs.values()),
        download_bytes=max(lab.download_bytes_per_round for lab in results.labs.values()),
    )
    files.save(folder / RESULT_FILE, measured)


@contextmanager
def _stopwatch() -> Iterator[dict[str, float]]:
    """The time in training and validation, and the part of it that only moves weights about."""
    spent = dict.fromkeys(("work", "copying"), 0.0)

    def timed(method: Callable[..., Any], kind: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            spent[kind] -= time.perf_counter()
            try:
                return method(*arguments, **options)
            finally:
                spent[kind] += time.perf_counter()

        return call

    kinds = {"work": (LocalTrainer, ("train", "logits")), "copying": (Backbone, ("load_offset", "change_from"))}
    with ExitStack() as patches:
        for kind, (owner, methods) in kinds.items():
            for method in methods:
                patches.enter_context(patch.object(owner, method, timed(getattr(owner, method), kind)))
        yield spent


def _bare(trainer: LocalTrainer, name: str) -> float:
    """The seconds that a round's batches take through the tail and back, with their features at hand."""
    backbone, hardware = trainer.extractor.backbones[name], trainer.extractor.hardware
    batches = [trainer.extractor.features(name, views) for views in trainer.batches(trainer.own_pipeline, 1)]
    started = time.perf_counter()
    for features in batches:
        backbone.zero_grad()
        with hardware.autocast(exact=False):
            embedding = backbone.tail(features)
        backbone.projection(embedding.float()).square().mean().backward()
    if hardware.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _accuracy(trainers: Sequence[LocalTrainer], name: str, offset: Floats) -> float:
    """As the peer is scored: afterwards, in float32, and over the classes that any lab trained."""
    first, tests = trainers[0], {trainer: trainer.dataset.on("test") for trainer in trainers}
    distinct = {photo.digest: photo for photos in tests.values() for photo in photos}
    projected = dict(zip(distinct, first.projected(name, offset, list(distinct.values()), exact=True), strict=True))
    trained, scores = {trainer.dataset.classes[label].key for trainer in trainers for label in trainer.own}, []
    for trainer, photos in ((trainer, photos) for trainer, photos in tests.items() if photos):
        known = np.array([leaf_class.key in trained for leaf_class in trainer.dataset.classes])
        logits = np.where(known, np.array([projected[photo.digest] for photo in photos]) @ trainer.anchors.T, -np.inf)
        scores.append(float((logits.argmax(1) == trainer.truth(photos)).mean()))
    return fmean(scores)
