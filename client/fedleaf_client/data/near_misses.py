"""Names that were probably meant to match but do not, which costs a lab its gain on that class."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz import process
from rapidfuzz.distance import OSA

from fedleaf_client.data.dataset import Dataset, LeafClass
from fedleaf_client.data.labels.file_index import some, toml
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_common.arrays import Flags
from fedleaf_common.classes.class_list import AgreedClass
from fedleaf_common.classes.names import normalise, words

_FILLERS = {"leaf", "leave", "disease", "diseased", "plant", "the", "of", "on"}
_SYNONYMS = {"maize": "corn", "peanut": "groundnut", "manioc": "cassava", "grey": "gray", "mould": "mold"}


class _Name(NamedTuple):
    crop: str
    name: str


def near(firsts: Sequence[str], seconds: Sequence[str], crops: Iterable[str] = ()) -> Flags:
    """For each two names, whether they differ only by a slip, a plural, word order, a bracket, "leaf" or a crop."""
    dropped = _FILLERS | {_plain(word) for crop in set(crops) for word in words(crop)}
    if not (firsts and seconds):
        return np.zeros((len(firsts), len(seconds)), bool)
    forms = np.array([_forms(name, dropped) for name in (*firsts, *seconds)], object).T
    (gists, sorted_gists, wholes, marks) = forms
    cut = len(firsts)
    distances = (
        process.cdist(form[:cut], form[cut:], scorer=OSA.distance, score_cutoff=2, dtype=np.uint8)
        for form in (gists, sorted_gists, wholes)
    )
    slips = np.digitize([len(gist) for gist in gists], [1, 4, 9]).astype(np.int8) - 1
    close = reduce(np.minimum, distances) <= np.minimum.outer(slips[:cut], slips[cut:])
    unmarked = np.logical_or.outer(marks[:cut] == "", marks[cut:] == "")
    return np.asarray(close & ~_equal(wholes[:cut], wholes[cut:]) & (unmarked | _equal(marks[:cut], marks[cut:])))


def between(labs: Sequence[Dataset]) -> dict[str, list[str]]:
    """For each lab, its near misses with the others'. Labs that name all their classes alike are compared once."""
    kinds: dict[tuple[LeafClass, ...], list[Dataset]] = {}
    for lab in labs:
        kinds.setdefault(lab.classes, []).append(lab)
    lines: dict[str, list[str]] = {lab.name: within(lab) for lab in labs}
    for own, alike in kinds.items():
        others = {_Name(c.crop, c.name): f"lab {same[0].name}" for classes, same in kinds.items() for c in classes}
        for lab in alike:
            lines[lab.name] += _misses(own, others, spare=False)
    return lines


def within(lab: Dataset) -> list[str]:
    """Each class that is spelt almost as another of its crop, which has at least as many training photos."""
    sizes = Counter(photo.label for photo in lab.on("train"))
    classes = [lab.classes[label] for label in sorted(range(len(lab.classes)), key=lambda label: -sizes[label])]
    names = [c.name for c in classes]
    crops = [normalise(c.crop) for c in classes]
    close = np.tril(near(names, names, (c.crop for c in classes)) & _equal(crops, crops))
    pairs = [(own, classes[row.argmax()]) for own, row in zip(classes, close, strict=True) if row.any()]
    return [_alias_line(own, other.name, "this lab") for own, other in pairs]


def against(lab: Dataset, agreed: Sequence[AgreedClass]) -> list[str]:
    """Near misses with a coordinator's list, and the classes that are not on it. An entry without a crop fits any."""
    crops = sorted({leaf_class.crop for leaf_class in lab.classes})
    # Crop by crop where the list names none, so that it is not repeated for each in one comparison.
    groups = [crops] if any(c.crop for c in agreed) else [[crop] for crop in crops]
    lines: list[str] = []
    for group in groups if agreed else ():
        listed = {_Name(crop, c.name): "the agreed list" for c in agreed for crop in ([c.crop] if c.crop else group)}
        lines += _misses([c for c in lab.classes if c.crop in group], listed, spare=True)
    return lines


