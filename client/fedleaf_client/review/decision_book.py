"""A lab's decisions while it is under review. The file alone holds them, since a spreadsheet may change it any time."""

import errno
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.labels import decision_file, folders
from fedleaf_client.data.labels.decision_file import Decision, Decisions, Kind
from fedleaf_client.data.labels.decisions import Outcome, Overlay, add_class, class_named
from fedleaf_client.data.labels.file_index import FileIndex
from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.review.collection import UNLABELLED, Collection
from fedleaf_common.classes.names import normalise
from fedleaf_common.display import visible
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

_MAX_NAME = 200


class Standing(NamedTuple):
    """A photo's class, if it has one, and whether a person `decided` that. A photo that is left out has none."""

    label: str | None
    decided: bool


class DecidedElsewhereError(FedleafError):
    """A photo's decision is no longer the one that the page showed."""


class DecisionBook:
    """Reads and writes the decisions on a collection. Classes go by the lab's own label for each."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._overlay = Overlay(collection.source, collection.filed)
        self._place = self._overlay.place
        self._labels = {name: known.label for known in collection.lab.classes for name in known.folders}
        self._content: bytes | None = None
        self._decisions = Decisions()
        self._outcome: Outcome = self._overlay.outcome([])
        self.refresh()

    @property
    def file(self) -> Path:
        """The file to which decisions go."""
        return self._place.spare if self.is_spare else self._place.own

    @cached_property
    def is_spare(self) -> bool:
        """Whether decisions are kept outside the lab's folder, because that is or was read-only."""
        return self._place.has_spare or not _can_write(self._place.own)

    @property
    def classes(self) -> list[str]:
        """The lab's classes, and then those that decisions add."""
        added = [name for name in self._outcome.classes if name not in self._collection.filed.classes]
        return [*(known.label for known in self._collection.lab.classes), *added]

    @property
    def unused(self) -> int:
        """The number of rows that have no effect."""
        return len(self._outcome.lost) + len(self._outcome.overtaken)

    def refresh(self) -> None:
        """Take in any change to the file."""
        path = self._place.file
        content = files.read(path) if path.exists() else b""
        if content != self._content:
            decisions = decision_file.read(path)
            self._outcome = self._overlay.outcome(decisions.rows)
            self._decisions = decisions
            self._content = content

    def filed_label(self, photo: Photo) -> str | None:
        """A photo's class without any decision."""
        return None if photo.label == UNLABELLED else self._collection.lab.classes[photo.label].label

    def standing(self, photo: Photo) -> Standing:
        """Where a photo stands now."""
        if photo.path not in self._outcome.labels:
            return Standing(self.filed_label(photo), decided=False)
        spelling = self._outcome.labels[photo.path]
        return Standing(spelling and self._labels.get(spelling, spelling), decided=True)

    def decided(self) -> list[Photo]:
        """The photos that have a decision, the latest first."""
        photos = (photo for photo in self._collection.photos if photo.path in self._outcome.labels)
        return sorted(photos, key=lambda photo: -self._outcome.rows[photo.path][-1].line)

    def record(self, photo: Photo, wanted: Standing, seen: Standing) -> None:
        """Save a decision on a photo and its copies, or take theirs back. `seen` is what the person was shown."""
        # Another `fedleaf review` may be writing. The lock lies outside the lab's folder.
        with FileLock(cache_folder() / "review" / f"{self._place.spare.parent.name}.lock"):
            self.refresh()
            if self.standing(photo) not in (seen, wanted):
                raise DecidedElsewhereError("This photo was decided elsewhere meanwhile. It is shown as it stands now.")
            copies = self._collection.copies(photo)
            former = {copy.path: self._outcome.rows.get(copy.path, []) for copy in copies}
            replaced = {row for rows in former.values() for row in rows}
            rows = [row for row in self._decisions.rows if row not in replaced]
            if wanted.decided:
                rows += [self._row(copy, wanted.label, former[copy.path]) for copy in copies]
            else:  # The user's notes stay.
                rows += [row._replace(kind=None, label="") for row in sorted(replaced) if any(row.others)]
            self._overlay.outcome(rows)  # Never write what training would refuse.
            decision_file.write(self.file, self._decisions._replace(rows=rows))
            self.refresh()

    def _row(self, photo: Photo, label: str | None, former: Sequence[Decision]) -> Decision:
        was = self._overlay.was(photo.path)
        kind: Kind = "leave out"
        if label is not None:
            label = self._spelling(label)
            if label not in self._collection.filed.classes:
                kind = "new class"
            elif self._labels.get(label) == self.filed_label(photo):
                kind = "confirm"
                label = was
            else:
                kind = "relabel" if was else "label"
        path = folders.shown(folders.absolute(photo.path), self._place.folder)
        others = former[0].others if former else ()
        return Decision(path, kind, label or "", was, self._overlay.fingerprint(photo.path), others)

    def _spelling(self, name: str) -> str:
        """The class that a name means, which may be new."""
        classes = FileIndex(dict(self._outcome.classes))
        if known := name if name in classes.classes else class_named(name, classes):
            return known
        name = " ".join(name.split())
        if not normalise(name) or len(name) > _MAX_NAME or "?" in name or visible(name) != name:
            raise FedleafError(f"Give the new class a name of 1 to {_MAX_NAME} letters, without a question mark.")
        return add_class(name, classes)


def _can_write(path: Path) -> bool:
    """Whether a file can be made beside this one. Only trying tells, on Windows and on network drives."""
    probe = files.partial_path(path.with_suffix(".probe"))
    try:
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        return False
    return True
