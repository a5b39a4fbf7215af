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
from fedleaf_client.lab import Lab
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_client.training.cache import FEATURES_FOLDER
from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_common.config.ensemble_spec import spec_for
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.lineage import Generation
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import packing
from fedleaf_common.protocol.enrolment import Announcement, Handover, LabStatus, RunConfig
from fedleaf_common.protocol.messages import Deliver, Finish, LabError
from fedleaf_common.reports.page import render
from fedleaf_common.results import LabOutcome, LabResult, ModelPromotion, Results
from fedleaf_common.storage import files

_REPORT_FILE = "report.html"


def prepare(
    home: Home, current: Season, standing: LabStatus, dataset: Dataset, settings: LabSettings, progress: Progress
) -> ClientApp:
    """Build the lab and return its ClientApp. Everything slow happens here, before the lab goes online."""
    begun = standing.begun or current.has_trained
    if not begun:  # A run keeps to the validation photos that it began with.
        home.peers.part_from(standing.gone, progress)
    lab = _build(home, current, standing, dataset, settings, progress, begun=begun)
    hardware = lab.trainer.extractor.hardware
    progress.note(f"Ready on {hardware}. The rounds ({standing.briefing.rounds}) begin when enough labs are there.")
    return client_app(lambda context: lab, narrate=True)


def make_from(
    handover: Handover, home: Home, current: Season, dataset: Dataset, settings: LabSettings, progress: Progress
) -> None:
    """Make, test and publish the lab's model from the weights in its invite. Nothing is sent."""
    try:
        delivery = packing.unpack(Deliver, handover.delivery)
        finish = packing.unpack(Finish, handover.finish)
        lab = _build(home, current, handover, dataset, settings, progress, begun=current.has_trained)
        progress.note("Testing and exporting.")
        if not lab.finished:
            lab.within_memory(partial(lab.deliver, delivery))
        lab.within_memory(partial(lab.finish, finish))
    except LabError as error:
        raise FedleafError(
            f"The model in the invite cannot be used: {error}. Ask the coordinator for the invite again, as a file."
        ) from error


def _build(
    home: Home,
    current: Season,
    run: Announcement,
    dataset: Dataset,
    settings: LabSettings,
    progress: Progress,
    *,
    begun: bool,
) -> Lab:
    briefing = run.briefing
    policy.check_rounds(briefing.rounds, settings)
    begun_with = current.manifest.recipe if begun and current.manifest else None
    recipe = _recipe(briefing, begun_with, dataset, settings)
    spec = spec_for(recipe, briefing.recipe)
    if settings.local_heads and len(spec.solved) == len(spec.backbones):
        raise FedleafError(
            "With local heads a lab keeps its solved members to itself, and this run has no others, so nothing would "
            "be shared. Join with --name-anchors, or ask the coordinator for the recipe default or tuned."
        )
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
        masking=build.Masking(briefing.digest, accept, home.peers.read().gone),
        exporter=Exporter(),
        on_finish=partial(_record, home, current, extractor, run, photos, progress),
    )
    build.require_ready(lab)
    build.fill_cache([lab], progress, test_photos=True)
    return lab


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
    run: Announcement,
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
            continued=run.briefing.continued,
            labs={photos.dataset.name: LabResult(**dict(outcome), **dict(request.traffic), shares_classes_with=None)},
            unfinished={},
            rounds=list(request.rounds),
            fusion=request.tuning,
            masked=True,
            calibration=request.calibration,
            gain=request.gain,
            succession=_succession(home, current, run, photos.dataset, progress),
            lineage=run.ancestry.followed_by(Generation(number=run.number, work=request.work)),
        )
        files.write_atomically(current.folder / _REPORT_FILE, render(results).encode())
        files.save(current.folder / RESULTS_FILE, results)
    publish(home, current, progress)


def _succession(
    home: Home, current: Season, run: Announcement, dataset: Dataset, progress: Progress
) -> ModelPromotion | None:
    """How the run's model compares with the current one. None, so that it replaces it, if that holds withdrawn work."""
    erased = [
        old for old in season.seasons_in(home.runs) if old.manifest and old.manifest.briefing.run_id in run.erased
    ]
    if promotion.source(home.path) not in erased:
        return promotion.compare(home.path, current.folder, dataset)
    folders = ", ".join(str(old.folder) for old in erased)
    progress.warn(
        "A lab that has withdrawn had a part in the current model's run, so the new model replaces it without a "
        f"comparison. That lab's work is still in the .onnx and .safetensors files in {folders}, and in your copies."
    )
    return None
