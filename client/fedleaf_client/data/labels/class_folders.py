"""Photos whose classes are the folders that they lie in.

Folders are counted in levels from 1. Those of sides, and those that only wrap another, belong to no level.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from fedleaf_client.data.labels import folders
from fedleaf_client.data.labels.file_index import Filed, FileIndex, Side, some, without_crop
from fedleaf_client.data.labels.folders import Folder
from fedleaf_client.data.labels.lab_folder import Choices, LabFolder
from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import sheets

INNERMOST = -1


class _Place(NamedTuple):
    """A folder, with the names of the levels that lead to it, and how many of those lie above its side's folder."""

    folder: Folder
    names: tuple[str, ...] = ()
    side: Side | None = None
    above_side: int = 0

    def name_at(self, level: int) -> str | None:
        if len(self.names) < abs(level):
            return None
        return self.names[-1 if level == INNERMOST else level - 1]


def from_folders(lab: LabFolder) -> FileIndex:
    """File each photo under the folder that is its class."""
    file_index = FileIndex()
    places = _without_unlabelled(list(_places(lab, _Place(lab.top), set())), lab)
    labels = lab.lab_file.labels
    level, crop_level = (labels.class_level, labels.crop_level) if labels.class_level else _levels(places, lab)
    for place in places:
        name = place.name_at(level)
        if name and (place.folder.photos or level != INNERMOST or not place.folder.inner):
            spelling = file_index.add_class(folders.named(name), place.name_at(crop_level) if crop_level else None)
            file_index.photos += [Filed(photo, spelling, place.side or "train") for photo in place.folder.photos]
        if place.side or (name and place.folder.photos):
            file_index.given.add(place.side or "train")
    example = f", as in {folders.shown(file_index.photos[0].path, lab.top.path)}" if file_index.photos else ""
    where = "the innermost folders" if level == INNERMOST else f"the folders at level {level}"
    crops = f", and crops from those at level {crop_level}" if crop_level else ""
    sides = some(place.folder.name for place in places if place.side and lab.side(place.folder.name))
    file_index.reading.append(
        f"Classes come from {where}{crops}{example}." + (f" The split is yours: {sides}." if sides else "")
    )
    return file_index


def _places(lab: LabFolder, place: _Place, trained: set[str]) -> Iterator[_Place]:
    """A place and all below it. `trained` gathers the names found under train, which are no wrappers in other sides."""
    yield place
    folder = place.folder
    sides = [sub for sub in folder.inner if lab.side(sub.name) and (sub.count or sub.name.isalpha())]
    for sub in sorted(sides, key=lambda sub: lab.side(sub.name) != "train"):
        yield from _places(lab, _Place(sub, place.names, lab.side(sub.name), len(place.names)), trained)
    only = folder.only_inner
    if only and not sides and not (lab.is_class(only.name) or normalise(only.name) in trained):
        holds_sides = any(lab.side(sub.name) for sub in only.inner)
        if only.name == folder.name or holds_sides or (len(place.names) == place.above_side and only.is_nested):
            yield from _places(lab, place._replace(folder=only), trained)
            return
    for sub in folder.inner:
        if not place.names and folders.means_unlabelled(sub.name) and not lab.is_class(sub.name):
            continue
        holds_tables = any(path.suffix.casefold() in sheets.SUFFIXES for path in sub.files)
        if sub not in sides and (sub.count or not (sides or holds_tables)):
            if place.side == "train":
                trained.add(normalise(sub.name))
            yield from _places(lab, place._replace(folder=sub, names=(*place.names, sub.name)), trained)


def _without_unlabelled(places: Sequence[_Place], lab: LabFolder) -> list[_Place]:
    """Beside train/, leave out what names none of its classes: extraimages/, test/*.jpg and test/0/."""
    if not any(place.side == "train" and not place.above_side for place in places):
        return list(places)
    trained = {normalise(name) for place in places if place.side == "train" for name in place.names}

    def is_known(place: _Place) -> bool:
        return any(normalise(name) in trained or lab.is_class(name) for name in place.names)

    if stray := next((place for place in places if not place.side and place.folder.count and is_known(place)), None):
        name = stray.names[0]
        choices = lab.as_sides([*_sides_in(places), name])
        choices["It is to be left out"] = {"skip": [*lab.lab_file.labels.skip, name]}
        raise lab.refusal(f"{lab.top.path} is ambiguous: {name} holds a class, and lies beside the split.", choices)
    kept = [place for place in places if place.side == "train"]
    for side in ("validation", "test"):
        own = [place for place in places if place.side == side]
        named = {place.names[0] for place in own if place.names}
        if len(named) > 1 or any(map(is_known, own)) or not any(place.folder.photos for place in own):
            kept += own
    return kept


