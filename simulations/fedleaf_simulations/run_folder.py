"""A simulation's folder: what marks it as one run's own, and what may resume or continue it."""

import hashlib
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fedleaf_client.photos.collection import Collection
from fedleaf_client.photos.folders import Side, printable
from fedleaf_common import files
from fedleaf_common.config import Plan, Recipe
from fedleaf_common.errors import FedleafError
from fedleaf_server import checkpoint
from fedleaf_server.checkpoint import Checkpoint

_NEW_FOLDER = "Give another --out for a new run"


class Manifest(files.Stored):
    """All that decides a run's result. `labs` and `pins` hold digests; `earlier` is that of the run it continues."""

    plan: Plan
    recipe: Recipe
    pins: dict[str, str]
    labs: dict[str, str]
    earlier: str | None
    generated: bool


class _ListedPhoto(files.Record):
    path: str
    sha256: str
    label: str
    side: Side


class _PhotoList(files.Stored):
    photos: list[_ListedPhoto]


class _Trained(files.Stored):
    sha256: list[str]


@dataclass(frozen=True)
class Earlier:
    """A finished run to start from, and the digests of every photo that its backbones have trained on."""

    start: Checkpoint
    recipe: Recipe
    trained: frozenset[str]
    digest: str


def fingerprint(lab: Collection) -> str:
    classes = [(leaf_class.key, leaf_class.label) for leaf_class in lab.classes]
    photos = [(photo.digest, photo.label, photo.side) for photo in lab.photos]
    return hashlib.sha256(ascii((classes, photos, sorted(lab.given))).encode()).hexdigest()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.server, self.cache = path / "server", path / "cache"
        self.results, self.report = path / "results.json", path / "report.html"
        self._manifest, self._trained, self._lock = path / "run.json", path / "trained-photos.json", path / ".lock"

    def home(self, lab: str) -> Path:
        return self.path / "labs" / lab

    def require_usable(self, sites: Sequence[Path]) -> None:
        """Refuse, before any work, a folder that holds other things or lies among the photos."""
        for site in sites:
            if self.path.resolve().is_relative_to(site.resolve()):
                raise FedleafError(f"{self.path} lies inside the photo folder {site}. Give an --out outside it.")
        ours = {self._lock, files.partial_path(self._manifest), self.path / ".DS_Store"}
        occupied = self.path.is_file() or (self.path.is_dir() and set(self.path.iterdir()) - ours)
        if occupied and not self._manifest.is_file():
            raise FedleafError(f"{self.path} already holds something that is no fedleaf run. {_NEW_FOLDER}.")

    @contextmanager
    def claim(
        self, manifest: Manifest, labs: Sequence[Collection], trained: Set[str], start: Checkpoint
    ) -> Iterator[None]:
        """Hold the folder for this run: set it up if it is new, and refuse it if it belongs to another."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._lock).acquire(blocking=False)
        except Timeout as error:
            raise FedleafError(f"Another fedleaf is working in {self.path}. Wait for it, or stop it.") from error
        with lock:
            if self._manifest.exists():
                self._require_same(files.load(Manifest, self._manifest), manifest, labs)
            else:
                files.save(self._manifest, manifest)
            if not (self.server / checkpoint.FILE_NAME).exists():
                for lab in labs:
                    files.save(self._photo_list(lab), _list_photos(lab))
                files.save(self._trained, _Trained(sha256=sorted(trained)))
                start.save(self.server)
            yield

    def as_earlier(self) -> Earlier:
        if not (self.server / checkpoint.FILE_NAME).is_file():
            raise FedleafError(f"{self.path} holds no fedleaf run. Give --from the --out folder of a finished run.")
        state = Checkpoint.load(self.server)
        if state.history.tuning is None:
            raise FedleafError(f"The run in {self.path} is not finished. Run its command again, then start from it.")
        digest = hashlib.sha256(b"".join(offset.tobytes() for offset in state.offsets.values())).hexdigest()
        trained = frozenset(files.load(_Trained, self._trained).sha256)
        return Earlier(state.next_season(), files.load(Manifest, self._manifest).recipe, trained, digest)

    def _photo_list(self, lab: Collection) -> Path:
        return self.home(lab.name) / "photos.json"

    def _require_same(self, stored: Manifest, wanted: Manifest, labs: Sequence[Collection]) -> None:
        differences = [f"{key} = {was}" for key, was in stored.plan if was != getattr(wanted.plan, key)]
        if stored.labs.keys() != wanted.labs.keys():
            differences.append(f"the labs {', '.join(stored.labs)}")
        if stored.recipe != wanted.recipe:
            differences.append("another recipe")
        elif stored.pins != wanted.pins:
            differences.append("other pretrained weights")
        if stored.earlier != wanted.earlier:
            differences.append("another --from" if stored.earlier else "no --from")
        if stored.generated != wanted.generated:
            differences.append("generated photos" if stored.generated else "your own photos")
        if differences:
            raise FedleafError(
                f"{self.path} holds a different run, with {'; '.join(differences)}. "
                f"{_NEW_FOLDER}, or repeat that run's command to resume it."
            )
        changed = [
            f"{lab.name} ({self._change(lab)})" for lab in labs if stored.labs[lab.name] != wanted.labs[lab.name]
        ]
        if changed:
            raise FedleafError(
                f"Photos have changed since the run in {self.path} began: {'; '.join(changed)}. "
                f"{_NEW_FOLDER}, or undo the change to resume."
            )

    def _change(self, lab: Collection) -> str:
        path = self._photo_list(lab)
        now = _list_photos(lab).photos
        then = files.load(_PhotoList, path).photos if path.exists() else now
        paths = sorted({photo.path for photo in set(now) ^ set(then)})
        if not paths:
            return "its classes or its lab.toml"
        return f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else paths[0]


def _list_photos(lab: Collection) -> _PhotoList:
    listed = (
        _ListedPhoto(
            path=printable(photo.path.relative_to(lab.root).as_posix()),
            sha256=photo.digest,
            label=lab.classes[photo.label].label,
            side=photo.side,
        )
        for photo in lab.photos
    )
    return _PhotoList(photos=sorted(listed, key=lambda photo: photo.path))
