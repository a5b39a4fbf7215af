"""A person's decisions, laid over the labels that a lab has in its folders or tables."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fedleaf_client.data.labels import decision_file
from fedleaf_client.data.labels.decision_file import Decision
from fedleaf_client.data.labels.decision_place import place_of
from fedleaf_client.data.labels.file_index import Filed, FileIndex, some
from fedleaf_client.data.labels.finder import Finder, name_key
from fedleaf_client.data.labels.folders import absolute
from fedleaf_client.data.labels.lab_folder import LabFolder
from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError


class Outcome(NamedTuple):
    """What some rows come to.

    `labels` has each decided photo's class, or None if it is left out, and `classes` includes the new ones.
    `rows` has all the rows about each photo. Those that are `lost` or `overtaken` have no effect.
    """

    labels: dict[Path, str | None]
    classes: dict[str, tuple[str | None, str]]
    rows: dict[Path, list[Decision]]
    lost: list[Decision]
    overtaken: list[Decision]


class Overlay:
    """Finds the photos and the classes that decisions mean, in a lab as it is filed."""

    def __init__(self, lab: LabFolder, filed: FileIndex) -> None:
        self.place = place_of(lab)
        self.fingerprint = cache(decision_file.fingerprint_of)
        self._lab = lab
        self._filed = filed
        self._spellings = dict.fromkeys(filed.unlabelled, "") | {photo.path: photo.spelling for photo in filed.photos}
        self._top = absolute(lab.top.path)
        self._is_one_side = bool(lab.side(self._top.name)) and self.place.folder == self._top.parent

    def applied(self, rows: Sequence[Decision]) -> FileIndex:
        """The lab's labels after these decisions. Every photo keeps its side and its plot."""
        filed = self._filed
        if not rows:
            return filed
        outcome = self.outcome(rows)
        unlabelled = (filed.unlabelled.get(path) or Filed(path, "", "train") for path in outcome.labels)
        # A side of a few new photos must not take the place of one that is drawn.
        new = [p if p.side in filed.given else p._replace(side="train") for p in unlabelled if not self.was(p.path)]
        photos = [
            photo._replace(spelling=spelling)
            for photo in (*filed.photos, *new)
            if (spelling := outcome.labels.get(photo.path, photo.spelling))
        ]
        counts = Counter(self._effect(path, label) for path, label in outcome.labels.items())
        effects = ", ".join(f"{count:,} {effect}" for effect, count in sorted(counts.items())) or "none holds here"
        decided = replace(
            filed,
            classes=outcome.classes,
            photos=photos,
            given=filed.given | {photo.side for photo in photos},
            skipped=[entry for entry in filed.skipped if entry.path not in outcome.labels],
            unlabelled={path: photo for path, photo in filed.unlabelled.items() if path not in outcome.labels},
            reading=[*filed.reading, f"Applied the decisions in {self.place.file}: {effects}."],
            notes=list(filed.notes),
            decisions=tuple(rows),
        )
        for what, unused in {
            "Decisions on photos that are gone or have changed": outcome.lost,
            "Decisions on photos that the lab has since filed under another class": outcome.overtaken,
        }.items():
            decided.leave_out(what, [f"{row.photo} (line {row.line})" for row in unused])
        return decided

    def outcome(self, rows: Sequence[Decision]) -> Outcome:
        """What these decisions come to. Rows that contradict each other, or name no class, are refused."""
        found, lost = self._photos_of([row for row in rows if row.kind])
        classes = FileIndex(dict(self._filed.classes))
        for row in rows:
            # One side need not have every class of its lab.
            may_be_new = row.kind == "new class" or (self._is_one_side and row.kind in ("relabel", "label"))
            if may_be_new and not class_named(row.label, classes):
                add_class(row.label, classes)
        named = cache(lambda name: class_named(name, classes))
        outcome = Outcome({}, classes.classes, found, lost, [])
        for path, own in found.items():
            for row in own:
                now = named(self.was(path))
                is_refiled = row.fingerprint and now and now != named(row.was) and (named(row.was) or not row.was)
                if is_refiled and now != named(row.label):
                    outcome.overtaken.append(row)
                    continue
                label = named(row.label) or self._without_known_label(row, path, classes.classes)
                if outcome.labels.setdefault(path, label) != label:
                    raise FedleafError(
                        f"{self.place.file}, lines {own[0].line} and {row.line}: {row.photo} has two decisions. "
                        "Delete one."
                    )
        return outcome

    def was(self, photo: Path) -> str:
        """The class under which the lab has filed a photo. Empty for an unlabelled one."""
        return self._spellings.get(photo, "")

    def holds(self, photo: Path) -> bool:
        """Whether a photo is the lab's without any decision."""
        return photo in self._spellings

    def _effect(self, photo: Path, label: str | None) -> str:
        if label is None:
            return "left out"
        if not self.was(photo):
            return "labelled"
        return "confirmed" if normalise(label) == normalise(self.was(photo)) else "relabelled"

    def _without_known_label(self, row: Decision, photo: Path, classes: Iterable[str]) -> str | None:
        """None for a photo that is left out. A confirmed one keeps its class, even if that has been renamed."""
        if row.kind == "leave out":
            return None
        if row.kind == "confirm" and row.label in ("", row.was):
            return self.was(photo) or None
        raise FedleafError(
            f"{self.place.file}, line {row.line}: {row.label} is none of the lab's classes ({some(classes)}). "
            'Correct the label, or write "new class" as the decision.'
        )

    def _photos_of(self, rows: Sequence[Decision]) -> tuple[dict[Path, list[Decision]], list[Decision]]:
        """Each photo's rows, and the rows that have no photo. A photo is sought at its path, and then by content."""
        found = defaultdict(list)
        moved = []
        for row in rows:
            path = absolute(self.place.folder / row.photo.replace("\\", "/"))
            if self._is_of_another_side(path):
                continue
            photo = self._by_path.get(path) or self._outside(path, row) or self._by_name(row)
            if photo and row.fingerprint in ("", self.fingerprint(photo)):
                found[photo].append(row)
            else:
                moved.append(row)
        lost = []
        for row in moved:
            same_size = self._by_size.get(row.fingerprint.partition("x")[0], []) if row.fingerprint else []
            same = [photo for photo in same_size if photo not in found and self.fingerprint(photo) == row.fingerprint]
            if same:
                found[min(same, key=lambda photo: self.was(photo) != row.was)].append(row)
            else:
                lost.append(row)
        return dict(found), lost

    def _is_of_another_side(self, path: Path) -> bool:
        if not self._is_one_side or path.is_relative_to(self._top):
            return False
        return path.is_relative_to(self.place.folder) or self._lab.side(self._top.name) != "train"

    def _outside(self, path: Path, row: Decision) -> Path | None:
        """A photo from beyond the lab's folder, which only its row makes one of the lab's."""
        is_file = os.path.isfile(path)  # noqa: PTH113  # Unlike Path's, it takes a name of any length.
        return path if is_file and not row.was and not path.is_relative_to(self._top) else None

    def _by_name(self, row: Decision) -> Path | None:
        """The photo of a row that was typed, which may name it as loosely as any table."""
        photos = [] if row.fingerprint else self._finder.column([row.photo], self.place.own)[0]
        return photos[0] if len(photos) == 1 and photos[0] in self._spellings else None

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._lab.top.path, list(self._spellings))

    @cached_property
    def _by_path(self) -> dict[Path, Path]:
        return {absolute(path): path for path in self._spellings}

    @cached_property
    def _by_size(self) -> dict[str, list[Path]]:
        photos = defaultdict(list)
        for path in self._spellings:
            with suppress(OSError):
                photos[str(path.stat().st_size)].append(path)
        return photos


def class_named(name: str, file_index: FileIndex) -> str | None:
    """The spelling of the class that a name means, which may lack its crop, or the zeros before a number."""
    classes = file_index.classes
    if whole := [spelling for spelling in classes if normalise(spelling) == normalise(name)]:
        return whole[0]
    loose = [spelling for spelling in classes if name_key(normalise(classes[spelling][1])) == name_key(normalise(name))]
    return loose[0] if len(loose) == 1 else None


def add_class(name: str, file_index: FileIndex) -> str:
    """Record a class that only decisions give, and return its spelling. It is of the crop that all others name."""
    crops = {crop for crop, _ in file_index.classes.values()}
    return file_index.add_class(name, crops.pop() if len(crops) == 1 else None)
