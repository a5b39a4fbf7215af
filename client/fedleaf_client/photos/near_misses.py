"""Names that were probably meant to match but do not, which costs a lab its gain on that class."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rapidfuzz.distance import OSA

from fedleaf_client.photos.collection import Collection, LeafClass
from fedleaf_client.photos.naming import UNSPECIFIED
from fedleaf_common.class_list import AgreedClass
from fedleaf_common.names import normalise, words

_FILLERS = {"leaf", "leave", "disease", "diseased", "plant", "the", "of", "on"}
_SYNONYMS = {"maize": "corn", "peanut": "groundnut", "manioc": "cassava", "grey": "gray", "mould": "mold"}


class _Name(NamedTuple):
    crop: str
    name: str


def near(first: str, second: str, crops: Sequence[str] = ()) -> bool:
    """Whether two names differ only by a slip, a plural, word order, a bracket, or words such as "leaf" or the crop."""
    (a, a_numbers), (b, b_numbers) = _gist(first, crops), _gist(second, crops)
    if normalise(first) == normalise(second) or not (a and b) or (a_numbers and b_numbers and a_numbers != b_numbers):
        return False
    forms = [("".join(a), "".join(b)), ("".join(sorted(a)), "".join(sorted(b))), (normalise(first), normalise(second))]
    shorter = min(map(len, forms[0]))
    return min(OSA.distance(*pair) for pair in forms) <= (0 if shorter < 4 else 1 if shorter < 9 else 2)


def between(labs: Sequence[Collection]) -> dict[str, list[str]]:
    """For each lab, its near misses with the others'. Labs that name all their classes alike are compared once."""
    kinds: dict[tuple[LeafClass, ...], list[Collection]] = {}
    for lab in labs:
        kinds.setdefault(lab.classes, []).append(lab)
    lines: dict[str, list[str]] = {lab.name: within(lab) for lab in labs}
    for own, alike in kinds.items():
        others = {_Name(c.crop, c.name): f"lab {same[0].name}" for classes, same in kinds.items() for c in classes}
        for lab in alike:
            lines[lab.name] += _misses(own, others, spare=False)
    return lines


def within(lab: Collection) -> list[str]:
    """A class without training photos may be a misspelling of one that has them."""
    trained = {photo.label for photo in lab.on("train")}
    return [
        f'"{c.label}" has no training photos, and is spelt almost as "{other.label}". If they are one, rename it.'
        for (i, c), (j, other) in itertools.permutations(enumerate(lab.classes), 2)
        if i not in trained and j in trained and c.crop == other.crop and near(c.name, other.name, [c.crop])
    ]


def against(lab: Collection, agreed: Sequence[AgreedClass]) -> list[str]:
    """Near misses with a coordinator's list, and the classes that are not on it. An entry without a crop fits any."""
    crops = {leaf_class.crop for leaf_class in lab.classes}
    listed = {
        _Name(crop, c.name): "the agreed list" for c in agreed for crop in ([c.crop] if c.crop else sorted(crops))
    }
    return list(_misses(lab.classes, listed, spare=True)) if listed else []


def _misses(own: Sequence[LeafClass], others: dict[_Name, str], *, spare: bool) -> Iterator[str]:
    """`spare` means that `others` is the authority: a name on it is right, and one that is not is worth a line."""
    held, known = {_key(c.crop, c.name) for c in own}, {_key(*name) for name in others}
    own_crops, foreign = {crop for crop, _ in held}, [name for name in others if _key(*name) not in held]
    doubtful = [c for c in own if not (spare and _key(c.crop, c.name) in known)]
    lines, unlisted = {}, []
    for c in doubtful:
        same_crop = [o for o in foreign if normalise(o.crop) == normalise(c.crop)]
        near_crop = [o for o in foreign if normalise(o.crop) not in own_crops and _near_crop(c, o)]
        misspelt = [o for o in same_crop + near_crop if near(c.name, o.name, [c.crop, o.crop])]
        for other in near_crop:
            if normalise(other.name) == normalise(c.name) or other in misspelt:
                lines[c.crop, other.crop] = _crop_line(c.crop, other.crop, others[other])
        if misspelt:
            lines[c.key, ""] = (
                f'"{c.label}" is spelt almost as "{misspelt[0].name}" of {others[misspelt[0]]}, and counts as another '
                f'class. If they are one, put "{c.label}" = "{misspelt[0].name}" under [aliases] in lab.toml.'
            )
        elif not any(normalise(other.name) == normalise(c.name) for other in near_crop):
            unlisted.append(c.label)
    yield from lines.values()
    if spare and unlisted:
        yield f"Not on the agreed list, so probably shared with no other lab: {', '.join(unlisted)}."


def _near_crop(own: LeafClass, other: _Name) -> bool:
    """Every crop has healthy leaves, so those say nothing about a lab that names no crop."""
    if UNSPECIFIED in (own.crop, other.crop):
        return "healthy" not in words(own.name)
    return near(own.crop, other.crop)


def _crop_line(own: str, other: str, where: str) -> str:
    if other == UNSPECIFIED:
        return f'Classes of {where} are named as those of "{own}", but it gives no crop, so none is shared.'
    mine = "This lab gives no crop" if own == UNSPECIFIED else f'The crop here is "{own}"'
    remedy = f'If they are one, put crop = "{other}" in lab.toml.'
    return f'{mine}, but {where} has "{other}", so their classes are not shared. {remedy}'


def _key(crop: str, name: str) -> tuple[str, str]:
    return normalise(crop), normalise(name)


def _gist(name: str, crops: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words that tell a name from others, and apart from them its numbers and single letters."""
    dropped = _FILLERS | {_plain(word) for crop in crops for word in words(crop)}
    kept = [word for word in map(_plain, words(re.sub(r"\(.*?\)", " ", name))) if word not in dropped]
    marks = [word for word in kept if word.isdecimal() or (len(word) == 1 and word.isascii())]
    return [word for word in kept if word not in marks], marks


def _plain(word: str) -> str:
    return _SYNONYMS.get(word, re.sub(r"(?<=\w{3})((?<=o)es|s)$", "", word))
