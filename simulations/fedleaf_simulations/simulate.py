"""A whole federation in one process: the ServerApp and the ClientApp, joined by an in-process Grid."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.app import client_app
from fedleaf_client.conclusion import MODEL_FILE, OUTCOME_FILE
from fedleaf_client.lab import Lab
from fedleaf_client.photos.collection import Collection
from fedleaf_client.photos.listing import fingerprint
from fedleaf_client.protection import masker_for, releases_for
from fedleaf_client.training.export import Exporter
from fedleaf_client.training.learner import Learner
from fedleaf_client.training.workshop import Workshop
from fedleaf_common import files, identity
from fedleaf_common.config import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.reports.page import render
from fedleaf_common.results import LabOutcome, LabResult, Results
from fedleaf_common.secure_sum.terms import MIN_LABS
from fedleaf_server.attendance import Everyone
from fedleaf_server.checkpoint import Checkpoint, read_history
from fedleaf_server.coordinator import server_app
from fedleaf_server.federation import Job
from fedleaf_simulations import sites
from fedleaf_simulations.grid import InProcessGrid
from fedleaf_simulations.run_folder import Manifest, RunFolder

_FIRST_NODE_ID = 101
_RUN_ID = "simulation"


def simulate(
    photos: Sequence[Path],
    out: Path,
    settings: Settings,
    progress: Progress,
    *,
    start_from: Path | None = None,
    generated: bool = False,
) -> Results:
    """Run or resume a federation of photo folders, and write its models, results and report under `out`."""
    folder = RunFolder(out)
    folder.require_usable(photos)
    if start_from and start_from.resolve() == out.resolve():
        raise FedleafError("--from and --out name the same folder. Give the new season its own --out.")
    earlier = RunFolder(start_from).as_earlier() if start_from else None
    labs, trained = sites.read_labs(photos, settings, earlier.trained if earlier else set(), progress)
    recipe = sites.shared_recipe(labs, settings, earlier.recipe if earlier else None)
    for line in sites.overview(labs):
        progress.note(line)
    progress.note(f"Loading {', '.join(recipe.backbones)}")
    workshop = Workshop(recipe, settings, folder.cache)
    if earlier and list(earlier.start.digests.items()) != list(workshop.digests.items()):
        raise FedleafError(
            f"The run in {start_from} used other backbones or weights. Leave out --recipe to use its own."
        )
    manifest = Manifest(
        plan=settings.plan,
        recipe=recipe,
        pins=workshop.digests,
        labs={lab.name: fingerprint(lab) for lab in labs},
        earlier=earlier.digest if earlier else None,
        generated=generated,
    )
    with folder.claim(manifest, labs, trained, earlier.start if earlier else Checkpoint()):
        _federate(labs, workshop, folder, progress, generated=generated, masked=settings.masking)
        results = _collect(manifest, labs, folder, masked=settings.masking)
        files.save(folder.results, results)
        files.write_atomically(folder.report, render(results).encode())
        if not results.unfinished:
            shutil.rmtree(folder.cache, ignore_errors=True)
    for name in results.labs:
        if not (model := folder.home(name) / MODEL_FILE).exists():
            raise FedleafError(f"This run is finished, but {model} is gone. Put it back, or give another --out.")
    return results


def _federate(
    collections: Sequence[Collection],
    workshop: Workshop,
    folder: RunFolder,
    progress: Progress,
    *,
    generated: bool,
    masked: bool,
) -> None:
    history, exporter = read_history(folder.server), Exporter(workshop)
    min_labs, labs = min(MIN_LABS, len(collections)), {}
    for node, collection in enumerate(collections, _FIRST_NODE_ID):
        learner, home = Learner(collection, workshop), folder.home(collection.name)
        masker = masker_for(learner, _RUN_ID, home=home, min_labs=min_labs, accept=dict) if masked else None
        privacy = releases_for(learner, _RUN_ID, home=home, folder=home)
        labs[node] = Lab(learner, home, exporter, progress, generated, masker, privacy)
    resumed = f", resuming after round {len(history.rounds)}" if history.rounds else ""
    progress.note(f"Training on {workshop.hardware}{resumed}")
    waiting = [lab for lab in labs.values() if not (lab.home / OUTCOME_FILE).exists()]
    views = workshop.uncached([view for lab in waiting for view in lab.learner.views_needed()])
    with progress.bar("Caching trunk output", len(views)) as advance:
        workshop.prepare(views, advance)
    grid = InProcessGrid(client_app(lambda context: labs[context.node_id]), labs)
    keys = {lab.name: identity.public_pem(lab.masker.key) for lab in labs.values() if lab.masker}
    everyone = Everyone({lab.name: node for node, lab in labs.items()}, keys)
    server_app(Job(folder.server, workshop.plan, everyone, masked, progress))(grid, grid.server_context)


def _collect(manifest: Manifest, labs: Sequence[Collection], folder: RunFolder, *, masked: bool) -> Results:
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
            for name in sorted(history.finished)
        },
        unfinished=history.unfinished,
        rounds=history.rounds,
        fusion=history.tuning,
        masked=masked,
    )
