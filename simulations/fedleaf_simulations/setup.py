"""From a command's folders and settings to labs that are ready to answer. The same order always gives the same labs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedleaf_client.app import client_app
from fedleaf_client.build import dp_trainer_for, masker_for
from fedleaf_client.data import split
from fedleaf_client.data.dataset import Dataset
from fedleaf_client.data.snapshot import fingerprint
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.lab import Lab
from fedleaf_client.models.pretrained import checked_recipe
from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_client.training.hooks import FedProx
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages, wire
from fedleaf_common.secure_sum.terms import MIN_LABS
from fedleaf_simulations import baselines, sampling, sites
from fedleaf_simulations.run_folder import Earlier, Manifest, RunFolder
from fedleaf_simulations.runtime.in_process import PARTITION

_RUN_ID = "simulation"


@dataclass(frozen=True)
class SimulationRequest:
    """All that was asked for. It is small, and is what a worker on another machine is sent."""

    photos: Sequence[Path]
    out: Path
    settings: Settings
    start_from: Path | None = None
    generated: bool = False
    recipe: Recipe | None = None
    resplit: sites.Resplit | None = None
    cache: Path | None = None


@dataclass(frozen=True)
class Simulation:
    """`trained` holds the digests of all photos that the backbones will have seen. `trainers` may end with the pool."""

    order: SimulationRequest
    datasets: list[Dataset]
    trainers: list[LocalTrainer]
    manifest: Manifest
    trained: set[str]
    earlier: Earlier | None
    exporter: Exporter = field(default_factory=Exporter)

    @property
    def min_labs(self) -> int:
        return _min_labs(len(self.datasets), self.order.settings)

    def asked(self, number: int) -> list[str]:
        if self.manifest.plan.method == "pooled":
            return [baselines.POOL]
        return sampling.sampled([lab.name for lab in self.datasets], self.manifest.plan, self.min_labs, number)

    def lab(self, number: int, progress: Progress) -> Lab:
        """As it stands in the run's folder, which must be claimed: a lab keeps its key and its budget there."""
        order, trainer = self.order, self.trainers[number]
        home = RunFolder(order.out).home(trainer.dataset.name)
        exporter = None if not order.settings.export or trainer.dataset.name == baselines.POOL else self.exporter
        masks = order.settings.masking
        masker = masker_for(trainer, _RUN_ID, home=home, min_labs=self.min_labs, accept=dict) if masks else None
        privacy = dp_trainer_for(trainer, _RUN_ID, home=home, folder=home)
        return Lab(trainer, home, exporter, progress, order.generated, self.min_labs, masker, privacy)


def prepare(order: SimulationRequest, progress: Progress, workers: int | None = None) -> Simulation:
    """Read the photos and load the backbones. It writes nothing in the run's folder. `workers` is set in Ray's."""
    folder, settings, start_from = RunFolder(order.out), order.settings, order.start_from
    folder.require_usable(order.photos)
    if start_from and start_from.resolve() == order.out.resolve():
        raise FedleafError("--from and --out name the same folder. Give the new season its own --out.")
    earlier = RunFolder(start_from).as_earlier() if start_from else None
    given = order.recipe or (checked_recipe(settings.recipe) if settings.recipe else None)
    begun_with = folder.recipe_of_format_1()
    given = begun_with if begun_with and (settings.recipe or "default").casefold() == "default" else given
    read = {site.root: site for site in sites.read_sites(order.photos, settings, progress, folder.stored_classes())}
    resplit = order.resplit or partial(split.split, earlier=earlier.sides if earlier else {})
    labs = sites.make_labs(list(read.values()), settings, resplit)
    recipe, specs = sites.specs_for(labs, settings, given, earlier)
    sites.require_sharing(specs, _min_labs(len(labs), settings))
    sites.require_turns([lab.name for lab in labs], settings, _min_labs(len(labs), settings))
    labs, trained = split.separate(labs, earlier.trained if earlier else set())
    source_digests = {root: fingerprint(site) for root, site in read.items()}
    sources = {lab.name: source_digests[lab.root] for lab in labs}
    labs = folder.as_stored(labs, read, sources)
    for line in [] if order.cache else sites.overview(labs):
        progress.note(line)
    progress.note(f"Loading {', '.join(dict.fromkeys(n for spec in specs.values() for n in spec.backbones))}")
    trains_here = workers or not settings.on_ray
    machine = settings if trains_here else settings.model_copy(update={"device": "cpu"})
    hook = FedProx(settings.proximal) if settings.method == "fedprox" else None
    backbone_pool = BackbonePool(machine, order.cache or folder.cache, progress, workers or 1)
    trained_specs = [
        (lab, baselines.whole(specs[lab.name]) if settings.method == "whole" else specs[lab.name]) for lab in labs
    ]
    trainers = [LocalTrainer(lab, FeatureExtractor(spec, backbone_pool), hook=hook) for lab, spec in trained_specs]
    if settings.method == "pooled":
        pool, spec = baselines.pool(labs, list(specs.values()), settings.rounds)
        trainers.append(LocalTrainer(pool, FeatureExtractor(spec, backbone_pool)))
        trainers[-1].extractor.plan = settings.plan.model_copy(update={"alone": False})
    pins = {name: digest for trainer in trainers for name, digest in trainer.extractor.digests.items()}
    if earlier and not _continues(earlier, pins):
        raise FedleafError(
            f"The run in {start_from} used other backbones or weights. Leave out --recipe to use its own."
        )
    manifest = Manifest(
        plan=settings.plan,
        recipe=recipe,
        own={lab: spec.own for lab, spec in specs.items() if spec.own != recipe},
        pins=pins,
        labs={lab.name: fingerprint(lab) for lab in labs},
        earlier=earlier.digest if earlier else None,
        generated=order.generated,
        grouped=True,
        sources=sources,
        masked=settings.masking,
    )
    return Simulation(order, labs, trainers, manifest, trained, earlier)


def app_for(staged: Callable[[], Simulation], lab: Callable[[int], Lab]) -> ClientApp:
    """The ClientApp of a deployment, for whichever lab a node stands for, behind a mod that plays the dropouts."""

    def drop_out(message: Message, context: Context, answer: ClientAppCallable) -> Message:
        if message.metadata.message_type == messages.Train.message_type and staged().manifest.plan.dropouts:
            run, number = staged(), wire.fields_of(message.content)["number"]
            name = run.trainers[int(context.node_config[PARTITION])].dataset.name
            if name in sampling.dropped(tuple(run.manifest.labs), run.manifest.plan, run.min_labs, number):
                return Message(Error(messages.Failure.SILENT.value), reply_to=message)
        return answer(message, context)

    return client_app(lambda context: lab(int(context.node_config[PARTITION])), mods=[drop_out])


def _continues(earlier: Earlier, pins: dict[str, str]) -> bool:
    """A mixed federation may gain and lose recipes, but no backbone may change under its name."""
    before = earlier.start.digests
    kept = before.keys() & pins.keys()
    return bool(kept) and all(before[name] == pins[name] for name in kept) and (bool(earlier.own) or before == pins)


def _min_labs(labs: int, settings: Settings) -> int:
    """The fewest labs that share a backbone."""
    return min(MIN_LABS if settings.masking else 2, labs)
