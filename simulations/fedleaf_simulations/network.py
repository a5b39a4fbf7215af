"""The network's model of each crop in a simulation: its file, and its figures on every lab's test photos."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.data.other_labs import Case, TestSet
from fedleaf_client.diagnosis import origin
from fedleaf_client.export.model_card import card_path
from fedleaf_client.export.network_model import Answers, NetworkModel
from fedleaf_client.export.network_plan import NoNetworkModelError, plan_for
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError
from fedleaf_common.lineage import Lineage
from fedleaf_common.results import NetworkFigures, NetworkResult, Results
from fedleaf_common.shared_model import SharedModel
from fedleaf_common.storage import files
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.shared_model import shared_model
from fedleaf_simulations.run_folder import RunFolder
from fedleaf_simulations.setup import Simulation

FOLDER = "network"
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069<>:"/\\|?*]|^[. -]')
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_MAX_NAME = 50
_NO_CROP = "no-crop-given"


@dataclass(frozen=True)
class CropModel:
    """A crop's network model, with an extractor that holds its backbones and the run's cached features."""

    model: NetworkModel
    extractor: FeatureExtractor

    @property
    def keys(self) -> list[str]:
        """The `LeafClass.key` of each column of its probabilities."""
        return list(self.model.plan.classes)

    def answers(self, photos: Sequence[Photo]) -> Answers:
        """Return its probabilities for any labs' photos, and whether it is sure of each."""
        return self.extractor.within_memory(partial(self.model.answers, self.extractor, photos))


def crop_models(simulation: Simulation, lineage: Lineage) -> tuple[dict[str, CropModel], dict[str, str]]:
    """Return the network's model of each crop of a run that has ended, and why each other crop has none."""
    state = Checkpoint.load(RunFolder(simulation.request.out).server)
    shared = shared_model(state, simulation.manifest.recipe, lineage)
    extractor = _extractor_for(shared, simulation)
    models = {}
    reasons = {}
    for crop, listed in _classes_by_crop(simulation.datasets).items():
        try:
            models[crop] = CropModel(NetworkModel(plan_for(shared, crop, listed), extractor.backbones), extractor)
        except NoNetworkModelError as error:
            reasons[crop] = str(error)
    return models, reasons


def with_network(results: Results, simulation: Simulation) -> Results:
    """Return a run's results with the network's models, which are written unless the run exports nothing.

    What an earlier call wrote and scored is kept.
    """
    assert results.lineage is not None
    models, reasons = crop_models(simulation, results.lineage)
    stored = _stored(simulation, results)
    network = {crop: stored.get(crop) or _made(model, simulation, results) for crop, model in models.items()}
    return results.model_copy(update={"network": network, "without_network": reasons})


def file_name(crop: str) -> str:
    """Return the name of a crop's model file. A crop that must be respelt for that gets a digest, to stay apart."""
    if normalise(crop) == UNSPECIFIED:
        return f"{_NO_CROP}.onnx"
    safe = _UNSAFE.sub("_", crop)[:_MAX_NAME]
    if safe == crop and not _RESERVED_ON_WINDOWS.match(crop) and normalise(crop) != normalise(_NO_CROP):
        return f"{crop}.onnx"
    return f"{safe.replace('.', '_')}-{hashlib.sha256(normalise(crop).encode()).hexdigest()[:8]}.onnx"


def _extractor_for(shared: SharedModel, simulation: Simulation) -> FeatureExtractor:
    """The extractor of the first lab that holds the most shared members."""
    extractors = (trainer.extractor for trainer in simulation.trainers)
    return max(extractors, key=lambda extractor: len(extractor.digests.items() & shared.pins.items()))


def _classes_by_crop(labs: Iterable[Dataset]) -> dict[str, list[str]]:
    """The agreed names of all labs' classes. Each crop is spelt as the first of its labs spells it."""
    spellings: dict[str, str] = {}
    classes: dict[str, list[str]] = {}
    for leaf_class in (leaf_class for lab in labs for leaf_class in lab.classes):
        crop = spellings.setdefault(normalise(leaf_class.crop), leaf_class.crop)
        classes.setdefault(crop, []).append(leaf_class.name)
    return dict(sorted(classes.items()))


def _stored(simulation: Simulation, results: Results) -> dict[str, NetworkResult]:
    """The stored results of the same weights, for each crop whose files are as the run wants them."""
    folder = RunFolder(simulation.request.out)

    def is_whole(known: NetworkResult) -> bool:
        if known.file is None:
            return not simulation.request.settings.export
        path = folder.path / known.file
        return path.is_file() and card_path(path).is_file() and _digest(path) == known.sha256

    with suppress(OSError, FedleafError):
        earlier = files.load(Results, folder.results)
        if earlier.calibration == results.calibration:
            return {crop: known for crop, known in earlier.network.items() if is_whole(known)}
    return {}


def _made(crop_model: CropModel, simulation: Simulation, results: Results) -> NetworkResult:
    plan = crop_model.model.plan
    by_lab = {lab.name: marks for lab in simulation.datasets if (marks := _marks(crop_model, lab))}
    distinct = {case: mark for marks in by_lab.values() for case, mark in marks.items()}
    result = NetworkResult(
        **dict(_figures(distinct)),
        classes=list(plan.classes.values()),
        untrained=list(plan.untrained.values()),
        labs={lab: _figures(marks) for lab, marks in by_lab.items()},
    )
    request = simulation.request
    if not request.settings.export:
        return result
    file = f"{FOLDER}/{file_name(plan.crop)}"
    device = crop_model.extractor.hardware.device
    crop_model.model.write(request.out / file, simulation.exporter, device, generated=request.generated)
    for lab in list(results.labs)[:1]:
        origin.remember(request.out / file, RunFolder(request.out).home(lab))
    return result.model_copy(update={"file": file, "sha256": _digest(request.out / file)})


def _marks(crop_model: CropModel, lab: Dataset) -> dict[Case, tuple[bool, bool]]:
    """Whether the model is right, and whether it is sure, on each of a lab's test photos of its crop."""
    plan = crop_model.model.plan
    listed = plan.classes | plan.untrained
    cases = {case: photo for case, photo in TestSet.of(lab).cases.items() if case.key in listed}
    probabilities, sure = crop_model.answers(list(cases.values()))
    keys = crop_model.keys
    return {
        case: (keys[column] == case.key, is_sure)
        for case, column, is_sure in zip(cases, probabilities.argmax(-1).tolist(), sure.tolist(), strict=True)
    }


def _figures(marks: Mapping[Case, tuple[bool, bool]]) -> NetworkFigures:
    if not marks:
        return NetworkFigures(photos=0)
    right, sure = np.array(list(marks.values())).T
    return NetworkFigures(
        photos=len(marks),
        accuracy=float(right.mean()),
        sure_share=float(sure.mean()),
        sure_accuracy=float(right[sure].mean()) if sure.any() else None,
    )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
