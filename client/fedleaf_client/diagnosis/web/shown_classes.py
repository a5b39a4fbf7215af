"""A model's classes as the page shows them: with a readable name, their crop, and whether they are healthy."""

import re
from dataclasses import dataclass

from fedleaf_client.data.labels.file_index import split_crop, without_crop
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.diagnosis.metadata import Metadata, ModelClass
from fedleaf_client.diagnosis.web.local_words import LocalWords, close_match
from fedleaf_common.classes import names
from fedleaf_common.classes.names import normalise
from fedleaf_common.results import Source

_HEALTHY = {"healthy", "normal", "sain", "saine", "sana", "sano", "saudável", "saudavel", "sehat"}
_NEGATIONS = {"not", "non", "no", "un"}


@dataclass(frozen=True)
class ShownClass:
    """One class. `label`, `crop` and `bare`, which is the label without its crop, are spelt as the lab spells them."""

    label: str
    crop: str
    bare: str
    source: Source
    name: str
    crop_name: str
    healthy: bool
    advice: str


def shown_classes(metadata: Metadata, words: LocalWords) -> list[ShownClass]:
    """The classes of the model's output in its order, then those that its lab wanted and nobody trained."""
    return [_shown(known, metadata, words) for known in (*metadata.classes, *metadata.untrained)]


def notes(metadata: Metadata, words: LocalWords) -> list[str]:
    """What whoever sets up the page should know of its names. One words file may serve several models."""
    classes = shown_classes(metadata, words)
    known = {
        "class": {name for c in (*metadata.classes, *metadata.untrained) for name in _spellings(c, metadata)},
        "crop": {shown.crop for shown in classes},
    }
    named = {"class": {*words.names, *words.advice, *(words.healthy or ())}, "crop": set(words.crops)}
    lines = [
        f"The words file names the {kind} {name}, which this model lacks.{close_match(name, known[kind])}"
        for kind, table in named.items()
        for name in sorted(table)
        if name not in map(normalise, known[kind])
    ]
    if not any(shown.healthy for shown in classes):
        lines.append("Every class is shown as a disease. If one is not, list it as healthy in a --words file.")
    return lines


def _shown(known: ModelClass, metadata: Metadata, words: LocalWords) -> ShownClass:
    crop, bare = _crop_and_bare(known.label, metadata)
    spellings = [normalise(name) for name in _spellings(known, metadata)]

    def local(table: dict[str, str]) -> str:
        return next(filter(None, map(table.get, spellings)), "")

    return ShownClass(
        label=known.label,
        crop=crop,
        bare=bare,
        source=known.source,
        name=local(words.names) or _readable(bare),
        crop_name=words.crops.get(normalise(crop)) or _readable(crop),
        healthy=_sounds_healthy(bare) if words.healthy is None else any(name in words.healthy for name in spellings),
        advice=local(words.advice),
    )


def _spellings(known: ModelClass, metadata: Metadata) -> list[str]:
    """The names by which a words file may mean a class, the most exact first."""
    crop, bare = _crop_and_bare(known.label, metadata)
    return [f"{crop}___{bare}" if crop else bare, known.label, *known.folders, bare]


def _crop_and_bare(label: str, metadata: Metadata) -> tuple[str, str]:
    """The crop is empty if the model does not tell it."""
    crops = [crop for crop in metadata.crops if crop != UNSPECIFIED]
    named, bare = split_crop(label)
    if len(metadata.crops) == len(crops) == 1:
        return crops[0], bare
    if named:
        return named, bare
    return next(((crop, rest) for crop in crops if (rest := without_crop(label, crop))), ("", label))


def _readable(name: str) -> str:
    """`Late blight`, of `late_blight` or `late-blight`."""
    marks = r"[\s_]+" if re.search(r"[\s_]", name) else "-"
    spaced = re.sub(marks, " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)).strip() or name
    return spaced[:1].upper() + spaced[1:]


def _sounds_healthy(name: str) -> bool:
    words = set(names.words(name))
    return bool(words & _HEALTHY) and not words & _NEGATIONS
