"""All the photos of a lab under review, labelled or not, as the lab has filed them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fedleaf_client.data import dataset
from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.labels import decision_file, folders, layout
from fedleaf_client.data.labels.decisions import Overlay
from fedleaf_client.data.labels.file_index import Filed, FileIndex
from fedleaf_client.data.labels.lab_folder import LabFolder
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

UNLABELLED = -1


@dataclass(frozen=True)
class Collection:
    """A lab before any decision. Its `photos` are in order of content, and the `UNLABELLED` ones come last."""

    source: LabFolder
    filed: FileIndex
    lab: Dataset
    photos: list[Photo]

    def copies(self, photo: Photo) -> list[Photo]:
        """The files that show a photo's picture under the same label. One decision covers them all."""
        return self._copies[photo.original, photo.label]

    def shown(self, photo: Photo) -> str:
        """A photo's path from the lab's folder."""
        return folders.shown(photo.path, self.lab.root)

    @cached_property
    def pictures(self) -> list[Photo]:
        """One photo for each picture, the labelled first."""
        first: dict[str, Photo] = {}
        for photo in self.photos:
            first.setdefault(photo.original, photo)
        return list(first.values())

    @cached_property
    def _copies(self) -> dict[tuple[str, int], list[Photo]]:
        copies = defaultdict(list)
        for photo in self.photos:
            copies[photo.original, photo.label].append(photo)
        return copies


def read_collection(path: Path, more: Sequence[Path], progress: Progress) -> Collection:
    """Read a lab's folder or table, and `more` folders of unlabelled photos."""
    source, filed = layout.read_as_filed(path)
    overlay = Overlay(source, filed)
    decided = overlay.outcome(decision_file.read(overlay.place.file).rows).rows
    outside = _outside(more, source, filed) + [photo for photo in decided if not overlay.holds(photo)]
    filed = replace(filed, unlabelled={photo: Filed(photo, "", "train") for photo in outside} | filed.unlabelled)
    lab = dataset.collect(source, filed, progress)
    # Under another root, since the cache keeps one list of photos for each.
    loose, unread = dataset.read_photos(
        lab.root / "unlabelled", list(filed.unlabelled.values()), {"": UNLABELLED}, progress
    )
    loose.sort(key=lambda photo: photo.digest)
    skipped = [*(entry for entry in lab.skipped if entry.path not in filed.unlabelled), *unread]
    for note in dataset.skipped_notes(skipped, lab.root):
        progress.warn(note)
    if not lab.photos and not loose:
        raise FedleafError(f"{path} holds no readable photos. Give a lab's folder, or its table of photos and labels.")
    grouped = dataset.grouped_photos([[*lab.photos, *loose]])
    lab = dataset.without_class_of_copies(replace(lab, photos=tuple(grouped[: len(lab.photos)])))
    for note in lab.notes:
        progress.warn(note)
    by_path = {photo.path: photo for photo in (*lab.photos, *grouped[len(grouped) - len(loose) :])}
    return Collection(source, filed, lab, list(by_path.values()))


def _outside(more: Sequence[Path], source: LabFolder, filed: FileIndex) -> list[Path]:
    """The photos in the folders of --unlabelled that are not the lab's already."""
    top = folders.absolute(source.top.path)
    known = {folders.absolute(photo) for photo in (*(entry.path for entry in filed.photos), *filed.unlabelled)}
    offered = {folders.absolute(photo) for photo in filed.unlabelled}
    outside = []
    for folder in more:
        photos = [folders.absolute(photo) for photo in folders.expand([folder])]
        if folders.absolute(folder).is_relative_to(top) and offered.isdisjoint(photos):
            raise FedleafError(
                f"{folder} lies in the lab's folder, where its photos have a class or are skipped. Move them to "
                f"{source.top.path / 'unlabelled'}, and leave out --unlabelled."
            )
        outside += [photo for photo in photos if photo not in known and not photo.is_relative_to(top)]
    return outside
