"""Our side: the product's own simulation, timed up to the end of each round."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fedleaf_client.training.trainer import LocalTrainer, Offsets
from fedleaf_common.arrays import Floats
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files
from fedleaf_simulations import setup, simulate
from fedleaf_simulations.bench import scoring, task
from fedleaf_simulations.bench.clock import processor_seconds
from fedleaf_simulations.bench.records import Curve
from fedleaf_simulations.request import SimulationRequest


class _RoundsOver(BaseException):
    """Ends a simulation before the steps that the peers have no match for, such as calibration."""


def run(folder: Path, number: str) -> None:
    """Run the rounds of one of the task's recipes from a cold cache, and store its curve."""
    given = task.load(folder)
    seconds: list[float] = []
    offsets_by_round: list[Offsets] = []
    with TemporaryDirectory(dir=folder) as scratch:
        request = SimulationRequest(
            given.photos,
            Path(scratch, "run"),
            given.settings,
            recipe=given.recipes[int(number)],
            cache=Path(scratch, "features"),
        )
        simulation = setup.prepare(request, Progress(quiet=True))

        def after_round(round_number: int, offsets: Mapping[str, Floats]) -> None:
            seconds.append(processor_seconds())
            offsets_by_round.append({name: offset.copy() for name, offset in offsets.items()})
            if round_number == simulation.manifest.plan.rounds:
                raise _RoundsOver

        with suppress(_RoundsOver):
            simulate.perform(simulation, Progress(quiet=True), after_round)
        accuracy = [_accuracy(simulation.trainers, offsets) for offsets in offsets_by_round]
    files.save(curve_file(folder, int(number)), Curve(seconds=seconds, accuracy=accuracy))


def curve_file(folder: Path, number: int) -> Path:
    """Where `run` stores a recipe's curve."""
    return folder / f"recipe-{number}.json"


def _accuracy(trainers: Sequence[LocalTrainer], offsets: Offsets) -> float:
    """The mean test accuracy of the shared weights. Labs with the same classes and test photos are scored once."""
    trained = {trainer.dataset.classes[label].key for trainer in trainers for label in trainer.own}
    scored: dict[Hashable, float] = {}
    accuracies = []
    for trainer in trainers:
        photos = trainer.dataset.on("test")
        keys = tuple(leaf_class.key for leaf_class in trainer.dataset.classes)
        test = keys, tuple((photo.digest, photo.label) for photo in photos)
        if not photos:
            continue
        if test not in scored:
            classes = [label for label, key in enumerate(keys) if key in trained]
            logits = trainer.logits(offsets, {}, photos)
            scored[test] = scoring.soft_vote_accuracy(logits, classes, trainer.truth(photos))
        accuracies.append(scored[test])
    return scoring.mean_accuracy(accuracies)
