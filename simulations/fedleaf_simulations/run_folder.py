"""A simulation's folder: what marks it as one run's own, and what may resume or continue it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedleaf_client.data import snapshot
from fedleaf_client.data.dataset import Dataset
from fedleaf_client.data.labels.file_index import Side
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files
from fedleaf_server import checkpoint
from fedleaf_server.checkpoint import Checkpoint

_NEW_FOLDER = "Give another --out for a new run"


class Manifest(files.Stored):
    """All that decides a run's result. `labs` and `pins` hold digests; `earlier` is that of the run it continues.

    `own` holds the recipes of the labs that do not use the federation's. `sources` holds, for each lab, the digest
    of its folder's photos before any split; formats 1 and 2 have none. `grouped` is false only in format 1.
    """

    format: int = 3
    plan: Plan
    recipe: Recipe
    pins: dict[str, str]
    labs: dict[str, str]
    earlier: str | None
    generated: bool
    own: dict[str, Recipe] = {}
    grouped: bool = False
    masked: bool = False
    sources: dict[str, str] = {}


@dataclass(frozen=True)
class Earlier:
    """A finished run to start from, and the digests of every photo that its backbones have trained on.

    `sides` are those of its labs' photos, by digest.
    """

    start: Checkpoint
    recipe: Recipe
    own: dict[str, Recipe]
    trained: frozenset[str]
    digest: str
    sides: dict[str, Side]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.server, self.cache = path / "server", path / "cache"
        self.results, self.report = path / "results.json", path / "report.html"
        self._manifest = path / "run.json"

    def home(self, lab: str) -> Path:
        return self.path / "labs" / lab

    def require_apart(self, sites: Sequence[Path]) -> None:
        for site in sites:
            if self.path.resolve().is_relative_to(site.resolve()):
                raise FedleafError(f"{self.path} lies inside the photo folder {site}. Give an --out outside it.")

    def require_usable(self, sites: Sequence[Path]) -> None:
        """Refuse, before any work, a folder that holds other things or lies among the photos."""
        self.require_apart(sites)
        if files.occupied(self.path, self._manifest):
            raise FedleafError(f"{self.path} already holds something that is no fedleaf run. {_NEW_FOLDER}.")

    def recipe_of_format_1(self) -> Recipe | None:
        """The recipe of a run of format 1, whose default is no longer ours."""
        stored = self._begun()
        return stored.recipe if stored and not stored.grouped else None

    def stored_classes(self) -> set[str]:
        """Of a run of format 1 or 2, whose release took without asking some readings that we would ask about."""
        stored = self._begun()
        return snapshot.stored_classes(map(self.home, stored.labs)) if stored and not stored.sources else set()

    def as_stored(
        self, labs: Sequence[Dataset], sites: Mapping[Path, Dataset], sources: Mapping[str, str]
    ) -> list[Dataset]:
        """The labs with the split that this folder's run began with. Those of another run are left for `claim`."""
        stored = self._begun()
        if not stored or stored.labs.keys() != sources.keys() or stored.sources not in ({}, sources):
            return list(labs)
        trained = snapshot.load_trained(self.path)
        return [snapshot.as_stored(lab, sites[lab.root].photos, self.home(lab.name), trained) for lab in labs]

    @contextmanager
    def claim(
        self, manifest: Manifest, labs: Sequence[Dataset], trained: Set[str], start: Checkpoint
    ) -> Iterator[None]:
        """Hold the folder for this run: set it up if it is new, and refuse it if it belongs to another."""
        with files.exclusive(self.path):
            if self._manifest.exists():
                self._require_same(files.load(Manifest, self._manifest), manifest, labs)
            else:
                files.save(self._manifest, manifest)
            if not (self.server / checkpoint.FILE_NAME).exists():
                for lab in labs:
                    snapshot.save_photos(self.home(lab.name), lab)
                snapshot.save_trained(self.path, trained)
                start.save(self.server)
            yield

    def as_earlier(self) -> Earlier:
        if not (self.server / checkpoint.FILE_NAME).is_file():
            raise FedleafError(f"{self.path} holds no fedleaf run. Give --from the --out folder of a finished run.")
        state = Checkpoint.load(self.server)
        if state.history.tuning is None:
            raise FedleafError(f"The run in {self.path} is not finished. Run its command again, then start from it.")
        digest = hashlib.sha256(b"".join(offset.tobytes() for offset in state.current.offsets.values())).hexdigest()
        trained = snapshot.load_trained(self.path)
        manifest = files.load(Manifest, self._manifest)
        sides = snapshot.stored_sides(map(self.home, manifest.labs))
        return Earlier(state.next_season(), manifest.recipe, manifest.own, trained, digest, sides)

    def _begun(self) -> Manifest | None:
        return files.load(Manifest, self._manifest) if (self.server / checkpoint.FILE_NAME).exists() else None

    def _same_photos(self, stored: Manifest, wanted: Manifest, lab: Dataset) -> bool:
        if stored.sources:
            return stored.sources[lab.name] == wanted.sources[lab.name]
        if stored.labs[lab.name] == wanted.labs[lab.name]:
            return True
        # The digest of a dealt lab covers the order of dealing, which its list of photos does not keep.
        return stored.plan.labs_per_site > 1 and snapshot.is_listed(self.home(lab.name), lab)

    def _require_same(self, stored: Manifest, wanted: Manifest, labs: Sequence[Dataset]) -> None:
        differences = [f"{key} = {was}" for key, was in stored.plan if was != getattr(wanted.plan, key)]
        if stored.labs.keys() != wanted.labs.keys():
            differences.append(f"the labs {', '.join(stored.labs)}")
        if (stored.recipe, stored.own) != (wanted.recipe, wanted.own):
            differences.append("another recipe")
        elif stored.pins != wanted.pins:
            differences.append("other pretrained weights")
        if stored.earlier != wanted.earlier:
            differences.append("another --from" if stored.earlier else "no --from")
        if stored.masked != wanted.masked:
            differences.append("--masking" if stored.masked else "no --masking")
        if stored.generated != wanted.generated:
            differences.append("generated photos" if stored.generated else "your own photos")
        if differences:
            raise FedleafError(
                f"{self.path} holds a different run, with {'; '.join(differences)}. "
                f"{_NEW_FOLDER}, or repeat that run's command to resume it."
            )
        changed = [
            f"{lab.name} ({snapshot.what_changed(self.home(lab.name), lab)})"
            for lab in labs
            if not self._same_photos(stored, wanted, lab)
        ]
        if changed:
            raise FedleafError(
                f"Photos have changed since the run in {self.path} began: {'; '.join(changed)}. "
                f"{_NEW_FOLDER}, or undo the change to resume."
            )
