"""A lab's part in one run, from loading its backbones to its model, report and results."""

import shutil
from contextlib import suppress
from functools import partial

from flwr.clientapp import ClientApp

from fedleaf_client import build
from fedleaf_client.app import client_app
from fedleaf_client.data.dataset import Dataset, lab_name
from fedleaf_client.deployment import policy, promotion, season
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.season import RESULTS_FILE, Photos, Season
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.finalisation import MODEL_FILE, OUTCOME_FILE
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_client.training.cache import FEATURES_FOLDER
from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_common.config.ensemble_spec import spec_for
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import LabStatus, RunConfig
from fedleaf_common.protocol.messages import Finish
from fedleaf_common.reports.page import render
from fedleaf_common.results import LabOutcome, LabResult, Results
from fedleaf_common.storage import files

_REPORT_FILE = "report.html"


def prepare(
    home: Home, current: Season, standing: LabStatus, dataset: Dataset, settings: LabSettings, progress: Progress
) -> ClientApp:
    """Build the lab and return its ClientApp. Everything slow happens here, before the lab goes online."""
    briefing = standing.briefing
    begun = standing.begun or any(current.folder.glob("*.safetensors")) or current.concluded
    policy.check_rounds(briefing.rounds, settings)
    begun_with = current.manifest.recipe if begun and current.manifest else None
    recipe = _recipe(briefing, begun_with, dataset, settings)
    spec = spec_for(recipe, briefing.recipe)
    if spec.common or recipe == briefing.recipe:
        policy.check_recipe(briefing.recipe, settings)
    if recipe == briefing.recipe:
        policy.check_preprocessing(recipe, dataset.photos)
    photos = season.photos_for(current, dataset, begun=begun)
    for note in photos.dataset.notes[len(dataset.notes) :]:
        progress.note(f"  {note}")
    progress.note(f"Loading {', '.join(spec.backbones)}")
    backbone_pool = BackbonePool(settings.for_run(briefing), home.path / FEATURES_FOLDER, progress)
    trainer = build.build_trainer(photos.dataset, spec, backbone_pool, seed_name=lab_name(dataset.root))
    extractor = trainer.extractor
    season.set_up(current, briefing, extractor.plan, recipe, extractor.digests, photos, begun=begun)
    accept = partial(home.peers.accept, pin_new=not settings.only_trusted_peers, progress=progress)
    lab = build.build_lab(
        trainer,
        progress,
        home=home.path,
        folder=current.folder,
        run_id=briefing.run_id,
        min_labs=settings.min_labs,
        masking=build.Masking(briefing.digest, accept),
        exporter=Exporter(),
        on_finish=partial(_record, home, current, extractor, briefing, photos, progress),
    )
    build.require_ready(lab)
    build.fill_cache([lab], progress, test_photos=True)
    progress.note(f"Ready on {extractor.hardware}. The rounds ({briefing.rounds}) begin when enough labs are there.")
    return client_app(lambda context: lab, narrate=True)


def publish(home: Home, current: Season, progress: Progress) -> Results:
    """Bring a concluded run's files to the top of the home, and mend those that are there but damaged."""
    results = files.load(Results, current.folder / RESULTS_FILE)
    top = home.path / RESULTS_FILE
    published = top.exists() and top.read_bytes() == (current.folder / RESULTS_FILE).read_bytes()
    if not published and (results.succession is None or results.succession.replaced):
        promotion.install(home.path, current.folder)
    promotion.mend(home.path, progress)
    if not promotion.opens(current.folder / MODEL_FILE):
        progress.note(f"{current.folder / MODEL_FILE} is gone or damaged. The lab's current model is whole.")
    report = current.folder / _REPORT_FILE
    if not report.exists():
        files.write_atomically(report, render(results).encode())
    files.write_atomically(home.path / _REPORT_FILE, report.read_bytes())
    files.write_atomically(top, (current.folder / RESULTS_FILE).read_bytes())
    shutil.rmtree(home.path / "cache", ignore_errors=True)  # Left by an unfinished run of 0.3.0 or earlier.
    return results


def _recipe(briefing: RunConfig, begun_with: Recipe | None, dataset: Dataset, settings: LabSettings) -> Recipe:
    """The lab's recipe: the option, or else lab.toml's, or the one that the run began with, or the server's."""
    own = settings.recipe or dataset.recipe
    return checked_recipe(own) if own else begun_with or briefing.recipe


def _record(
    home: Home,
    current: Season,
    extractor: FeatureExtractor,
    briefing: RunConfig,
    photos: Photos,
    progress: Progress,
    request: Finish,
) -> None:
    """Write the run's results and report, and publish them with its model."""
    if not current.concluded:
        with suppress(FedleafError):  # With no earlier model left, this run's needs no comparison.
            promotion.mend(home.path, progress)
        outcome = files.load(LabOutcome, current.folder / OUTCOME_FILE)
        results = Results(
            generated=False,
            plan=extractor.plan,
            recipe=extractor.spec.common or extractor.spec.own,
            continued=briefing.continued,
            labs={photos.dataset.name: LabResult(**dict(outcome), **dict(request.traffic), shares_classes_with=None)},
            unfinished={},
            rounds=list(request.rounds),
            fusion=request.tuning,
            masked=True,
            succession=promotion.compare(home.path, current.folder, photos.dataset),
        )
        files.write_atomically(current.folder / _REPORT_FILE, render(results).encode())
        files.save(current.folder / RESULTS_FILE, results)
    publish(home, current, progress)
