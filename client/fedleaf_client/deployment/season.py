"""One run in a lab's home: its folder, and the photos and settings that it keeps to when resumed."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path

from fedleaf_client.data import snapshot, split
from fedleaf_client.data.dataset import Dataset, grouped
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.enrolment import RunConfig
from fedleaf_common.storage import files

RESULTS_FILE = "results.json"
_MANIFEST = "run.json"


class Manifest(files.Stored):
    """`photos` holds the digests of all files that the run began with, and `fingerprint` how it split them."""

    briefing: RunConfig
    plan: Plan
    recipe: Recipe
    pins: dict[str, str]
    photos: list[str]
    fingerprint: str


@dataclass(frozen=True)
class Season:
    """`manifest` is None until the run has been set up."""

    folder: Path
    manifest: Manifest | None

    @property
    def concluded(self) -> bool:
        return (self.folder / RESULTS_FILE).exists()


@dataclass(frozen=True)
class Photos:
    """A run's split photos. `digests` are those of all its files, and `trained` those that it is first to train on."""

    dataset: Dataset
    digests: list[str]
    trained: Set[str]


def seasons_in(runs: Path) -> list[Season]:
    manifests = (path for path in runs.glob(f"*/{_MANIFEST}") if path.parent.name.isdecimal())
    seasons = (Season(path.parent, files.load(Manifest, path)) for path in manifests)
    return sorted(seasons, key=lambda season: int(season.folder.name))


def season_for(runs: Path, briefing: RunConfig) -> Season:
    seasons = seasons_in(runs)
    own = [season for season in seasons if season.manifest and season.manifest.briefing == briefing]
    return own[-1] if own else Season(runs / f"{int(seasons[-1].folder.name) + 1 if seasons else 1:03}", None)


def photos_for(season: Season, dataset: Dataset, *, begun: bool) -> Photos:
    """Split the photos. A run that has begun keeps its stored split, and goes on without photos added since."""
    stored = season.manifest if begun else None
    if stored:
        dataset = snapshot.only_listed(dataset, set(stored.photos))
    digests = sorted({photo.digest for photo in dataset.photos})
    (dataset,) = grouped([dataset])
    others = [other.folder for other in seasons_in(season.folder.parent) if other.folder != season.folder]
    before = frozenset().union(*map(snapshot.load_trained, others))
    (lab,), trained = split.separate([split.split(dataset, snapshot.stored_sides(others))], before)
    if stored:
        lab = snapshot.as_stored(lab, dataset.photos, season.folder, snapshot.load_trained(season.folder))
    return Photos(lab, digests, trained - before)


def set_up(
    season: Season,
    briefing: RunConfig,
    plan: Plan,
    recipe: Recipe,
    pins: Mapping[str, str],
    photos: Photos,
    *,
    begun: bool,
) -> None:
    """Store what the run rests on, or if it has begun, require that nothing has changed but the size of the budget."""
    wanted = Manifest(
        briefing=briefing,
        plan=plan,
        recipe=recipe,
        pins=dict(pins),
        photos=photos.digests,
        fingerprint=snapshot.fingerprint(photos.dataset),
    )
    stored = season.manifest
    if not (begun and stored):
        snapshot.save_photos(season.folder, photos.dataset)
        snapshot.save_trained(season.folder, photos.trained)
        files.save(season.folder / _MANIFEST, wanted)
        return
    fixed = {"local_heads", "alone", "delta", *(["epsilon"] if None in (stored.plan.epsilon, plan.epsilon) else [])}
    differences = [f"{key} = {was}" for key, was in stored.plan if key in fixed and was != getattr(plan, key)]
    differences += ["another recipe or other weights"] if (stored.recipe, stored.pins) != (recipe, pins) else []
    if differences:
        raise FedleafError(
            f"This lab began the run with {'; '.join(differences)}. Give those settings to resume it, and change them "
            "in the next run."
        )
    if stored.fingerprint != wanted.fingerprint:
        change = snapshot.what_changed(season.folder, photos.dataset)
        raise FedleafError(f"Photos have changed since this run began: {change}. Undo the change to resume.")
