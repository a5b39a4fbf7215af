"""A lab's classes and photos, as found on disk."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from fedleaf_client.data import duplicates
from fedleaf_client.data.decoding.decode import INSTALL_HEIC, NEEDS_HEIC, decode
from fedleaf_client.data.labels import folders, layout
from fedleaf_client.data.labels import lab_file as lab_files
from fedleaf_client.data.labels.decision_file import Decision
from fedleaf_client.data.labels.file_index import Filed, FileIndex, Side, Skipped, some
from fedleaf_client.data.labels.lab_folder import Choices, LabFolder
from fedleaf_client.data.scanning import survey
from fedleaf_common.classes import names
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

_MAX_NAMED = 50
_REPEATED_SHARE = 0.9
_decoded: ContextVar[dict[tuple[str, int], Image.Image]] = ContextVar("decoded")


class PhotoChangedError(FedleafError):
    """A photo's file no longer holds what the run began with."""


@dataclass(frozen=True)
class LeafClass:
    """One class of a lab.

    `label` is the lab's own spelling, and `folders` every spelling found.

    `crop` and `name` are those agreed with other labs, and `key` the identity that follows from them.
    """

    label: str
    folders: tuple[str, ...]
    crop: str
    name: str
    key: str


@dataclass(frozen=True)
class Photo:
    """One labelled photo file.

    `label` indexes the lab's classes. `digest` is the SHA-256 of the file.

    Copies of one picture have the same `original`, and all that must stay on one side the same `group`. Both are the
    photo's own digest until `grouped` has compared the `look`s, of which it keeps the colours of the `border`.
    """

    path: Path
    digest: str
    label: int
    side: Side
    original: str = field(default="", kw_only=True)
    group: str = field(default="", kw_only=True)
    plot: str | None = field(default=None, kw_only=True)
    look: np.void | None = field(default=None, kw_only=True, compare=False, repr=False)
    border: bytes = field(default=b"", kw_only=True, compare=False, repr=False)

    def open(self, size: int) -> Image.Image:
        """The decoded picture, with the detail that an input of `size` pixels needs."""
        pictures = _decoded.get({})
        if (self.digest, size) not in pictures:
            pictures[self.digest, size] = decode(self.path, size, self._content())
        return pictures[self.digest, size]

    def _content(self) -> bytes:
        content = self.path.read_bytes() if self.path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise PhotoChangedError(f"{self.path} changed during the run. Put it back, or start a new run.")
        return content


@contextmanager
def decoding_once() -> Iterator[None]:
    """A scope in which this thread decodes each photo once. Callers must not change the pictures."""
    token = _decoded.set({})
    try:
        yield
    finally:
        _decoded.reset(token)


@dataclass(frozen=True)
class Dataset:
    """A lab's classes and photos.

    `given` holds the sides that the user made. `notes` tell of anything passed over, apart from the `skipped`.

    `reading` says where in its `source` the labels came from. `name_notes` tell of near misses with other labs' names.
    `trains_on_validation` holds only in a run that 0.1.0 or 0.2.0 began, whose last quarter of rounds train on a small
    lab's validation photos too. `decisions` are those of `fedleaf review` that its labels rest on.
    """

    name: str
    root: Path
    classes: tuple[LeafClass, ...]
    photos: tuple[Photo, ...]
    given: frozenset[Side]
    recipe: str | None
    notes: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()
    name_notes: tuple[str, ...] = ()
    trains_on_validation: bool = False
    reading: tuple[str, ...] = ()
    decisions: tuple[Decision, ...] = field(default=(), compare=False, repr=False)
    source: LabFolder | None = field(default=None, compare=False, repr=False)

    def on(self, side: Side) -> list[Photo]:
        """The photos of one side of the split."""
        return [photo for photo in self.photos if photo.side == side]

    def noting(self, *notes: str) -> "Dataset":
        """This dataset with more notes."""
        return replace(self, notes=(*self.notes, *notes))

    @property
    def remarks(self) -> list[str]:
        return [*skipped_notes(self.skipped, self.root), *self.notes]


def lab_name(folder: Path) -> str:
    """The name of the lab in a folder.

    A lab is named after its folder as the user typed it, not after the target of a link.
    """
    return folders.named(folders.absolute(folder.parent if folder.is_file() else folder).name)