def _misses(own: Sequence[LeafClass], others: dict[_Name, str], *, spare: bool) -> Iterator[str]:
    """`spare` means that `others` is the authority: a name on it is right, and one that is not is worth a line."""
    held = {_key(c.crop, c.name) for c in own}
    known = {_key(*name) for name in others}
    doubtful = [c for c in own if not (spare and _key(c.crop, c.name) in known)]
    foreign = [name for name in others if _key(*name) not in held]
    own_crops = [c.crop for c in doubtful]
    foreign_crops = [name.crop for name in foreign]
    same_crop = _equal([*map(normalise, own_crops)], [*map(normalise, foreign_crops)])
    no_crop = np.logical_or.outer([c == UNSPECIFIED for c in own_crops], [c == UNSPECIFIED for c in foreign_crops])
    lacked = ~np.isin([*map(normalise, foreign_crops)], [crop for crop, _ in held])
    near_crop = (no_crop | near(own_crops, foreign_crops)) & lacked
    same = _equal([normalise(c.name) for c in doubtful], [normalise(name.name) for name in foreign]) & near_crop
    misspelt = near([c.name for c in doubtful], [o.name for o in foreign], own_crops + foreign_crops)
    lines = {}
    unlisted = []
    for row, c in enumerate(doubtful):
        # Every crop has healthy leaves, so those do not tell which crop a lab without one has.
        telling = near_crop[row] & ~(no_crop[row] & ("healthy" in words(c.name)))
        for other in (foreign[column] for column in np.flatnonzero(telling & (same[row] | misspelt[row]))):
            lines[c.crop, other.crop] = _crop_line(c.crop, other.crop, others[other])
        if (close := misspelt[row] & (same_crop[row] | telling)).any():
            other = foreign[close.argmax()]
            lines[c.key, ""] = _alias_line(c, other.name, others[other])
        elif not same[row].any():
            unlisted.append(c)
    yield from lines.values()
    if spare:
        listed = {crop for crop, _ in known}
        for crop in dict.fromkeys(c.crop for c in doubtful if normalise(c.crop) not in listed):
            if not any(crop == mine for mine, theirs in lines if theirs):
                mine = (
                    "This lab gives no crop" if crop == UNSPECIFIED else f'The crop "{crop}" is not on the agreed list'
                )
                crops = some(other.crop for other in others)
                yield f"{mine}, so its classes match none there. Put one of these as crop in lab.toml: {crops}."
        names = {name for _, name in known}
        if absent := [c.label for c in unlisted if normalise(c.crop) in listed or normalise(c.name) not in names]:
            yield f"Not on the agreed list, so probably shared with no other lab: {', '.join(absent)}."


def _equal(firsts: Sequence[str] | NDArray[Any], seconds: Sequence[str] | NDArray[Any]) -> Flags:
    codes = np.unique([*firsts, *seconds], return_inverse=True)[1]
    return np.equal.outer(codes[: len(firsts)], codes[len(firsts) :])


def _alias_line(own: LeafClass, name: str, where: str) -> str:
    return (
        f'"{own.label}" is spelt almost as "{name}" of {where}, and counts as another class. '
        f"If they are one, put {toml(own.label)} = {toml(name)} under [aliases] in lab.toml."
    )


def _crop_line(own: str, other: str, where: str) -> str:
    if other == UNSPECIFIED:
        return f'Classes of {where} are named as those of "{own}", but it gives no crop, so none is shared.'
    mine = "This lab gives no crop" if own == UNSPECIFIED else f'The crop here is "{own}"'
    remedy = f'If they are one, put crop = "{other}" in lab.toml.'
    return f'{mine}, but {where} has "{other}", so their classes are not shared. {remedy}'


def _key(crop: str, name: str) -> tuple[str, str]:
    return normalise(crop), normalise(name)


def _forms(name: str, dropped: set[str]) -> tuple[str, str, str, str]:
    """A name's telling words, the same in sorted order, the whole name, and its numbers and single letters."""
    kept = [word for word in map(_plain, words(re.sub(r"\(.*?\)|[?!*]", " ", name))) if word not in dropped]
    marks = [word for word in kept if word.isdecimal() or (len(word) == 1 and word.isascii())]
    gist = [word for word in kept if word not in marks]
    return "".join(gist), "".join(sorted(gist)), normalise(name), " ".join(marks)


def _plain(word: str) -> str:
    return _SYNONYMS.get(word, re.sub(r"(?<=\w{3})((?<=o)es|s)$", "", word))
