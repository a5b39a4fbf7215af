"""Setting our recipes and the peers the same task, and comparing them."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from fedleaf_client.data import split
from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.imaging.views import PLAIN
from fedleaf_client.models.pretrained import checked_recipe, weights_file
from fedleaf_client.training.batches import round_batches
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.seeds import derive_seed
from fedleaf_common.storage import files
from fedleaf_simulations import sites
from fedleaf_simulations.bench import ours, peers
from fedleaf_simulations.bench.jobs import Jobs
from fedleaf_simulations.bench.records import Bench, Curve, Race
from fedleaf_simulations.bench.task import SIDES, LabRows, Row, Task

RECIPES = ("default", "fast", "tuned")
PEER_RECIPE = "tuned"
_FIXED = ("recipe", "common", "masking", "local_heads", "epsilon", "method", "share", "dropouts", "ray", "ray_address")


def bench(
    photos: Sequence[Path], settings: Settings, progress: Progress, *, recipes: Sequence[str] = (), threads: int = 1
) -> Bench:
    """Measure our `recipes`, by default RECIPES, and the peers. The first recipe gives the two headline speedups."""
    named = {name: _checked(name) for name in recipes or RECIPES}
    _require_comparable(settings, named.values())
    task = task_for(photos, settings, list(named.values()), progress)
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(len(named)) as pool:
        jobs = Jobs(Path(scratch), threads, progress)
        task.save(jobs.folder)
        try:
            running = {name: pool.submit(_our_curve, jobs, name, number) for number, name in enumerate(named)}
            caching = peers.cache_features(jobs)
            theirs = peers.measure(task, jobs, caching)
            own = {name: curve.result() for name, curve in running.items()}
        finally:
            jobs.stop()
    races = races_between(own, theirs)
    headline = hardest(races)
    return Bench(
        round_speedup=headline.round_speedup,
        time_to_accuracy_speedup=headline.time_to_accuracy_speedup,
        recipe=headline.recipe,
        hardest_peer=headline.peer,
        labs=len(task.labs),
        training_photos=sum(len(lab.plain["train"]) for lab in task.labs),
        hardware=caching.hardware,
        threads=threads,
        races=races,
        ours=own,
        peers=theirs,
    )


def races_between(own: Mapping[str, Curve], theirs: Mapping[str, Curve]) -> list[Race]:
    """Each of our recipes against each peer."""
    return [Race.between(recipe, own[recipe], peer, theirs[peer]) for recipe in own for peer in theirs]


def hardest(races: Sequence[Race]) -> Race:
    """The first recipe's race in which it gains least time. Of peers that it never catches, the most accurate."""
    of_first = (race for race in races if race.recipe == races[0].recipe)
    return min(of_first, key=lambda race: (race.time_to_accuracy_speedup, -race.target_accuracy))


def task_for(photos: Sequence[Path], settings: Settings, recipes: list[Recipe], progress: Progress) -> Task:
    """The task on these photos. It also downloads the backbones, so that no job's clock runs meanwhile."""
    labs, _ = split.separate(sites.read_labs(photos, settings, progress), set())
    if len(labs) < 2:
        raise FedleafError("bench needs two labs. Give another folder, or add --labs-per-site 3.")
    if not all(any(lab.on(side) for lab in labs) for side in ("validation", "test")):
        raise FedleafError("bench needs validation and test photos, and these labs are too small. Give more photos.")
    peer_recipe = checked_recipe(PEER_RECIPE)
    for backbone in {backbone for recipe in (peer_recipe, *recipes) for backbone in recipe.backbones}:
        weights_file(backbone, settings.weights)
    table = _RowTable(labs)
    lab_rows = [table.lab_rows(lab, peer_recipe, settings) for lab in labs]
    return Task(
        photos=list(photos),
        settings=settings.model_copy(update={"alone": False, "export": False, "device": "cpu"}),
        recipes=recipes,
        peer_recipe=peer_recipe,
        rows=table.rows,
        labs=lab_rows,
    )


class _RowTable:
    """The views that the peers need, numbered as they come up. Labs that share a photo share its rows."""

    def __init__(self, labs: Sequence[Dataset]) -> None:
        keys = sorted({leaf_class.key for lab in labs for leaf_class in lab.classes})
        self.rows: list[Row] = []
        self._labels = {key: label for label, key in enumerate(keys)}
        self._trained = {self._label(lab, photo) for lab in labs for photo in lab.on("train")}
        self._numbers: dict[tuple[str, int, int], int] = {}

    def lab_rows(self, lab: Dataset, recipe: Recipe, settings: Settings) -> LabRows:
        """A lab's rows, with the very batches that `recipe` trains on in a simulation."""
        training = lab.on("train")
        seed = derive_seed(settings.seed, lab.name)
        rounds = (round_batches(training, recipe, n, settings.rounds, seed) for n in range(1, settings.rounds + 1))
        return LabRows(
            own=sorted({self._label(lab, photo) for photo in training}),
            classes=sorted({self._labels[leaf_class.key] for leaf_class in lab.classes} & self._trained),
            plain={side: self._numbered(lab, ((photo, PLAIN) for photo in lab.on(side))) for side in SIDES},
            rounds=[[self._numbered(lab, batch) for batch in batches] for batches in rounds],
        )

    def _numbered(self, lab: Dataset, views: Iterable[tuple[Photo, int]]) -> list[int]:
        numbers = []
        for photo, view in views:
            label = self._label(lab, photo)
            number = self._numbers.setdefault((photo.digest, view, label), len(self.rows))
            if number == len(self.rows):
                self.rows.append(Row(path=photo.path.absolute(), sha256=photo.digest, view=view, label=label))
            numbers.append(number)
        return numbers

    def _label(self, lab: Dataset, photo: Photo) -> int:
        return self._labels[lab.classes[photo.label].key]


def _require_comparable(settings: Settings, recipes: Iterable[Recipe]) -> None:
    if fixed := [key for key in _FIXED if getattr(settings, key) != getattr(Settings(), key)]:
        raise FedleafError(f"bench sets {fixed[0]} by itself, to keep all sides alike. Take it out of --config.")
    if settings.device == "cuda":
        raise FedleafError("bench compares processor time, which leaves out a GPU's work. Leave out the device.")
    if any(settings.with_rounds_of(recipe).rounds < 2 for recipe in recipes):
        raise FedleafError("bench times a round from the end of the one before. Give --rounds 2 or more.")


def _checked(name: str) -> Recipe:
    recipe = checked_recipe(name)
    if recipe.head.kind != "anchors":
        raise FedleafError(
            f"bench scores the shared weights after each round, and {name} fits its heads only after the last. "
            "Give a recipe with name anchors, or use `fedleaf compare`."
        )
    return recipe


def _our_curve(jobs: Jobs, name: str, number: int) -> Curve:
    jobs.run(f"fedleaf: {name}", "ours", "run", number)
    return files.load(Curve, ours.curve_file(jobs.folder, number))
