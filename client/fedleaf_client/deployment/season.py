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
from fedleaf_common.storage import files, run_manifest

RESULTS_FILE = "results.json"


class Manifest(files.Stored):
    """What a lab's run began with. `photos` holds the digests of all its files, and `fingerprint` their split."""

    briefing: RunConfig
    plan: Plan
    recipe: Recipe
    pins: dict[str, str]
    photos: list[str]
    fingerprint: str


@dataclass(frozen=True)
class Season:
    """One run's folder in a lab's home. `manifest` is None until the run has been set up."""

    folder: Path
    manifest: Manifest | None

    @property
    def concluded(self) -> bool:
        """Whether the run has its results."""
        return (self.folder / RESULTS_FILE).exists()

    @property
    def has_trained(self) -> bool:
        """Whether the lab has stored any training in this run, which ties it to its photos and settings."""
        return self.concluded or any(self.folder.glob("*.safetensors"))


@dataclass(frozen=True)
class Photos:
    """A run's split photos. `digests` are those of all its files, and `trained` those that it is first to train on."""

    dataset: Dataset
    digests: list[str]
    trained: Set[str]


def seasons_in(runs: Path) -> list[Season]:
    """The runs that the lab has set up, the oldest first."""
    return [Season(folder, manifest) for folder, manifest in run_manifest.numbered_runs(Manifest, runs)]


def season_for(runs: Path, briefing: RunConfig) -> Season:
    """The lab's folder for the run that the server announces, which is a new one if it has none yet."""
    own = [season for season in seasons_in(runs) if season.manifest and season.manifest.briefing == briefing]
    return own[-1] if own else Season(run_manifest.next_folder(runs), None)


def photos_for(season: Season, dataset: Dataset, *, begun: bool) -> Photos:
    """Split the photos. A run that has begun keeps its stored split, and goes on without photos added since."""
    stored = season.manifest if begun else None
    if stored:
        run_manifest.require_files(
            season.folder / snapshot.PHOTOS_FILE,
            season.folder / snapshot.TRAINED_FILE,
            remedy=f"move the folder {season.folder} away and repeat the command",
        )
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
        snapshot.save_decisions(season.folder, photos.dataset)
        snapshot.save_trained(season.folder, photos.trained)
        files.save(season.folder / run_manifest.FILE_NAME, wanted)
        return
    fixed = {"local_heads", "alone", "delta"}
    if stored.plan.epsilon is None or plan.epsilon is None:
        fixed.add("epsilon")
    differences = run_manifest.differences(stored.plan, plan, only=fixed)
    if stored.recipe != recipe or stored.pins != pins:
        differences.append("another recipe or other weights")
    run_manifest.require_same(
        differences, "This lab began the run with", "Give those settings to resume it, and change them in the next run."
    )
    if stored.fingerprint != wanted.fingerprint:
        change = snapshot.what_changed(season.folder, photos.dataset)
        raise FedleafError(f"Photos have changed since this run began: {change}. Undo the change to resume.")
