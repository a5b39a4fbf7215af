"""A simulation's folder: what marks it as one run's own, and what may resume or continue it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from fedleaf_client.data import snapshot
from fedleaf_client.data.dataset import Dataset, lab_name
from fedleaf_client.data.labels.file_index import Side
from fedleaf_client.data.labels.folders import means_unlabelled
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.errors import FedleafError
from fedleaf_common.lineage import Generation, Lineage
from fedleaf_common.results import Results
from fedleaf_common.storage import files, output_paths, run_manifest
from fedleaf_server import checkpoint
from fedleaf_server.checkpoint import Checkpoint

_NEW_FOLDER = "Give another --out for a new run"


def _without_grouped(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key != "grouped"}


class Manifest(files.Stored):
    """All that decides a run's result. `labs` and `pins` hold digests; `earlier` is that of the run it continues.

    `own` holds the recipes of the labs that do not use the federation's. `sources` holds, for each lab, the digest
    of its folder's photos before any split; formats 1 and 2 have none. `strategy` and `hook` describe the objects
    that were given in Python. `hold_out` holds the digests of the labs that take no part.
    """

    migrations: ClassVar[Mapping[int, files.Migration]] = {3: _without_grouped}

    format: int = 5
    plan: Plan
    recipe: Recipe
    pins: dict[str, str]
    labs: dict[str, str]
    earlier: str | None
    generated: bool
    own: dict[str, Recipe] = {}
    masked: bool = False
    sources: dict[str, str] = {}
    strategy: str | None = None
    hook: str | None = None
    hold_out: dict[str, str] = {}


@dataclass(frozen=True)
class Earlier:
    """A finished run to start from, and the digests of every photo that its backbones have trained on.

    `sides` are those of its labs' photos, by digest. `lineage` is that of its weights.
    """

    start: Checkpoint
    recipe: Recipe
    own: dict[str, Recipe]
    trained: frozenset[str]
    digest: str
    sides: dict[str, Side]
    lineage: Lineage


class RunFolder:
    """The `--out` folder of a simulation, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.server = path / "server"
        self.former_cache = path / "cache"  # Left by an unfinished run of 0.3.0 or earlier.
        self.hook_state = path / "hook-state"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self._manifest = path / run_manifest.FILE_NAME
        self._checkpoint = self.server / checkpoint.FILE_NAME

    def home(self, lab: str) -> Path:
        """A lab's own folder."""
        return self.path / "labs" / lab

    def require_usable(self, sites: Sequence[Path]) -> None:
        """Refuse, before any work, a folder that lies among the photos, holds other things, or has lost a file."""
        output_paths.require_outside(self.path, sites)
        if self._checkpoint.exists():
            self._require_lists()
        output_paths.require_own_folder(self._manifest, "fedleaf run", f"{_NEW_FOLDER}.")
        if self.results.exists() or any(self.path.glob("labs/*/*.safetensors")):
            self.require_files(self._checkpoint)

    def require_files(self, *paths: Path) -> None:
        """Name the first of these files of the run that is missing."""
        run_manifest.require_files(*paths, remedy="give another --out to train again")

    def begun(self) -> Manifest | None:
        """The manifest of the run that has begun here, if one has."""
        return files.load(Manifest, self._manifest) if self._checkpoint.exists() else None

    def stored_classes(self) -> set[str]:
        """The run's classes that today's reading might not give.

        Formats 1 and 2 took some readings of labels without asking, and 0.3.0 took `unlabelled/` for a class.
        """
        stored = self.begun()
        classes = snapshot.stored_classes(map(self.home, stored.labs)) if stored else set()
        return set(filter(means_unlabelled, classes)) if stored and stored.sources else classes

    def as_stored(
        self, labs: Sequence[Dataset], sites: Mapping[Path, Dataset], sources: Mapping[str, str]
    ) -> list[Dataset]:
        """The labs with the split that this folder's run began with. Those of another run are left for `claim`."""
        stored = self.begun()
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
            if not self._checkpoint.exists():
                for lab in labs:
                    snapshot.save_photos(self.home(lab.name), lab)
                snapshot.save_trained(self.path, trained)
                start.save(self.server)
            yield

    def as_earlier(self) -> Earlier:
        """This folder's finished run, as the start of another."""
        if not self._checkpoint.is_file():
            raise FedleafError(f"{self.path} holds no fedleaf run. Give --from the --out folder of a finished run.")
        state = Checkpoint.load(self.server)
        if state.history.tuning is None:
            raise FedleafError(f"The run in {self.path} is not finished. Run its command again, then start from it.")
        digest = hashlib.sha256(b"".join(offset.tobytes() for offset in state.current.offsets.values())).hexdigest()
        run_manifest.require_files(self._manifest, self.path / snapshot.TRAINED_FILE, remedy="leave out --from")
        trained = snapshot.load_trained(self.path)
        manifest = files.load(Manifest, self._manifest)
        sides = snapshot.stored_sides(map(self.home, manifest.labs))
        lineage = self._lineage(manifest, state.history.work)
        return Earlier(state.next_season(), manifest.recipe, manifest.own, trained, digest, sides, lineage)

    def _lineage(self, manifest: Manifest, work: dict[str, int]) -> Lineage:
        """The lineage of this folder's weights. Results before format 5 do not say what a `--from` run held."""
        stored = files.load(Results, self.results).lineage if self.results.exists() else None
        before = Lineage(whole=manifest.earlier is None)
        if stored:
            before = Lineage(runs=stored.runs[:-1], whole=stored.whole)
        folder = lab_name(self.path)
        return before.followed_by(Generation(number=len(before.runs) + 1, work=work, folder=folder))

    def _require_lists(self) -> None:
        """A run writes its manifest and its lists of photos before its first checkpoint."""
        self.require_files(self._manifest, self.path / snapshot.TRAINED_FILE)
        labs = files.load(Manifest, self._manifest).labs
        self.require_files(*(self.home(lab) / snapshot.PHOTOS_FILE for lab in labs))

    def _same_photos(self, stored: Manifest, wanted: Manifest, lab: Dataset) -> bool:
        if stored.sources:
            return stored.sources[lab.name] == wanted.sources[lab.name]
        if stored.labs[lab.name] == wanted.labs[lab.name]:
            return True
        # The digest of a dealt lab covers the order of dealing, which its list of photos does not keep.
        return stored.plan.labs_per_site > 1 and snapshot.is_listed(self.home(lab.name), lab)

    def _require_same(self, stored: Manifest, wanted: Manifest, labs: Sequence[Dataset]) -> None:
        run_manifest.require_same(
            _differences(stored, wanted),
            f"{self.path} holds a different run, with",
            f"{_NEW_FOLDER}, or repeat that run's command to resume it.",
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


def _differences(stored: Manifest, wanted: Manifest) -> list[str]:
    """What the stored run has that the wanted one has not, photos aside."""
    differences = run_manifest.differences(stored.plan, wanted.plan)
    if stored.labs.keys() != wanted.labs.keys():
        differences.append(f"the labs {', '.join(stored.labs)}")
    if stored.recipe != wanted.recipe or stored.own != wanted.own:
        differences.append("another recipe (which it keeps if you give none)")
    elif stored.pins != wanted.pins:
        differences.append("other pretrained weights")
    if stored.earlier != wanted.earlier:
        differences.append("another --from" if stored.earlier else "no --from")
    if stored.plan.hold_out == wanted.plan.hold_out and stored.hold_out != wanted.hold_out:
        differences.append(f"other test photos in {', '.join(stored.hold_out)}")
    if stored.masked != wanted.masked:
        differences.append("--masking" if stored.masked else "no --masking")
    if stored.generated != wanted.generated:
        differences.append("generated photos" if stored.generated else "your own photos")
    if stored.strategy != wanted.strategy:
        differences.append(f"the strategy {stored.strategy}" if stored.strategy else "no strategy object")
    if stored.hook != wanted.hook:
        differences.append(f"the hook {stored.hook}" if stored.hook else "no hook")
    return differences
