"""A whole federation: the ServerApp and the ClientApp, joined by an in-process Grid or by Flower's Ray runtime."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from fedleaf_client import build
from fedleaf_client.data.other_labs import distinct_test_sets
from fedleaf_client.diagnosis.model_file import open_model
from fedleaf_client.finalisation import MODEL_FILE, OUTCOME_FILE
from fedleaf_client.lab import Lab
from fedleaf_client.training.hooks import TrainingHook
from fedleaf_common import identity
from fedleaf_common.arrays import Floats
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.lineage import Generation, Lineage
from fedleaf_common.progress import Progress
from fedleaf_common.reports.page import render
from fedleaf_common.results import LabOutcome, LabResult, Results
from fedleaf_common.storage import files
from fedleaf_server.app import server_app
from fedleaf_server.checkpoint import Checkpoint, read_history
from fedleaf_server.federation import Job
from fedleaf_server.labs.presence import AlwaysPresent
from fedleaf_simulations import baselines, figures, network, network_elsewhere, setup, sites
from fedleaf_simulations.figures import RoundFigures
from fedleaf_simulations.request import SimulationRequest
from fedleaf_simulations.run_folder import RunFolder
from fedleaf_simulations.runtime import ray_cluster, ray_workers, simulated_labs
from fedleaf_simulations.runtime.in_process import InProcessGrid
from fedleaf_simulations.setup import Simulation

_FIRST_NODE_ID = 101

OnWeights = Callable[[int, Mapping[str, Floats]], None]
"""Is told a round's number, and each backbone's distance from its pretrained weights after it."""
OnRound = Callable[[RoundFigures], object]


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
    strategy: Strategy | None = None,
    hook: TrainingHook | None = None,
    on_round: OnRound | None = None,
) -> Results:
    """Run or resume a federation of photo folders, and write its models, results and report under `out`.

    `SimulationRequest` describes the arguments. `on_round` is given each round's figures once the round is stored.
    """
    request = SimulationRequest(
        photos,
        out,
        baselines.settled(settings),
        start_from=start_from,
        generated=generated,
        recipe=recipe,
        resplit=resplit,
        cache=cache,
        strategy=strategy,
        hook=hook,
    )
    if settings.on_ray:
        ray_cluster.require_ray()
    return perform(setup.prepare(request, progress), progress, on_round=on_round)


def perform(
    simulation: Simulation, progress: Progress, on_weights: OnWeights | None = None, *, on_round: OnRound | None = None
) -> Results:
    """Claim a prepared simulation's folder, and run it from wherever it stands there to its end."""
    folder = RunFolder(simulation.request.out)
    start = simulation.earlier.start if simulation.earlier else Checkpoint()
    with folder.claim(simulation.manifest, simulation.datasets, simulation.trained, start):
        labs = [simulation.lab(index, progress) for index in range(len(simulation.trainers))]
        _require_resumable(folder, labs)

        def after_round(round_number: int, offsets: Mapping[str, Floats]) -> None:
            if on_weights:
                on_weights(round_number, offsets)
            if on_round:
                curves = {lab.name: lab.curve() for lab in labs if lab.name != baselines.POOL}
                on_round(figures.of_round(read_history(folder.server).rounds[-1], curves))

        _federate(simulation, labs, progress, after_round)
        results = network.with_network(_collect(simulation, folder), simulation)
        results = network_elsewhere.with_hold_out(results, simulation)
        files.save(folder.results, results)
        if simulation.request.settings.export:
            files.write_atomically(folder.report, render(results).encode())
        if not results.unfinished:
            for working in (folder.former_cache, folder.hook_state, folder.home(baselines.POOL)):
                shutil.rmtree(working, ignore_errors=True)
    return results


def _require_resumable(folder: RunFolder, labs: Sequence[Lab]) -> None:
    """Refuse to go on if a lab has lost a file that cannot be made again, or could not end with a model."""
    history = read_history(folder.server)
    trained = {lab for summary in history.rounds for summed in summary.summed.values() for lab in summed}
    for lab in labs:
        if lab.name == baselines.POOL:  # Its folder is deleted at the end.
            continue
        if lab.name in history.finished:
            folder.require_files(lab.home / OUTCOME_FILE)
        if lab.name in trained and not lab.finished:
            folder.require_files(lab.state_file)
        if lab.finished and lab.exporter:
            _require_whole_model(lab.home / MODEL_FILE)
    for lab in labs:
        build.require_ready(lab)


def _require_whole_model(path: Path) -> None:
    """A lab that has finished has deleted its working files, so its model cannot be made again."""
    try:
        open_model(path)
    except FedleafError as error:
        raise FedleafError(
            f"{path} is gone or damaged, or the run was made with export = false. "
            "Put a copy back, or give another --out to train again."
        ) from error


def _federate(simulation: Simulation, labs: Sequence[Lab], progress: Progress, after_round: OnWeights) -> None:
    request = simulation.request
    settings = request.settings
    server_folder = RunFolder(request.out).server
    keys = {lab.name: identity.public_pem(lab.masker.key) for lab in labs if lab.masker}

    def server(nodes: Sequence[int]) -> ServerApp:
        job = Job(
            server_folder,
            settings.plan,
            AlwaysPresent({lab.name: node for lab, node in zip(labs, nodes, strict=True)}, keys),
            settings.masking,
            progress,
            sample=simulation.asked if len(simulation.asked(1)) < len(labs) else None,
            on_round=after_round,
            strategy=request.strategy,
        )
        return server_app(job)

    place = "Ray" if settings.on_ray else labs[0].trainer.extractor.hardware
    done = len(read_history(server_folder).rounds)
    progress.note(f"Training on {place}, resuming after round {done}" if done else f"Training on {place}")
    if settings.on_ray:
        ray_workers.federate(simulation, server, progress)
    else:
        build.fill_cache(labs, progress, test_photos=False)
        _in_process(simulation, labs, server)


def _in_process(simulation: Simulation, labs: Sequence[Lab], server: Callable[[Sequence[int]], ServerApp]) -> None:
    nodes = range(_FIRST_NODE_ID, _FIRST_NODE_ID + len(labs))
    client = simulated_labs.app_for(lambda: simulation, lambda index: labs[index], raise_bugs=True)
    grid = InProcessGrid(client, nodes)
    server(nodes)(grid, grid.server_context)


def _collect(simulation: Simulation, folder: RunFolder) -> Results:
    """The results of all labs. Only a simulation can gather them, since each lab keeps its outcome to itself."""
    manifest = simulation.manifest
    history = read_history(folder.server)
    partners = sites.partners(simulation.datasets)
    before = simulation.earlier.lineage if simulation.earlier else Lineage()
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
        hook=manifest.hook,
        calibration=history.calibration,
        gain=history.gain,
        test_sets={test_set.name: list(test_set.labs) for test_set in distinct_test_sets(simulation.datasets)},
        lineage=before.followed_by(Generation(number=len(before.runs) + 1, work=history.work)),
    )
