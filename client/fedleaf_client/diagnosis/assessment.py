"""An exported model against a folder of labelled photos."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedleaf_client.data import scanning
from fedleaf_client.data.dataset import Photo, grouped_photos, read_photos, skipped_notes
from fedleaf_client.data.labels import lab_file, layout
from fedleaf_client.data.labels.file_index import FileIndex, Side, split_crop
from fedleaf_client.data.labels.lab_folder import LabFolder
from fedleaf_client.diagnosis import origin
from fedleaf_client.diagnosis.answers import is_sure
from fedleaf_client.diagnosis.metadata import ModelClass
from fedleaf_client.diagnosis.model import Model
from fedleaf_common.classes.names import normalise
from fedleaf_common.display import one_line
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.reports.evaluation import Assessment, UnknownClass, evaluate

_SCORED: tuple[Side, ...] = ("test", "validation", "train")


@dataclass(frozen=True)
class Sample:
    """The photos to score. Labels past the model's classes index the `unknown` ones. `run` is the model's folder."""

    photos: list[Photo]
    unknown: list[str]
    left_out: int
    training_known: bool
    run: Path | None


def assess(model: Model, path: Path, progress: Progress) -> Assessment:
    """Score a model on the labelled photos that it did not train on."""
    return score(model, sample(model, path, progress), progress)


def sample(model: Model, path: Path, progress: Progress) -> Sample:
    """Choose the photos to score.

    Of a folder with a split, the test side or else the validation side. Never a photo known to be trained on.
    """
    classes = _classes(model)
    source, file_index = layout.read_layout(path, lambda name: bool(_matches(name, classes)))
    root = source.top.path
    side = next((side for side in _SCORED if side in file_index.given), "train")
    names = sorted({photo.spelling for photo in file_index.photos if photo.side == side})
    meant = _as_agreed(source, file_index) if model.metadata.card else {name: name for name in names}
    unknown = [name for name in names if not _matches(meant[name], classes)]
    if names and unknown == names:
        raise FedleafError(
            f"No class in {path} is one of the model's. Name its folders after these: {_listed(classes)}."
        )
    labels = dict.fromkeys(file_index.classes, -1)
    labels |= {name: _label(meant[name], classes, path) for name in names if name not in unknown}
    labels |= {name: label for label, name in enumerate(unknown, len(classes))}
    photos, unread = read_photos(root, file_index.photos, labels, progress)
    progress.note(f"Scoring the {'' if side == 'train' else f'{side} '}photos of {path}.")
    for note in (*file_index.reading, *skipped_notes([*file_index.skipped, *unread], root), *file_index.notes):
        progress.warn(one_line(note))
    offered = [photo for photo in photos if photo.side == side]
    if not any(photo.label < len(classes) for photo in offered):
        raise FedleafError(f"{path} has no class folder with photos that can be scored. {layout.advice(source)}")

    run = origin.find(model, near=[Path.cwd(), root.resolve().parent])
    training = origin.training(run)
    beside = {photo.digest for photo in photos if photo.side == "train" and side != "train"}
    unseen = [photo for photo in _unrelated(photos, training.digests | beside) if photo.side == side]
    if not any(photo.label < len(classes) for photo in unseen):
        raise FedleafError(
            f"Nothing in {path} can test the model: it trained on these photos, or on their copies or plots. "
            "Give photos that it has not seen, such as the lab's whole folder with its test photos."
        )
    return Sample(unseen, unknown, len(offered) - len(unseen), training.known, run)


def score(model: Model, sample: Sample, progress: Progress) -> Assessment:
    """A model's figures on a sample."""
    rows = []
    strangeness = []
    with progress.bar("Scoring", len(sample.photos)) as advance:
        for photo in sample.photos:
            reading = model.read(photo.path)
            rows.append(reading.probabilities)
            strangeness.append(reading.strangeness)
            advance()
    labels = [model_class.label for model_class in _classes(model)]
    never_predicted = ((0, 0), (0, len(model.metadata.untrained)))
    probabilities = np.pad(rows, never_predicted)
    truth = np.array([photo.label for photo in sample.photos])
    sure = is_sure(np.array(rows), np.array(strangeness), model.metadata.sure_from)
    unknown = {}
    for label, name in enumerate(sample.unknown, len(labels)):
        if (own := truth == label).any():
            taken_for = Counter(labels[answer] for answer in probabilities[own & sure].argmax(1))
            unknown[name] = UnknownClass(
                photos=int(own.sum()), declined=int((own & ~sure).sum()), taken_for=dict(taken_for.most_common())
            )
    known = truth < len(labels)
    return Assessment(
        **dict(evaluate(probabilities[known], truth[known], labels, sure[known])),
        training_known=sample.training_known,
        left_out=sample.left_out,
        unknown_classes=unknown,
    )


def _as_agreed(source: LabFolder, file_index: FileIndex) -> dict[str, str]:
    """Each spelling as the network's model knows it: with the crop and the aliases of lab.toml."""
    agreed = lab_file.agreed_names(file_index.classes, source.lab_file, source.lab_file_path, source.is_class)
    return {
        spelling: name if crop == lab_file.UNSPECIFIED else f"{crop}___{name}"
        for spelling, (crop, name) in agreed.items()
    }


def _unrelated(photos: Sequence[Photo], trained: Set[str]) -> list[Photo]:
    """Those that share no picture and no plot with a trained photo, be that among them or elsewhere on this machine."""
    if not trained:
        return list(photos)
    elsewhere = [
        Photo(Path(), digest, -1, "train", look=look)
        for digest, look in _looks_of(trained - {photo.digest for photo in photos}).items()
    ]
    grouped = grouped_photos([[*photos, *elsewhere]])
    groups = {photo.group for photo in grouped if photo.digest in trained}
    return [photo for photo in grouped if photo.group not in groups]


def _looks_of(digests: Set[str]) -> dict[str, np.void]:
    """As far as the user's cache folder still remembers them from the run."""
    looks: dict[str, np.void] = {}
    for store in (scanning.cache_folder() / "photos").glob("*.npy") if digests else ():
        try:
            findings = np.load(store, mmap_mode="r")
        except (OSError, ValueError, EOFError):
            continue
        if findings.dtype == scanning.FINDING:
            wanted = findings[np.isin(findings["digest"], np.array(sorted(digests), "S64"))]
            looks |= {finding["digest"].decode(): finding["look"] for finding in wanted}
    return looks


def _classes(model: Model) -> list[ModelClass]:
    return [*model.metadata.classes, *model.metadata.untrained]


def _listed(classes: Sequence[ModelClass]) -> str:
    return one_line(", ".join(known.label for known in classes))


def _matches(name: str, classes: Sequence[ModelClass]) -> list[int]:
    return [i for i, known in enumerate(classes) if any(same_class(name, spelling) for spelling in known.folders)]


def _label(name: str, classes: Sequence[ModelClass], path: Path) -> int:
    if len(matches := _matches(name, classes)) != 1:
        raise FedleafError(
            f"{one_line(name)}, in {path}, could be several of the model's classes. "
            f"Rename it to one of: {_listed([classes[match] for match in matches])}."
        )
    return matches[0]


def same_class(first: str, second: str) -> bool:
    """Whether two folder names are one class. Their crops count only when both give one."""
    (crop, name) = split_crop(first)
    (other_crop, other_name) = split_crop(second)
    if crop and other_crop and normalise(crop) != normalise(other_crop):
        return False
    return normalise(name) == normalise(other_name) or normalise(first) == normalise(second)
