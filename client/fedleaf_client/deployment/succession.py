"""Whether a run's model replaces the lab's current one. Every run's model stays in that run's folder."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.conclusion import HELD_OUT_FILE, MODEL_FILE, HeldOut
from fedleaf_client.diagnosis.assessment import same_class
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.photos.collection import Collection, Photo
from fedleaf_common import files
from fedleaf_common.errors import FedleafError
from fedleaf_common.results import Succession

_MAX_RETIRED = 300


def compare(home: Path, folder: Path, collection: Collection, retired: Sequence[Photo]) -> Succession | None:
    """None if there is no current model to keep.

    The new model's answers on this run's validation photos date from before it could train on them. Both models have
    trained on the retired ones, which still show one that is broken.
    """
    try:
        current = Model(home / MODEL_FILE)
    except FedleafError:
        return None
    new, held_out = Model(folder / MODEL_FILE), files.load(HeldOut, folder / HELD_OUT_FILE).right
    fresh, retired = [p for p in collection.on("validation") if p.digest in held_out], retired[:_MAX_RETIRED]
    before = _right(current, collection, [*fresh, *retired])
    now = sum(held_out[photo.digest] for photo in fresh) + _right(new, collection, retired)
    photos = len(fresh) + len(retired)
    return Succession(replaced=photos > 0 and now >= before, photos=photos, right_before=before, right_now=now)


def install(home: Path, folder: Path) -> None:
    """A current model that came from elsewhere is kept too."""
    current = home / MODEL_FILE
    kept = folder.parent.glob("*/*.onnx")
    if current.exists() and not any(filecmp.cmp(current, model, shallow=False) for model in kept):
        files.write_atomically(folder / "model-before.onnx", current.read_bytes())
    files.write_atomically(current, (folder / MODEL_FILE).read_bytes())


def _right(model: Model, collection: Collection, photos: Sequence[Photo]) -> int:
    def is_right(photo: Photo) -> bool:
        answer = model.metadata.classes[model.probabilities(photo.path).argmax()]
        return any(same_class(a, b) for a in answer.folders for b in collection.classes[photo.label].folders)

    return sum(map(is_right, photos))
