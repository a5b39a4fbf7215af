"""A whole federation: the ServerApp and the ClientApp, joined by an in-process Grid or by Flower's Ray runtime."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from flwr.serverapp import ServerApp

from fedleaf_client.data.dataset import Dataset
from fedleaf_client.diagnosis.model_file import open_model
from fedleaf_client.export.trial import require_exportable
from fedleaf_client.finalisation import MODEL_FILE, OUTCOME_FILE
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import identity
from fedleaf_common.arrays import Floats
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.results import LabOutcome, LabResult, Results
from fedleaf_common.storage import files
from fedleaf_server.app import server_app
from fedleaf_server.checkpoint import Checkpoint, read_history
from fedleaf_server.federation import Job
from fedleaf_server.labs.presence import AlwaysPresent
from fedleaf_simulations import baselines, setup, sites
from fedleaf_simulations.run_folder import Manifest, RunFolder
from fedleaf_simulations.runtime import ray_cluster, ray_workers
from fedleaf_simulations.runtime.in_process import InProcessGrid
from fedleaf_simulations.setup import Simulation, SimulationRequest

_FIRST_NODE_ID = 101

OnRound = Callable[[int, Mapping[str, Floats]], None]


def simulate(
    photos: Sequence[Path],
    out: Path,
    settings: Settings,
    progress: Progress,
    *,
    start_from: Path | None = None,
    generated: bool = False,
    recipe: Recipe | None = None,
    resplit: sites.Resplit | None = None,
    cache: Path | None = None,
) -> Results:
    """Run or resume a federation of photo folders, and write its models, results and report under `out`."""
    if settings.on_ray:
        ray_cluster.require_ray()
    order = SimulationRequest(photos, out, baselines.settled(settings), start_from, generated, recipe, resplit, cache)
    return perform(setup.prepare(order, progress), progress)


def perform(stage: Simulation, progress: Progress, on_round: OnRound = lambda number, offsets: None) -> Results:
    order, folder = stage.order, RunFolder(stage.order.out)
    start = stage.earlier.start if stage.earlier else Checkpoint()
    with folder.claim(stage.manifest, stage.datasets, stage.trained, start):
        if order.settings.export:
            _require_whole_models(folder, stage.datasets)
            for trainer in stage.trainers:
                if not (folder.home(trainer.dataset.name) / OUTCOME_FILE).exists():
                    require_exportable(trainer, progress)
        _federate(stage, folder, progress, on_round)
        results = _collect(stage.manifest, stage.datasets, folder)
        files.save(folder.results, results)
        if order.settings.export:
            from fedleaf_common.reports.page import render  # matplotlib, which the rounds need not wait for.

            files.write_atomically(folder.report, render(results).encode())
        for working in [] if results.unfinished else (folder.cache, folder.home(baselines.POOL)):
            shutil.rmtree(working, ignore_errors=True)
    return results


def _require_whole_models(folder: RunFolder, labs: Sequence[Dataset]) -> None:
    """A lab that has finished has deleted its working files, so its model cannot be made again."""
    for home in (folder.home(lab.name) for lab in labs):
        if (home / OUTCOME_FILE).exists():
            try:
                open_model(home / MODEL_FILE)
            except FedleafError as error:
                raise FedleafError(
                    f"{home / MODEL_FILE} is gone or damaged. Put a copy back, or give another --out to train again."
                ) from error


def _federate(stage: Simulation, folder: RunFolder, progress: Progress, on_round: OnRound) -> None:
    settings, done = stage.order.settings, len(read_history(folder.server).rounds)
    labs = [stage.lab(number, progress) for number in range(len(stage.trainers))]
    for lab in labs:
        lab.require_whole_tracks()
    keys = {lab.name: identity.public_pem(lab.masker.key) for lab in labs if lab.masker}
    sample = stage.asked if len(stage.asked(1)) < len(labs) else None

    def server(nodes: Sequence[int]) -> ServerApp:
        everyone = AlwaysPresent({lab.name: node for lab, node in zip(labs, nodes, strict=True)}, keys)
        return server_app(Job(folder.server, settings.plan, everyone, settings.masking, progress, sample, on_round))

    place = "Ray" if settings.on_ray else stage.trainers[0].extractor.hardware
    progress.note(f"Training on {place}{f', resuming after round {done}' * bool(done)}")
    if settings.on_ray:
        ray_workers.federate(stage, server, progress)
    else:
        _cache([lab.trainer for lab in labs if not (lab.home / OUTCOME_FILE).exists()], progress)
        nodes = range(_FIRST_NODE_ID, _FIRST_NODE_ID + len(labs))
        grid = InProcessGrid(setup.app_for(lambda: stage, labs.__getitem__), nodes)
        server(nodes)(grid, grid.server_context)


def _cache(trainers: Sequence[LocalTrainer], progress: Progress) -> None:
    """Ahead of the rounds, so that their bar can tell the time left. Test photos wait until they are scored."""
    views = [
        (one.extractor, one.extractor.uncached([v for v in one.views_needed() if not v.exact])) for one in trainers
    ]
    with progress.bar("Caching trunk output", sum(len(needed) for _, needed in views)) as advance:
        for extractor, needed in views:
            extractor.prepare(needed, advance)


def _collect(manifest: Manifest, labs: Sequence[Dataset], folder: RunFolder) -> Results:
    """Only a simulation can do this: it reads each lab's outcome from that lab's own folder."""
    history, partners = read_history(folder.server), sites.partners(labs)
    assert history.tuning is not None
    return Results(
        generated=manifest.generated,
        plan=manifest.plan,
        recipe=manifest.recipe,
        continued=manifest.earlier is not None,
        labs={
            name: LabResult(
                **dict(files.load(LabOutcome, folder.home(name) / OUTCOME_FILE)),
                **dict(history.traffic[name]),
                shares_classes_with=partners[name],
            )
            for name in sorted(manifest.labs.keys() & history.finished)
        },
        unfinished=history.unfinished,
        rounds=history.rounds,
        fusion=history.tuning,
        masked=manifest.masked,
    )
