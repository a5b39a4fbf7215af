"""The run that a model came from, and so the photos that it trained on.

A model file holds nothing of any photo. The lists lie in the run's folder, and count only if it is the model's own.
"""

import filecmp
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedleaf_client.data import snapshot
from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.diagnosis.metadata import Metadata, Tested
from fedleaf_client.diagnosis.model import Model
from fedleaf_common.errors import FedleafError
from fedleaf_common.results import LabOutcome, Results
from fedleaf_common.storage import files

_MODEL_FILE = "model.onnx"
_OUTCOME_FILE = "outcome.json"
_RESULTS_FILE = "results.json"
_PLACES = ("labs/*", "runs/*", "*/labs/*", "*/runs/*")
"""Where models lie, seen from a simulation's folder or a lab's home, and from the folder above either."""
_WRITTEN_TOGETHER_S = 60


class Training(NamedTuple):
    """The digests of photos that a model trained on, and whether they are all that the lab has seen it train on."""

    digests: frozenset[str]
    known: bool


class _Remembered(files.Stored):
    """A model's folder, and the digest of the outcome there, which another run in its place would change."""

    folder: str
    outcome: str


def find(model: Model, near: Sequence[Path]) -> Path | None:
    """The folder that the model was exported to: RUN/labs/<lab>, or runs/<n> in a lab's home.

    It is the one remembered for this file's content, or is found from the model's place and from those `near`.
    For the network's model it is that of any lab in the same run.
    """
    with suppress(OSError, FedleafError):
        remembered = files.load(_Remembered, _entry(model.path))
        if _digest(Path(remembered.folder, _OUTCOME_FILE)) == remembered.outcome:
            return Path(remembered.folder)
    for folder in _candidates(model.path.resolve().parent, near):
        with suppress(OSError, FedleafError):
            if _made(folder, model):
                remember(model.path, folder)
                return folder
    return None


def remember(model: Path, folder: Path) -> None:
    """Note in the user's cache folder where a model came from, so that any copy of it on this machine is known too."""
    with suppress(OSError, ValueError):  # ValueError: a path that is not text.
        entry = _entry(model)
        files.make_private(entry.parent)
        files.save(entry, _Remembered(folder=str(folder.resolve()), outcome=_digest(folder / _OUTCOME_FILE)))


def training(folder: Path | None) -> Training:
    """The photos that the model in a run's folder trained on.

    A simulation keeps one list for all its labs and seasons. In a lab's home, each run lists what it added.
    """
    if folder is None:
        return Training(frozenset(), known=False)
    if folder.parent.name == "runs" and folder.name.isdecimal():
        holders = [folder.with_name(f"{number:03}") for number in range(1, int(folder.name) + 1)]
    else:
        holders = [folder.parent.parent]
    lists = []
    for holder in holders:
        with suppress(OSError, FedleafError):
            lists.append(snapshot.load_trained(holder))
    return Training(frozenset().union(*lists), known=len(lists) == len(holders))


def _candidates(own: Path, near: Sequence[Path]) -> Iterator[Path]:
    if own.parent.name in ("labs", "runs"):
        yield own
    if own.name == "network":
        near = [own.parent, *near]
    for place in dict.fromkeys([own, *(path.resolve() for path in near)]):
        for pattern in _PLACES:
            yield from sorted((path.parent for path in place.glob(f"{pattern}/{_OUTCOME_FILE}")), reverse=True)


def _made(folder: Path, model: Model) -> bool:
    """A file's place proves nothing, since any model can be copied there. It must also agree with the run's outcome."""
    exported = folder / _MODEL_FILE
    outcome = folder / _OUTCOME_FILE
    metadata = model.metadata
    if metadata.card:
        run = folder.parent.parent if folder.parent.name == "labs" else folder
        calibration = files.load(Results, run / _RESULTS_FILE).calibration
        return calibration is not None and calibration.digest == metadata.card.run
    if not _describes(files.load(LabOutcome, outcome), metadata):
        return False
    if not metadata.safeguards:  # A model of 0.1.0 carries no figures by which to tell it from another season's.
        together = abs(exported.stat().st_mtime - outcome.stat().st_mtime) < _WRITTEN_TOGETHER_S
        return together and filecmp.cmp(exported, model.path, shallow=False)
    return metadata.int8 or not exported.exists() or filecmp.cmp(exported, model.path, shallow=False)


def _describes(outcome: LabOutcome, metadata: Metadata) -> bool:
    sources = {known.label: known.source for known in (*metadata.classes, *metadata.untrained)}
    figures = outcome.exported_test
    tested = Tested(**figures.model_dump(include=set(Tested.model_fields))) if figures and outcome.safeguards else None
    return (
        sources == {label: info.source for label, info in outcome.classes.items()}
        and metadata.kind == outcome.choice.exported
        and metadata.safeguards == outcome.safeguards
        and metadata.tested == tested
    )


def _entry(model: Path) -> Path:
    return cache_folder() / "models" / f"{_digest(model)}.json"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
