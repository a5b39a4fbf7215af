"""An exported model against a folder of labelled photos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedleaf_client.diagnosis.answers import is_sure
from fedleaf_client.diagnosis.metadata import ModelClass
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.photos import layout
from fedleaf_client.photos.collection import grouped_photos, read_photos, skipped_notes
from fedleaf_client.photos.filing import Side, split_crop
from fedleaf_common.errors import FedleafError
from fedleaf_common.evaluation import evaluate
from fedleaf_common.names import normalise
from fedleaf_common.progress import Progress
from fedleaf_common.results import Evaluation

_SCORED: tuple[Side, ...] = ("test", "validation", "train")


def assess(model: Model, path: Path, progress: Progress) -> Evaluation:
    """Of a folder with a split, score the test side, or else the validation side, without copies of training photos."""
    classes = (*model.metadata.classes, *model.metadata.untrained)
    filing = layout.read_layout(path, lambda name: bool(_matches(name, classes)))
    root, side = filing.folders[0], next((side for side in _SCORED if side in filing.given), "train")
    labels = dict.fromkeys(filing.classes, -1)
    labels |= {name: _label(name, classes, path) for name in {p.spelling for p in filing.photos if p.side == side}}
    photos, unread = read_photos(root, filing.photos, labels, progress)
    caution = "" if side == "test" else " Any that the model was trained on will make the figures too high."
    progress.note(f"Scoring the {f'{side} ' * (side != 'train')}photos of {path}.{caution}")
    for note in (*skipped_notes([*filing.skipped, *unread], root), *filing.notes):
        progress.note(note)
    scored = [photo for photo in photos if photo.side == side]
    if side != "train":
        photos = grouped_photos([("", photos)])
        trained = {photo.group for photo in photos if photo.side == "train"}
        unseen = [photo for photo in photos if photo.side == side and photo.group not in trained]
        if dropped := len(scored) - len(unseen):
            progress.note(f"Photos that share a picture or a plot with the training photos are not scored ({dropped}).")
        scored = unseen
    if not scored:
        raise FedleafError(f"{path} has no class folder with photos that can be scored. {layout.advice(filing)}")
    rows, strangeness = [], []
    with progress.bar("Scoring", len(scored)) as advance:
        for photo in scored:
            reading = model.read(photo.path)
            rows.append(reading.probabilities)
            strangeness.append(reading.strangeness)
            advance()
    never_predicted, truth = ((0, 0), (0, len(model.metadata.untrained))), np.array([p.label for p in scored])
    sure = is_sure(np.array(rows), np.array(strangeness), model.metadata.sure_from)
    return evaluate(np.pad(rows, never_predicted), truth, [model_class.label for model_class in classes], sure)


def _matches(name: str, classes: Sequence[ModelClass]) -> list[int]:
    return [i for i, known in enumerate(classes) if any(same_class(name, spelling) for spelling in known.folders)]


def _label(name: str, classes: Sequence[ModelClass], path: Path) -> int:
    if len(matches := _matches(name, classes)) != 1:
        raise FedleafError(
            f"{name}, in {path}, does not name one of the model's classes. "
            f"Move it away, or rename it to one of: {', '.join(known.label for known in classes)}."
        )
    return matches[0]


def same_class(first: str, second: str) -> bool:
    """Whether two folder names are one class. Their crops count only when both give one."""
    (crop, name), (other_crop, other_name) = split_crop(first), split_crop(second)
    if crop and other_crop and normalise(crop) != normalise(other_crop):
        return False
    return normalise(name) == normalise(other_name) or normalise(first) == normalise(second)