def _sides_in(places: Sequence[_Place]) -> set[str]:
    return {place.side for place in places if place.side}


def _levels(places: Sequence[_Place], lab: LabFolder) -> tuple[int, int | None]:
    """The level of the classes, and that of their crops if there is one."""
    held = [place for place in places if place.folder.photos and place.names]
    outermost = {p.names: p.folder for p in reversed(places) if p.names == (p.folder.name,) and p.folder.count}
    firsts = list(reversed(outermost.values()))
    listed = " or ".join(f"{folder.path} ({folder.count:,} photos)" for folder in firsts[:3])
    if any(path.name.casefold() == "lab.toml" for folder in firsts for path in folder.files):
        raise FedleafError(
            f"{lab.top.path} holds labs, each with its lab.toml. Give their own folders, as in {listed}."
        )
    deepest = max((len(place.names) for place in held), default=1)
    levels = [1, *(level for level in range(2, deepest + 1) if _could_be_classes(held, level))]
    if levels[:2] == [1, 2] and _are_crops(held):
        return 2, 1
    outer = {normalise(place.names[0]) for place in held if len(place.names) == 1}
    repeats = [p.names[0] for p in held if normalise(p.names[-1]) in outer - {normalise(p.names[0])}]
    if repeats:
        levels = [1, INNERMOST]
    known = [n for n in levels if any(lab.is_class(name) for place in held if (name := place.name_at(n)))]
    if len(levels) == 1 or known:
        return (known or levels)[0], None
    choices: Choices = {
        f"The classes are {some(place.name_at(level) or '' for place in held)}": {"class_level": level}
        for level in levels
    }
    if repeats:
        if _sides_in(held):
            choices = lab.as_sides([*_sides_in(held), *(name for name, _ in Counter(repeats).most_common())]) | choices
        choices[f"{repeats[0]} is to be left out"] = {"skip": [*lab.lab_file.labels.skip, repeats[0]]}
        raise lab.refusal(
            f"{lab.top.path} is ambiguous: its folder {repeats[0]} repeats the classes around it.", choices
        )
    if 2 in levels:
        choices[f"The crops are {some(p.names[0] for p in held)}, each with its classes"] = {
            "class_level": 2,
            "crop_level": 1,
        }
        if levels == [1, 2] and not any(place.side for place in held):
            choices |= lab.as_sides(folder.name for folder in sorted(firsts, key=lambda folder: -folder.count))
    raise lab.refusal(
        f"{lab.top.path} is ambiguous: more than one level of its folders could hold the classes. If the first level "
        f"holds labs, or raw and augmented versions of one set, give the folders that you mean, such as {listed}. "
        "Prefer raw photos: fedleaf augments by itself.",
        choices,
    )


def _could_be_classes(held: Sequence[_Place], level: int) -> bool:
    """Whether a level's names recur under several folders, or are words that sort most photos further."""
    deep = [place for place in held if len(place.names) >= level]
    pairs = {(place.names[: level - 1], normalise(place.names[level - 1])) for place in deep}
    parents = Counter(name for _, name in pairs)
    recurring = sum(count > 1 for count in parents.values())
    unlike = {name for above, name in pairs if normalise(above[-1]) not in name}
    branches = len(pairs) > len({above for above, _ in pairs}) or len(unlike) > 1
    holds_most = 2 * sum(len(place.folder.photos) for place in deep) > sum(len(place.folder.photos) for place in held)
    numbered = all(any(map(str.isdigit, name)) for name in parents)
    return recurring > 1 or (branches and holds_most and (recurring > 0 or not numbered))


def _are_crops(held: Sequence[_Place]) -> bool:
    """Whether level 2 is named after level 1, or each folder of level 1 has sides with classes of its own."""
    below = defaultdict(set)
    for place in held:
        below[place.names[0]].add(place.name_at(2) or "")
    if all("" not in names for names in below.values()) and (
        fmean(any(without_crop(name, crop) for name in names) for crop, names in below.items()) > 0.5
    ):
        return True
    names = [normalise(name) for name in itertools.chain(*below.values())]
    return all(place.side and place.above_side == 1 for place in held) and len(set(names)) > 0.75 * len(names)