def read_dataset(
    path: Path,
    progress: Progress,
    *,
    name: str | None = None,
    crop: str | None = None,
    classes: Set[str] = frozenset(),
    decisions: Sequence[Decision] | None = None,
) -> Dataset:
    """Read a lab's folder or table, and refuse it unless it can train.

    `name` replaces the folder's, and `crop` serves where lab.toml gives none.

    `classes` are those of a run that has begun, which settle what would otherwise be asked. Its `decisions` replace
    those that the lab has now.
    """
    source, file_index = layout.read_layout(path, classes.__contains__, decisions)
    dataset = collect(source, file_index, progress, name=name, crop=crop)
    if problem := training_problem(dataset, source):
        raise FedleafError(problem)
    return dataset


def collect(
    source: LabFolder, file_index: FileIndex, progress: Progress, *, name: str | None = None, crop: str | None = None
) -> Dataset:
    """Photos are ordered by content, so renaming one changes nothing."""
    root = source.top.path
    name = name or lab_name(root)
    if crop is not None and not names.normalise(crop):
        raise FedleafError("--crop is empty. Give the crop's name, or leave the option out.")
    lab_file = source.lab_file.model_copy(update={"crop": source.lab_file.crop or crop})
    classes = _classes(
        lab_files.agreed_names(file_index.classes, lab_file, source.lab_file_path, source.is_class), name
    )
    for line in file_index.reading if file_index.photos else ():
        progress.note(f"{name}: {line}")
    labels = {spelling: label for label, leaf_class in enumerate(classes) for spelling in leaf_class.folders}
    photos, unread = read_photos(root, file_index.photos, labels, progress)
    photos.sort(key=lambda photo: (photo.digest, photo.label, photo.side))
    notes = [*file_index.notes, *_cropless(file_index, classes)]
    skipped = (*file_index.skipped, *unread)
    lab = Dataset(
        name, root, classes, tuple(photos), frozenset(file_index.given), lab_file.recipe, tuple(notes), skipped
    )
    return replace(lab, reading=tuple(file_index.reading), decisions=file_index.decisions, source=source)


def read_photos(
    root: Path, filed: Sequence[Filed], labels: dict[str, int], progress: Progress
) -> tuple[list[Photo], list[Skipped]]:
    """The readable ones of the filed photos, and those that must be skipped."""
    with progress.bar(f"Reading {lab_name(root)}", len(filed)) as advance:
        findings = survey(root, [entry.path for entry in filed], advance)
    photos = []
    unread = []
    for entry, finding in zip(filed, findings, strict=True):
        if digest := finding["digest"].decode():
            plot = names.normalise(entry.plot or "") or None
            label = labels[entry.spelling]
            photos.append(
                Photo(
                    entry.path,
                    digest,
                    label,
                    entry.side,
                    original=digest,
                    group=digest,
                    plot=plot,
                    look=finding["look"],
                    border=finding["look"]["border"].tobytes(),
                )
            )
        else:
            unread.append(Skipped(entry.path, finding["fault"].decode(errors="ignore")))
    return photos, unread


def grouped(labs: Sequence[Dataset]) -> list[Dataset]:
    """Find the copies among all these labs' photos, and join them with each lab's plots."""
    photos = iter(grouped_photos([lab.photos for lab in labs]))
    labs = [replace(lab, photos=tuple(next(photos) for _ in lab.photos)) for lab in labs]
    return [lab.noting(*_contradictions(lab)) for lab in map(without_class_of_copies, labs)]


def grouped_photos(labs: Sequence[Sequence[Photo]]) -> list[Photo]:
    """All these labs' photos, each with its `original` and `group`."""
    photos = [photo for own in labs for photo in own]
    originals = duplicates.originals([p.digest for p in photos], [p.look for p in photos if p.look is not None])
    plots = [(number, photo.plot) if photo.plot else None for number, own in enumerate(labs) for photo in own]
    groups = duplicates.groups([originals[photo.digest] for photo in photos], plots)
    return [replace(p, original=originals[p.digest], group=groups[originals[p.digest]], look=None) for p in photos]


