"""A lab's part in one run, from loading its backbones to its model, report and results."""

import shutil
from contextlib import suppress
from functools import partial

from flwr.clientapp import ClientApp

from fedleaf_client.app import client_app
from fedleaf_client.build import masker_for, releases_for
from fedleaf_client.data.dataset import Collection, lab_name
from fedleaf_client.deployment import policy, promotion, season
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.season import RESULTS_FILE, Photos, Season
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.trial import require_exportable
from fedleaf_client.finalisation import MODEL_FILE, OUTCOME_FILE
from fedleaf_client.lab import Lab
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_client.training.features import Stock, Workshop
from fedleaf_client.training.trainer import Learner
from fedleaf_common.config.ensemble_spec import design_for
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import Briefing, Standing
from fedleaf_common.protocol.messages import Finish
from fedleaf_common.reports.page import render
from fedleaf_common.results import LabOutcome, LabResult, Results
from fedleaf_common.storage import files

_REPORT_FILE = "report.html"


def prepare(
    home: Home, current: Season, standing: Standing, collection: Collection, settings: LabSettings, progress: Progress
) -> ClientApp:
    """Everything slow happens here, before the lab goes online."""
    briefing = standing.briefing
    begun = standing.begun or any(current.folder.glob("*.safetensors")) or current.concluded
    policy.check_rounds(briefing.rounds, settings)
    recipe = _recipe(briefing, current.manifest.recipe if begun and current.manifest else None, collection, settings)
    design = design_for(recipe, briefing.recipe)
    if design.common or recipe == briefing.recipe:
        policy.check_recipe(briefing.recipe, settings)
    if recipe == briefing.recipe:
        policy.check_preprocessing(recipe, collection.photos)
    photos = season.photos_for(current, collection, begun=begun)
    for note in photos.collection.notes[len(collection.notes) :]:
        progress.note(f"  {note}")
    progress.note(f"Loading {', '.join(design.backbones)}")
    workshop = Workshop(design, Stock(settings.for_run(briefing), home.path / "cache", progress))
    season.set_up(current, briefing, workshop.plan, recipe, workshop.digests, photos, begun=begun)
    learner = Learner(photos.collection, workshop, seed_name=lab_name(collection.root))
    accept = partial(home.peers.accept, pin_new=not settings.only_trusted_peers, progress=progress)
    if not current.concluded:
        require_exportable(learner, progress)
    lab = Lab(
        learner,
        current.folder,
        Exporter(),
        progress,
        min_labs=settings.min_labs,
        masker=masker_for(learner, briefing.digest, home=home.path, min_labs=settings.min_labs, accept=accept),
        privacy=releases_for(learner, briefing.run_id, home=home.path, folder=current.folder),
        on_finish=partial(_record, home, current, workshop, briefing, photos, progress),
    )
    lab.require_whole_tracks()
    views = [] if current.concluded else workshop.uncached(learner.views_needed())
    with progress.bar("Caching trunk output", len(views)) as advance:
        workshop.prepare(views, advance)
    progress.note(f"Ready on {workshop.hardware}. The rounds ({briefing.rounds}) begin when enough labs are there.")
    return client_app(lambda context: lab, narrate=True)


def publish(home: Home, current: Season, progress: Progress) -> Results:
    """Bring a concluded run's files to the top of the home, and mend those that are there but damaged."""
    results, top = files.load(Results, current.folder / RESULTS_FILE), home.path / RESULTS_FILE
    published = top.exists() and top.read_bytes() == (current.folder / RESULTS_FILE).read_bytes()
    if not published and (results.succession is None or results.succession.replaced):
        promotion.install(home.path, current.folder)
    promotion.mend(home.path, progress)
    if not promotion.opens(current.folder / MODEL_FILE):
        progress.note(f"{current.folder / MODEL_FILE} is gone or damaged. The lab's current model is whole.")
    files.write_atomically(home.path / _REPORT_FILE, (current.folder / _REPORT_FILE).read_bytes())
    files.write_atomically(top, (current.folder / RESULTS_FILE).read_bytes())
    shutil.rmtree(home.path / "cache", ignore_errors=True)
    return results


def _recipe(briefing: Briefing, begun_with: Recipe | None, collection: Collection, settings: LabSettings) -> Recipe:
    """The option, or else lab.toml's, or else the one that the run began with, or else the server's."""
    own = settings.recipe or collection.recipe
    return checked_recipe(own) if own else begun_with or briefing.recipe


def _record(
    home: Home,
    current: Season,
    workshop: Workshop,
    briefing: Briefing,
    photos: Photos,
    progress: Progress,
    request: Finish,
) -> None:
    if not current.concluded:
        with suppress(FedleafError):  # With no earlier model left, this run's needs no comparison.
            promotion.mend(home.path, progress)
        outcome = files.load(LabOutcome, current.folder / OUTCOME_FILE)
        results = Results(
            generated=False,
            plan=workshop.plan,
            recipe=workshop.design.common or workshop.design.own,
            continued=briefing.continued,
            labs={
                photos.collection.name: LabResult(**dict(outcome), **dict(request.traffic), shares_classes_with=None)
            },
            unfinished={},
            rounds=list(request.rounds),
            fusion=request.tuning,
            masked=True,
            succession=promotion.compare(home.path, current.folder, photos.collection),
        )
        files.write_atomically(current.folder / _REPORT_FILE, render(results).encode())
        files.save(current.folder / RESULTS_FILE, results)
    publish(home, current, progress)
