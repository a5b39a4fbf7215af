"""An exported model against a folder of labelled photos."""

from pathlib import Path

import numpy as np

from fedleaf_client.diagnosis.model import Model
from fedleaf_client.photos import folders
from fedleaf_client.photos.decode import UnreadablePhotoError
from fedleaf_client.photos.naming import split_crop
from fedleaf_common.errors import FedleafError
from fedleaf_common.evaluation import evaluate
from fedleaf_common.names import normalise
from fedleaf_common.progress import Progress
from fedleaf_common.results import Evaluation


def assess(model: Model, root: Path, progress: Progress) -> Evaluation:
    """Score a folder of class folders. Of a folder with a split, score test/, or else val/."""
    sides = folders.side_folders(root)
    folder = sides.get("test") or sides.get("validation") or sides["train"]
    caution = "" if "test" in sides else " Any that the model was trained on will make the figures too high."
    progress.note(f"Scoring the photos in {folder}.{caution}")
    labels = [model_class.label for model_class in (*model.metadata.classes, *model.metadata.untrained)]
    rows, truth = [], []
    photos = _labelled_photos(model, folder)
    with progress.bar("Scoring", len(photos)) as advance:
        for path, label in photos:
            try:
                rows.append(model.probabilities(path))
                truth.append(label)
            except UnreadablePhotoError as error:
                progress.note(f"Skipped {path}: {error.reason}.")
            advance()
    if not rows:
        raise FedleafError(f"{folder} has no class folder with readable photos. Give each class its own folder.")
    never_predicted = ((0, 0), (0, len(model.metadata.untrained)))
    return evaluate(np.pad(rows, never_predicted), np.array(truth), labels)


def _labelled_photos(model: Model, folder: Path) -> list[tuple[Path, int]]:
    classes = (*model.metadata.classes, *model.metadata.untrained)
    photos: list[tuple[Path, int]] = []
    for class_folder in folders.subfolders(folder):
        paths = list(folders.photos_in(class_folder))
        matches = [i for i, known in enumerate(classes) if any(same_class(class_folder.name, s) for s in known.folders)]
        if paths and len(matches) != 1:
            raise FedleafError(
                f"The folder {class_folder} does not name one of the model's classes. "
                f"Move it away, or rename it to one of: {', '.join(known.label for known in classes)}."
            )
        photos += [(path, matches[0]) for path in paths]
    return photos


def same_class(first: str, second: str) -> bool:
    """Whether two folder names are one class. Their crops count only when both give one."""
    (crop, name), (other_crop, other_name) = split_crop(first), split_crop(second)
    if crop and other_crop and normalise(crop) != normalise(other_crop):
        return False
    return normalise(name) == normalise(other_name) or normalise(first) == normalise(second)
