"""Running the two sides one after the other, and comparing them."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from fedleaf_client.data import split
from fedleaf_client.data.dataset import Dataset
from fedleaf_client.models.pretrained import weights_file
from fedleaf_client.training.batches import round_size
from fedleaf_common.config.recipe import Training
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files
from fedleaf_simulations import sites
from fedleaf_simulations.bench import ours, peer
from fedleaf_simulations.bench.records import Bench, Curve, LabPhotos, Ours, Task
from fedleaf_simulations.runtime import ray_cluster

RATES = (1e-4, 3e-4, 1e-3)
_FIXED = ("recipe", "common", "masking", "local_heads", "epsilon", "method", "share", "dropouts", "ray", "ray_address")


def bench(photos: Sequence[Path], settings: Settings, progress: Progress) -> Bench:
    """Measure both sides. The peer runs in full at each rate, and keeps the best on validation photos."""
    task = _task(photos, settings, progress)
    if not ray_cluster.has_ray():
        progress.note('Ray is not installed, so the peer runs in one process. `pip install ".[ray]"` gives it Ray.')
    with TemporaryDirectory() as scratch:
        task_file = Path(scratch, "task.json")
        files.save(task_file, task)
        progress.note(f"fedleaf: {settings.rounds} rounds")
        own = files.load(Ours, _side("ours", task_file, Path(scratch, "ours")) / ours.RESULT_FILE)
        shutil.rmtree(Path(scratch, "ours"))
        validation = {}
        for rate in RATES:
            progress.note(f"The peer: {settings.rounds} rounds at a learning rate of {rate:g}")
            folder = _side("peer", task_file, Path(scratch, str(rate)), rate)
            if len(list(folder.glob("*-*.safetensors"))) < settings.rounds * len(task.labs):
                raise FedleafError("A lab of the peer failed, as shown above. It reads only what Pillow reads.")
            validation[rate] = max(peer.accuracies(task, folder, "validation"))
        rate = max(validation, key=validation.__getitem__)
        folder = Path(scratch, str(rate))
        seconds = files.load(Curve, folder / peer.CURVE_FILE).seconds
        theirs = Curve(seconds=seconds, accuracy=peer.accuracies(task, folder, "test"))
    return compared(own, theirs, task, rate, validation)


def compared(own: Ours, theirs: Curve, task: Task, rate: float, validation: dict[float, float]) -> Bench:
    """The speedups and shares that follow from the two sides' measurements."""
    target = max(theirs.accuracy)
    our_round = median(np.diff(own.seconds))
    their_round = median(np.diff(theirs.seconds))
    our_time = _seconds_to(target, own)
    their_time = _seconds_to(target, theirs)
    assert their_time
    return Bench(
        round_speedup=their_round / our_round,
        time_to_accuracy_speedup=their_time / our_time if our_time else 0,
        round_seconds=our_round,
        peer_round_seconds=their_round,
        target_accuracy=target,
        seconds_to_target=our_time,
        peer_seconds_to_target=their_time,
        coordination_share=own.coordination_seconds / our_round,
        bare_share=own.bare_seconds / our_round,
        peer_runtime="Ray" if ray_cluster.has_ray() else "one process",
        peer_rate=rate,
        peer_validation=validation,
        labs=len(task.labs),
        training_photos=sum(len(lab.train) for lab in task.labs),
        ours=own,
        peer=theirs,
    )


def _seconds_to(target: float, curve: Curve) -> float | None:
    rounds = zip(curve.seconds, curve.accuracy, strict=True)
    return next((seconds for seconds, accuracy in rounds if accuracy >= target), None)


def _task(photos: Sequence[Path], settings: Settings, progress: Progress) -> Task:
    if fixed := [key for key in _FIXED if getattr(settings, key) != getattr(Settings(), key)]:
        raise FedleafError(f"bench sets {fixed[0]} by itself, to keep the two sides alike. Take it out of --config.")
    if settings.rounds < 2:
        raise FedleafError("bench times a round from the end of the one before. Give --rounds 2 or more.")
    labs, _ = split.separate(sites.read_labs(photos, settings, progress), set())
    if len(labs) < 2:
        raise FedleafError("bench needs two labs. Give another folder, or add --labs-per-site 3.")
    if not all(any(lab.on(side) for lab in labs) for side in ("validation", "test")):
        raise FedleafError("bench needs validation and test photos, and these labs are too small. Give more photos.")
    recipe = ours.recipe()
    (member,) = recipe.members
    return Task(
        photos=list(photos),
        settings=settings.model_copy(update={"alone": False}),
        labs=[_listed(lab, recipe.training, settings.rounds) for lab in labs],
        backbone=member.backbone,
        weights=weights_file(member.backbone, settings.weights).absolute(),
        size=member.size,
    )


def _listed(lab: Dataset, training: Training, rounds: int) -> LabPhotos:
    sides = {side: [(p.path.absolute(), p.label) for p in lab.on(side)] for side in ("train", "validation", "test")}
    steps, shown = round_size(len(sides["train"]), training, rounds)
    return LabPhotos(classes=len(lab.classes), steps=steps, shown=shown, **sides)


def _side(module: str, task: Path, folder: Path, *arguments: object) -> Path:
    """Run one side in a fresh process with empty caches, whose clock starts before Python does."""
    folder.mkdir()
    command = [sys.executable, "-m", __package__, module, task, folder, time.time(), *arguments]
    environment = os.environ | {"FEDLEAF_CACHE": str(folder / "survey")}
    if subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, env=environment, check=False).returncode:
        raise FedleafError("One side of the bench failed, as shown above. Fix that cause, and run it again.")
    return folder
