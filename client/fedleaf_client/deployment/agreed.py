"""A lab's classes beside the coordinator's agreed list: those that it lacks, and names that match nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedleaf_client.data import near_misses
from fedleaf_client.data.dataset import Dataset, LeafClass
from fedleaf_client.data.labels.file_index import some
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.season import Season
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_common.classes.class_list import AgreedClass, ClassList
from fedleaf_common.classes.names import class_key, normalise
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files

Confirm = Callable[[str], bool]
"""Asks the user a question that has yes or no for an answer."""

_ADDED_FILE = "added-classes.json"
_MAX_NAMED = 20


@dataclass(frozen=True)
class NameCheck:
    """The check of a lab's classes before a run. `confirm` is None where there is nobody to ask.

    It goes by the settings that the home remembers, and adds the user's answers to them.
    """

    home: Home
    confirm: Confirm | None
    progress: Progress

    @property
    def _settings(self) -> LabSettings:
        return self.home.settings({})

    def apply(self, dataset: Dataset, agreed: Sequence[AgreedClass], season: Season, *, begun: bool) -> Dataset:
        """Return the dataset with notes on its names, and with the agreed classes that the lab has taken up.

        A run that has begun keeps the classes that it began with, whatever the list says now. Names mean nothing to
        other labs under local heads, and the server must learn nothing of them, so such a lab is never stopped.
        """
        notes = (*near_misses.within(dataset), *near_misses.against(dataset, agreed))
        for note in notes:
            self.progress.note(f"Check the names: {note}")
        path = season.folder / _ADDED_FILE
        if not begun:
            added: list[AgreedClass] = []
            if agreed and not self._settings.local_heads:
                self._require_a_match(dataset, agreed)
                added = self._offer(lacking(dataset, agreed))
            files.save(path, ClassList(classes=tuple(added)))
            if notes:
                self.progress.note("Names are fixed once the rounds begin. To change one, press Ctrl-C and join again.")
        taken_up = files.load(ClassList, path).classes if path.exists() else ()
        return replace(with_classes(dataset, taken_up), name_notes=notes)

    def _require_a_match(self, dataset: Dataset, agreed: Sequence[AgreedClass]) -> None:
        listed = _by_key(dataset, agreed)
        if self._settings.own_names or any(own.key in listed for own in dataset.classes):
            return
        problem = (
            "None of this lab's classes is on the agreed list, so it would probably learn nothing from other labs."
        )
        if not (self.confirm and self.confirm(f"{problem} Train with these names anyway?")):
            examples = some(" ".join(filter(None, (entry.crop, entry.name))) for entry in agreed)
            raise FedleafError(
                f"{problem} The list has: {examples}. Give --crop, or put the crop and [aliases] in lab.toml, and run "
                "the same command again. To train with these names anyway, add --own-names."
            )
        self.home.remember(self.home.settings({"own_names": True}))

    def _offer(self, offered: list[AgreedClass]) -> list[AgreedClass]:
        """Those of the offered classes that the lab takes up: all or none."""
        if not offered:
            return []
        names = ", ".join(entry.name for entry in offered[:_MAX_NAMED])
        more = f" and {len(offered) - _MAX_NAMED} more" if len(offered) > _MAX_NAMED else ""
        self.progress.note(f"The agreed list has classes that this lab lacks: {names}{more}.")
        wanted = self._settings.all_classes
        if wanted is None and self.confirm:
            wanted = self.confirm("Let this lab's model learn them from the other labs?")
            self.home.remember(self.home.settings({"all_classes": wanted}))
        if wanted:
            self.progress.note("  Its model will know those of them that other labs train.")
            return offered
        self.progress.note("  To learn them from the other labs, press Ctrl-C and join again with --all-classes.")
        return []


def lacking(dataset: Dataset, agreed: Sequence[AgreedClass]) -> list[AgreedClass]:
    """Return the agreed classes of a lab's crops that it does not have, each with its crop.

    One that the lab seems to have under a misspelt name is left out, since its model would then hold it twice.
    """
    listed = _by_key(dataset, agreed)
    held = {own.key for own in dataset.classes}
    missing = [entry for key, entry in listed.items() if key not in held and not normalise(entry.name).isdecimal()]
    unlisted = [own for own in dataset.classes if own.key not in listed]
    close = near_misses.near([c.name for c in missing], [c.name for c in unlisted], (c.crop for c in dataset.classes))
    return [
        entry
        for entry, row in zip(missing, close, strict=True)
        if not any(is_close and own.crop == entry.crop for own, is_close in zip(unlisted, row, strict=True))
    ]


def with_classes(dataset: Dataset, added: Sequence[AgreedClass]) -> Dataset:
    """Return the dataset with more classes, as if each had an empty folder."""
    classes = {own.key: own for own in dataset.classes}
    spellings = {normalise(folder) for own in dataset.classes for folder in own.folders}
    several_crops = len({normalise(own.crop) for own in dataset.classes}) > 1
    with_crop = several_crops or all("___" in own.label for own in dataset.classes)
    for key, entry in _by_key(dataset, added).items():
        label = f"{entry.crop}___{entry.name}" if with_crop or normalise(entry.name) in spellings else entry.name
        classes.setdefault(key, LeafClass(label, (label,), entry.crop or "", entry.name, key))
    places = {key: place for place, key in enumerate(sorted(classes))}
    photos = tuple(replace(photo, label=places[dataset.classes[photo.label].key]) for photo in dataset.photos)
    return replace(dataset, classes=tuple(classes[key] for key in places), photos=photos)


def _by_key(dataset: Dataset, agreed: Sequence[AgreedClass]) -> dict[str, AgreedClass]:
    """The agreed classes of the lab's crops, with each crop in the lab's spelling. An entry without one fits any."""
    return {
        class_key(crop, entry.name, lab=dataset.name): AgreedClass(crop=crop, name=entry.name)
        for crop in dict.fromkeys(own.crop for own in dataset.classes)
        for entry in agreed
        if entry.crop is None or normalise(entry.crop) == normalise(crop)
    }