def skipped_notes(skipped: Sequence[Skipped], root: Path) -> list[str]:
    """A line for each of the first skipped files, and a count of the rest."""
    others = [entry for entry in skipped if entry.reason != NEEDS_HEIC]
    notes = [f"Skipped {folders.shown(entry.path, root)}: {entry.reason}." for entry in others[:_MAX_NAMED]]
    if len(others) > _MAX_NAMED:
        notes.append(f"Skipped {len(others) - _MAX_NAMED} more, which `fedleaf inspect --json` lists.")
    if heic := len(skipped) - len(others):
        notes.insert(0, f"HEIC photos are skipped ({heic}). To read them, {INSTALL_HEIC}.")
    return notes


def training_problem(lab: Dataset, source: LabFolder) -> str | None:
    """Why the lab cannot train, or None if it can."""
    trained = {lab.classes[photo.label].label for photo in lab.on("train")}
    hint = "".join(f"\n- {line}" for line in (*lab.reading, *skipped_notes(lab.skipped, lab.root)[:1], *lab.notes))
    if lab.photos and "train" not in lab.given:
        return f"{lab.root} has no train folder. Add one, with a folder of photos for each class."
    if not trained:
        remedy = "" if lab.skipped and lab.skipped[0].reason == NEEDS_HEIC else f" {layout.advice(source)}"
        return f"{lab.root} has no class folder with readable photos.{remedy}{hint}"
    if len(trained) < 2:
        return (
            f"{lab.root} has training photos of only one class, {min(trained)}. "
            f"It needs a second class, such as healthy leaves. {layout.advice(source)}{hint}"
        )
    return None


def _classes(agreed: dict[str, tuple[str, str]], lab: str) -> tuple[LeafClass, ...]:
    spellings: dict[str, list[str]] = {}
    for spelling, (crop, name) in agreed.items():
        spellings.setdefault(names.class_key(crop, name, lab=lab), []).append(spelling)
    return tuple(LeafClass(same[0], tuple(same), *agreed[same[0]], key) for key, same in sorted(spellings.items()))


def _cropless(file_index: FileIndex, classes: Sequence[LeafClass]) -> list[str]:
    """A note on classes that name no crop, beside others that do."""
    bare = [c for c in classes if not any(file_index.classes[spelling][0] for spelling in c.folders)]
    if not bare or len(bare) == len(classes):
        return []
    named = [c.crop for c in bare if c.crop != lab_files.UNSPECIFIED]
    counted = f", and count as: {some(named)}" if named else ""
    return [f"Unlike the others, {some(c.label for c in bare)} name no crop{counted}."]


def without_class_of_copies(lab: Dataset) -> Dataset:
    """The lab without a class that only repeats photos of others, such as a backup among the class folders."""
    pictures = defaultdict(set)
    labels = defaultdict(set)
    for photo in lab.photos:
        pictures[photo.label].add(photo.original)
        labels[photo.original].add(photo.label)
    reach = {
        label: len(set().union(*(labels[picture] for picture in own)))
        for label, own in pictures.items()
        if len(own) > 1 and sum(len(labels[picture]) > 1 for picture in own) >= _REPEATED_SHARE * len(own)
    }
    widest = [label for label in reach if reach[label] == max(reach.values())]
    names = [lab.classes[label].label for label in widest]
    if not lab.source or not names or any(map(lab.source.is_class, names)):
        return lab
    if len(names) > 1 or len(pictures) < 3:
        problem = f"{lab.root} is ambiguous: {some(names)} only repeats the photos of other classes."
        skipped = lab.source.lab_file.labels.skip
        present = {folder.name for folder in lab.source.top.walk()} if len(pictures) > 2 else ()
        choices: Choices = {f"{name} is no class": {"skip": [*skipped, name]} for name in names[:4] if name in present}
        raise (
            lab.source.refusal(problem, choices) if choices else FedleafError(f"{problem} Keep each in its own class.")
        )
    (dropped,) = widest
    photos = tuple(replace(p, label=p.label - (p.label > dropped)) for p in lab.photos if p.label != dropped)
    note = f"{names[0]} only repeats the photos of other classes, and is not used ({len(lab.photos) - len(photos):,})."
    return replace(lab, classes=lab.classes[:dropped] + lab.classes[dropped + 1 :], photos=photos).noting(note)


def _contradictions(lab: Dataset) -> list[str]:
    label_of: dict[str, int] = {}
    mixed = {p.original for p in lab.photos if label_of.setdefault(p.original, p.label) != p.label}
    note = f"Some pictures are filed under two classes ({len(mixed)}). `fedleaf inspect` shows them."
    return [note] if mixed else []
