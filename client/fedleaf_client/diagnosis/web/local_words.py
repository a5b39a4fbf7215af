"""A words file: local names and advice for a model's classes, and a translation of the page."""

import difflib
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from fedleaf_client.diagnosis import wording
from fedleaf_common.classes.names import normalise
from fedleaf_common.config.user_files import read_toml
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage.files import Record

ENGLISH: dict[str, str] = {
    **tomllib.loads(Path(__file__).with_name("phrases.toml").read_text(encoding="utf-8")),
    **wording.WARNINGS,
    "unverified": wording.UNVERIFIED,
}
"""Every text of the page, by its key."""

_MAX_BYTES = 2**20
_FIELD = re.compile(r"\{[^{}]*\}")

Name = Annotated[str, StringConstraints(strip_whitespace=True, max_length=100)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=2000)]


class LocalWords(Record):
    """The content of a words file. An empty text counts as not given, and without `healthy` the labels tell."""

    language: Annotated[str, StringConstraints(strip_whitespace=True)] = "en"
    right_to_left: bool = False
    healthy: tuple[str, ...] | None = None
    crops: dict[str, Name] = {}
    names: dict[str, Name] = {}
    advice: dict[str, Text] = {}
    interface: dict[str, Text] = {}


def read_words(path: Path) -> LocalWords:
    """Read a words file that a user wrote. Its crops and classes come back under their normalised names."""
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise FedleafError(f"{path} is over the limit of 1 MB. Give a words file, as `fedleaf words` writes one.")
    words = read_toml(LocalWords, path)
    language = words.language.replace("_", "-") or "en"
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z]{4})?(-[a-z]{2}|-\d{3})?", language, re.IGNORECASE | re.ASCII):
        raise FedleafError(f'{path}: language is {words.language}. Give its code, such as "sw" or "pt-BR".')
    tidied = {
        "language": language,
        "healthy": words.healthy and tuple(map(normalise, words.healthy)),
        "crops": _by_normal_name(words.crops, path),
        "names": _by_normal_name(words.names, path),
        "advice": _by_normal_name(words.advice, path),
        "interface": _translations(words.interface, path),
    }
    return words.model_copy(update=tidied)


def close_match(written: str, known: Collection[str]) -> str:
    """A sentence that suggests the one of the `known` names that was probably meant, or nothing."""
    close = difflib.get_close_matches(written, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _by_normal_name(table: Mapping[str, str], path: Path) -> dict[str, str]:
    result = {}
    for written, value in table.items():
        if normalise(written) in result:
            raise FedleafError(f"{path} has {written} twice, in different spellings. Keep one.")
        result[normalise(written)] = value
    return result


def _translations(interface: Mapping[str, str], path: Path) -> dict[str, str]:
    keys = {normalise(key): key for key in ENGLISH}
    for written in interface:
        if normalise(written) not in keys:
            raise FedleafError(
                f"{path}: the interface has no text {written}.{close_match(written, ENGLISH)} "
                "`fedleaf words` writes a file with all of them."
            )
    translations = {keys[name]: text for name, text in _by_normal_name(interface, path).items() if text}
    for key, text in translations.items():
        if set(_FIELD.findall(text)) != set(_FIELD.findall(ENGLISH[key])):
            raise FedleafError(
                f"{path}: interface.{key} must have the same fields in braces as the English, untranslated: "
                f'"{ENGLISH[key]}"'
            )
    return translations
