"""From a request to labs that are ready to answer. The same request always gives the same labs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fedleaf_client import build
from fedleaf_client.data import split
from fedleaf_client.data.dataset import Dataset
from fedleaf_client.data.other_labs import SimulatedDataset, TestSet, distinct_test_sets
from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.data.snapshot import fingerprint
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.lab import Lab
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_client.training.cache import FEATURES_FOLDER
from fedleaf_client.training.features import BackbonePool
from fedleaf_client.training.hooks import FedProx, TrainingHook
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import updates
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.secure_sum.terms import MIN_LABS
from fedleaf_server import strategies
from fedleaf_simulations import baselines, hold_out, hook_runner, sampling, sites
from fedleaf_simulations.request import SimulationRequest, require_coherent, require_known_to_ray
from fedleaf_simulations.run_folder import Earlier, Manifest, RunFolder

_RUN_ID = "simulation"


@dataclass(frozen=True)
class Simulation:
    """A run with its photos read and its backbones loaded.

    `trainers` follow the order of `datasets`, and the method "pooled" adds one for all photos. `trained` holds the
    digests of all photos that the backbones will have seen. `held_out` are the labs that take no part.
    """

    request: SimulationRequest
    datasets: list[Dataset]
    trainers: list[LocalTrainer]
    manifest: Manifest
    trained: set[str]
    earlier: Earlier | None
    held_out: list[Dataset]
    exporter: Exporter = field(default_factory=Exporter)
    _dropouts: dict[int, set[str]] = field(default_factory=dict)

    @property
    def min_labs(self) -> int:
        """The fewest labs that a sum may have."""
        return _min_labs(len(self.datasets), self.request.settings)

    def asked(self, round_number: int) -> list[str]:
        """The labs that a round asks to train."""
        plan = self.manifest.plan
        if plan.method == "pooled":
            return [baselines.POOL]
        return sampling.sampled([lab.name for lab in self.datasets], plan, self.min_labs, round_number)

    def dropped(self, round_number: int) -> set[str]:
        """The asked labs that do not answer in a round."""
        if round_number not in self._dropouts:
            labs = [lab.name for lab in self.datasets]
            self._dropouts[round_number] = sampling.dropped(labs, self.manifest.plan, self.min_labs, round_number)
        return self._dropouts[round_number]

    def lab(self, index: int, progress: Progress) -> Lab:
        """A trainer's lab as it stands in the run's folder, which must be claimed: its key and budget are there."""
        settings = self.request.settings
        trainer = self.trainers[index]
        home = RunFolder(self.request.out).home(trainer.dataset.name)
        is_pool = trainer.dataset.name == baselines.POOL
        return build.build_lab(
            trainer,
            progress,
            home=home,
            folder=home,
            run_id=_RUN_ID,
            min_labs=self.min_labs,
            masking=build.Masking(_RUN_ID, _trust_all) if settings.masking else None,
            exporter=self.exporter if settings.export and not is_pool else None,
            generated=self.request.generated,
            has_yardstick=not is_pool,
        )


def prepare(request: SimulationRequest, progress: Progress, workers: int | None = None) -> Simulation:
    """Read the photos and load the backbones. It writes nothing in the run's folder.

    In one of Ray's workers, `workers` is their number.
    """
    settings = request.settings
    folder = RunFolder(request.out)
    require_coherent(request)
    folder.require_usable(request.photos)
    earlier = RunFolder(request.start_from).as_earlier() if request.start_from else None
    named = request.recipe or settings.recipe
    given = checked_recipe(named) if named else None

    found = sites.read_sites(request.photos, settings, progress, folder.stored_classes())
    taking_part, apart = hold_out.set_apart(found, settings.hold_out)
    read = {site.root: site for site in taking_part}
    resplit = request.resplit or partial(split.split, earlier=earlier.sides if earlier else {})
    labs = sites.make_labs(taking_part, settings, resplit)
    usual = baselines.usual_recipe([settings.method], alters_training=request.alters_training)
    recipe, specs = sites.specs_for(labs, settings, given, earlier, folder.begun(), usual)
    settings = settings.with_rounds_of(recipe)
    request = replace(request, settings=settings)
    _require_workable(specs, settings)
    labs, trained = split.separate(labs, earlier.trained if earlier else set())
    source_digests = {root: fingerprint(site) for root, site in read.items()}
    sources = {lab.name: source_digests[lab.root] for lab in labs}
    labs = folder.as_stored(labs, read, sources)
    held_out = [hold_out.for_testing(site, labs, trained, settings) for site in apart]
    if request.cache is None:  # A series of runs would show the same labs again and again.
        sites.show_overview(labs, held_out, progress)

    trainers = _trainers(request, labs, held_out, specs, progress, workers)
    pins = {name: digest for trainer in trainers for name, digest in trainer.extractor.digests.items()}
    if earlier and not _continues(earlier, pins):
        raise FedleafError(
            f"The run in {request.start_from} used other backbones or weights. Leave out --recipe to use its own."
        )
    manifest = Manifest(
        plan=settings.plan,
        recipe=recipe,
        own={lab: spec.own for lab, spec in specs.items() if spec.own != recipe},
        pins=pins,
        labs={lab.name: fingerprint(lab) for lab in labs},
        earlier=earlier.digest if earlier else None,
        generated=request.generated,
        sources=sources,
        masked=settings.masking,
        strategy=strategies.describe(request.strategy) if request.strategy else None,
        hook=hook_runner.describe(request.hook) if request.hook else None,
        hold_out={lab.name: fingerprint(lab) for lab in held_out},
    )
    return Simulation(request, labs, trainers, manifest, trained, earlier, held_out)


def _seeing_each_other(labs: Sequence[Dataset], held_out: Sequence[Dataset]) -> list[SimulatedDataset]:
    """The labs, each with the others' test photos, on which it tests its models once it has chosen between them."""
    test_sets = distinct_test_sets(labs)
    apart = tuple(map(TestSet.of, held_out))
    return [SimulatedDataset(**vars(lab), test_sets=test_sets, hold_out=apart) for lab in labs]


