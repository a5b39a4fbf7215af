"""A whole federation in one process: the ServerApp and the ClientApp, joined by an in-process Grid."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedleaf_client.app import client_app
from fedleaf_client.conclusion import MODEL_FILE, OUTCOME_FILE
from fedleaf_client.lab import Lab
from fedleaf_client.photos import split
from fedleaf_client.photos.collection import Collection
from fedleaf_client.photos.listing import fingerprint
from fedleaf_client.protection import masker_for, releases_for
from fedleaf_client.training.export import Exporter
from fedleaf_client.training.learner import Learner
from fedleaf_client.training.pretrained import checked_recipe
from fedleaf_client.training.workshop import Stock, Workshop
from fedleaf_common import files, identity
from fedleaf_common.config import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.recipe import Recipe
from fedleaf_common.reports.page import render
from fedleaf_common.results import LabOutcome, LabResult, Results
from fedleaf_common.secure_sum.terms import MIN_LABS
from fedleaf_server.attendance import Everyone
from fedleaf_server.checkpoint import Checkpoint, read_history
from fedleaf_server.coordinator import server_app
from fedleaf_server.federation import Job
from fedleaf_simulations import sites
from fedleaf_simulations.grid import InProcessGrid
from fedleaf_simulations.run_folder import Earlier, Manifest, RunFolder

_FIRST_NODE_ID = 101
_RUN_ID = "simulation"


@dataclass(frozen=True)
class Trial:
    """A run that is only there to be measured. It exports no model, and leaves its `cache` for the next."""

    recipe: Recipe
    resplit: sites.Resplit
    cache: Path


def simulate(
    photos: Sequence[Path],
    out: Path,
    settings: Settings,
    progress: Progress,
    *,
    start_from: Path | None = None,
    generated: bool = False,
    trial: Trial | None = None,
) -> Results:
    """Run or resume a federation of photo folders, and write its models, results and report under `out`."""
    folder = RunFolder(out)
    folder.require_usable(photos)
    if start_from and start_from.resolve() == out.resolve():
        raise FedleafError("--from and --out name the same folder. Give the new season its own --out.")
    earlier = RunFolder(start_from).as_earlier() if start_from else None
    given = trial.recipe if trial else checked_recipe(settings.recipe) if settings.recipe else None
    ungrouped = folder.ungrouped_photos()
    labs = sites.read_labs(photos, settings, progress, trial.resplit if trial else split.split, ungrouped)
    recipe, designs = sites.designs_for(labs, settings, given, earlier)
    sites.require_sharing(designs, _min_labs(len(labs), settings))
    labs = [replace(lab, keeps_validation=bool(settings.epsilon) or designs[lab.name].fits_heads) for lab in labs]
    labs, trained = split.separate(labs, earlier.trained if earlier else set())
    for line in [] if trial else sites.overview(labs):
        progress.note(line)
    progress.note(f"Loading {', '.join(dict.fromkeys(n for design in designs.values() for n in design.backbones))}")
    stock = Stock(settings, trial.cache if trial else folder.cache)
    learners = [Learner(lab, Workshop(designs[lab.name], stock)) for lab in labs]
    pins = {name: digest for learner in learners for name, digest in learner.workshop.digests.items()}
    if earlier and not _continues(earlier, pins):
        raise FedleafError(
            f"The run in {start_from} used other backbones or weights. Leave out --recipe to use its own."
        )
    manifest = Manifest(
        plan=settings.plan,
        recipe=recipe,
        own={lab: design.own for lab, design in designs.items() if design.own != recipe},
        pins=pins,
        labs={lab.name: fingerprint(lab) for lab in labs},
        earlier=earlier.digest if earlier else None,
        generated=generated,
        grouped=ungrouped is None,
    )
    with folder.claim(manifest, labs, trained, earlier.start if earlier else Checkpoint()):
        _federate(learners, folder, settings, None if trial else Exporter(), progress, generated=generated)
        results = _collect(manifest, labs, folder, masked=settings.masking)
        files.save(folder.results, results)
        if trial:
            return results
        files.write_atomically(folder.report, render(results).encode())
        if not results.unfinished:
            shutil.rmtree(folder.cache, ignore_errors=True)
    for name in results.labs:
        if not (model := folder.home(name) / MODEL_FILE).exists():
            raise FedleafError(f"This run is finished, but {model} is gone. Put it back, or give another --out.")
    return results


def _continues(earlier: Earlier, pins: dict[str, str]) -> bool:
    """A mixed federation may gain and lose recipes, but no backbone may change under its name."""
    before = earlier.start.digests
    kept = before.keys() & pins.keys()
    return bool(kept) and all(before[name] == pins[name] for name in kept) and (bool(earlier.own) or before == pins)


def _min_labs(labs: int, settings: Settings) -> int:
    """The fewest labs that share a backbone."""
    return min(MIN_LABS if settings.masking else 2, labs)


def _federate(
    learners: Sequence[Learner],
    folder: RunFolder,
    settings: Settings,
    exporter: Exporter | None,
    progress: Progress,
    *,
    generated: bool,
) -> None:
    min_labs, labs = _min_labs(len(learners), settings), {}
    for node, learner in enumerate(learners, _FIRST_NODE_ID):
        home = folder.home(learner.collection.name)
        masker = masker_for(learner, _RUN_ID, home=home, min_labs=min_labs, accept=dict) if settings.masking else None
        privacy = releases_for(learner, _RUN_ID, home=home, folder=home)
        labs[node] = Lab(learner, home, exporter, progress, generated, min_labs, masker, privacy)
    done = len(read_history(folder.server).rounds)
    progress.note(f"Training on {learners[0].workshop.hardware}{f', resuming after round {done}' * bool(done)}")
    waiting = [lab.learner for lab in labs.values() if not (lab.home / OUTCOME_FILE).exists()]
    views = [(learner.workshop, learner.workshop.uncached(learner.views_needed())) for learner in waiting]
    with progress.bar("Caching trunk output", sum(len(needed) for _, needed in views)) as advance:
        for workshop, needed in views:
            workshop.prepare(needed, advance)
    grid = InProcessGrid(client_app(lambda context: labs[context.node_id]), labs)
    keys = {lab.name: identity.public_pem(lab.masker.key) for lab in labs.values() if lab.masker}
    everyone = Everyone({lab.name: node for node, lab in labs.items()}, keys)
    server_app(Job(folder.server, settings.plan, everyone, settings.masking, progress))(grid, grid.server_context)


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
