"""Whether a run's model replaces the lab's current one. Every run's model stays in that run's folder."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.deployment.season import RESULTS_FILE, Season, seasons_in
from fedleaf_client.diagnosis.assessment import same_class
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.finalisation import HELD_OUT_FILE, MODEL_FILE, HeldOut
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.results import ModelPromotion, Results
from fedleaf_common.storage import files


def compare(home: Path, folder: Path, dataset: Dataset) -> ModelPromotion | None:
    """Score the current model and the run's on validation photos that neither trained on. None without the first."""
    try:
        current = Model(home / MODEL_FILE)
    except FedleafError:
        return None
    held_out = files.load(HeldOut, folder / HELD_OUT_FILE).right
    photos = [photo for photo in dataset.on("validation") if photo.digest in held_out]
    before = _right(current, dataset, photos)
    now = sum(held_out[photo.digest] for photo in photos)
    return ModelPromotion(
        replaced=bool(photos) and now >= before, photos=len(photos), right_before=before, right_now=now
    )


def source(home: Path) -> Season | None:
    """The last run whose model became the current one."""
    for run in reversed(seasons_in(home / "runs")):
        if run.concluded:
            outcome = files.load(Results, run.folder / RESULTS_FILE).succession
            if outcome is None or outcome.replaced:
                return run
    return None


def mend(home: Path, progress: Progress) -> None:
    """Put back a current model that is gone or damaged."""
    if not opens(home / MODEL_FILE) and (run := source(home)):
        install(home, run.folder, keep_as="model-damaged.onnx")
        progress.note(f"{home / MODEL_FILE} was gone or damaged. It is now the model in {run.folder} again.")


def install(home: Path, folder: Path, keep_as: str = "model-before.onnx") -> None:
    """Make a run's model the current one. A current model that came from elsewhere is kept too."""
    if not opens(folder / MODEL_FILE):
        raise FedleafError(
            f"{folder / MODEL_FILE} is gone or damaged. Restore it from a copy, or add --next-season to wait for the "
            "next run."
        )
    current = home / MODEL_FILE
    kept = folder.parent.glob("*/*.onnx")
    if current.exists() and not any(filecmp.cmp(current, model, shallow=False) for model in kept):
        files.write_atomically(folder / keep_as, current.read_bytes())
    files.write_atomically(current, (folder / MODEL_FILE).read_bytes())


def opens(model: Path) -> bool:
    """Whether a model file is there and whole."""
    try:
        Model(model)
    except FedleafError:
        return False
    return True


def _right(model: Model, dataset: Dataset, photos: Sequence[Photo]) -> int:
    def is_right(photo: Photo) -> bool:
        answer = model.metadata.classes[model.probabilities(photo.path).argmax()]
        return any(same_class(a, b) for a in answer.folders for b in dataset.classes[photo.label].folders)

    return sum(map(is_right, photos))