def _require_workable(specs: Mapping[str, EnsembleSpec], settings: Settings) -> None:
    min_labs = _min_labs(len(specs), settings)
    sites.require_sharing(specs, settings, min_labs)
    sites.require_turns(list(specs), settings, min_labs)
    if settings.on_ray:
        for spec in specs.values():
            require_known_to_ray(spec.own)
            require_known_to_ray(spec.common or spec.own)


def _trainers(
    request: SimulationRequest,
    labs: Sequence[Dataset],
    held_out: Sequence[Dataset],
    specs: Mapping[str, EnsembleSpec],
    progress: Progress,
    workers: int | None,
) -> list[LocalTrainer]:
    """A trainer for each lab, as the method has it. They share one copy of each backbone."""
    settings = request.settings
    backbones = dict.fromkeys(name for spec in specs.values() for name in spec.backbones)
    progress.note(f"Loading {', '.join(backbones)}")
    if settings.on_ray and not workers:  # This process does not train, and leaves the GPU to the workers.
        settings = settings.model_copy(update={"device": "cpu"})
    backbone_pool = BackbonePool(settings, request.cache or cache_folder() / FEATURES_FOLDER, progress)
    hook = _hook(request, labs)
    trainers = []
    for lab in _seeing_each_other(labs, held_out):
        spec = baselines.whole(specs[lab.name]) if settings.method == "whole" else specs[lab.name]
        trainers.append(build.build_trainer(lab, spec, backbone_pool, hook=hook))
    if settings.method == "pooled":
        pool, spec = baselines.pool(labs, list(specs.values()), settings.rounds)
        trainers.append(build.build_trainer(pool, spec, backbone_pool))
    return trainers


def _hook(request: SimulationRequest, labs: Sequence[Dataset]) -> TrainingHook | None:
    if request.hook:
        weights = {lab.name: updates.lab_weight(len(lab.on("train"))) for lab in labs}
        return hook_runner.HookRunner(request.hook, RunFolder(request.out), weights)
    if request.settings.method == "fedprox-local-heads":
        return FedProx(request.settings.proximal)
    return None


def _continues(earlier: Earlier, pins: dict[str, str]) -> bool:
    """Whether these backbones can go on from the earlier run's.

    A federation of mixed recipes may gain and lose backbones, but none may change under its name.
    """
    before = earlier.start.digests
    if not earlier.own:
        return before == pins
    kept = before.keys() & pins.keys()
    return bool(kept) and all(before[name] == pins[name] for name in kept)


def _min_labs(labs: int, settings: Settings) -> int:
    return min(MIN_LABS if settings.masking else 2, labs)


def _trust_all(keys: Mapping[str, str]) -> dict[str, str]:
    """Accept every peer's key, since one process made them all."""
    return dict(keys)
