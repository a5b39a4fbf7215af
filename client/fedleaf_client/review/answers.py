"""A trained model's answers on a lab's test photos."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedleaf_client.data import snapshot
from fedleaf_client.data.dataset import Photo
from fedleaf_client.diagnosis import assessment, origin
from fedleaf_client.diagnosis.answers import is_sure
from fedleaf_client.diagnosis.metadata import ModelClass
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.finalisation import MODEL_FILE
from fedleaf_client.review.collection import Collection
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

FLATTERY = (
    "Mending only the test labels that a model got wrong flatters it, since wrong labels that it agrees with stay. "
    "Change a label only if the photo itself proves it wrong, and leave none out for being hard."
)


class Answer(NamedTuple):
    """What a model said of a test photo. `label` is the lab's name for that class, if the lab has it."""

    photo: Photo
    label: str
    probability: float
    sure: bool


def answers_of(
    run: Path, path: Path, collection: Collection, classes: Sequence[str], progress: Progress
) -> list[Answer]:
    """The answers of a run's model, the most confident first. `path` is the lab's folder or table, as it was given."""
    model = Model(_model_in(run, collection))
    photos = _test_photos(model, path, collection, progress)
    labels = [_own_label(known, collection, classes) for known in model.metadata.classes]
    progress.note(f"Asking {model.path} about its test photos ({len(photos):,}).")
    answers = []
    with progress.bar("Scoring", len(photos)) as advance:
        for photo in photos:
            _, probabilities, strangeness, _ = model.read(photo.path)
            sure = bool(is_sure(probabilities, np.array(strangeness), model.metadata.sure_from))
            answers.append(Answer(photo, labels[probabilities.argmax()], float(probabilities.max()), sure))
            advance()
    return sorted(answers, key=lambda answer: (not answer.sure, -answer.probability))


def _model_in(run: Path, collection: Collection) -> Path:
    """The model itself, the one in a lab's home, or that of the simulated lab that had most of these photos."""
    if not run.is_dir():
        return run
    if (run / MODEL_FILE).is_file():
        return run / MODEL_FILE
    homes = sorted(model.parent for model in run.glob(f"labs/*/{MODEL_FILE}"))
    if not homes:
        raise FedleafError(f"{run} holds no model. Give --run a finished run's folder, a lab's home, or a model.onnx.")
    digests = {photo.digest for photo in collection.photos}
    shared = {home: len(digests & snapshot.stored_sides([home]).keys()) for home in homes}
    home = max(homes, key=lambda home: (shared[home], home.name == collection.lab.name))
    if not shared[home]:
        raise FedleafError(
            f"No lab of the run in {run} had these photos. To try one of its models on them, give --run that model, "
            f"such as {home / MODEL_FILE}."
        )
    return home / MODEL_FILE


def _test_photos(model: Model, path: Path, collection: Collection, progress: Progress) -> list[Photo]:
    """One file of each picture that the model's run tested on, or else of those that `evaluate` would score."""
    folder = origin.find(model, near=[Path.cwd(), collection.lab.root.resolve().parent])
    sides = snapshot.stored_sides([folder] if folder else [])
    photos = [photo for photo in collection.photos if sides.get(photo.digest) == "test"]
    if not photos:
        scored = {photo.digest for photo in assessment.sample(model, path, progress).photos}
        photos = [photo for photo in collection.photos if photo.digest in scored]
    return list({(photo.original, photo.label): photo for photo in photos}.values())


def _own_label(known: ModelClass, collection: Collection, classes: Sequence[str]) -> str:
    spellings = {label: (label,) for label in classes} | {own.label: own.folders for own in collection.lab.classes}
    same = [
        label
        for label, own in spellings.items()
        if any(assessment.same_class(first, second) for first in own for second in known.folders)
    ]
    return same[0] if len(same) == 1 else known.label
