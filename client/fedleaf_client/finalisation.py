"""The end of a lab's run: select between the federated model and the lab's own, test once, and export."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.other_labs import SimulatedDataset
from fedleaf_client.diagnosis import answers, origin
from fedleaf_client.diagnosis.metadata import Metadata, ModelClass, Tested
from fedleaf_client.ensemble import elsewhere, model_choice
from fedleaf_client.ensemble.finishing import Finishing
from fedleaf_client.ensemble.members import Ensemble, Scores
from fedleaf_client.ensemble.selection import Selection, select
from fedleaf_client.export import torch_model
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.graph import Graph, graph_of
from fedleaf_client.export.ood_detector import OodDetector, detector_for
from fedleaf_client.export.outputs import OutputModule
from fedleaf_client.inspection.background import check_background
from fedleaf_common.arrays import Flags, Floats
from fedleaf_common.config.ensemble_spec import FROZEN
from fedleaf_common.protocol.messages import Finish
from fedleaf_common.results import (
    CalibrationInfo,
    ClassInfo,
    LabOutcome,
    RoundSummary,
    Source,
    Spend,
    TestResult,
    TrainingMode,
)
from fedleaf_common.storage import files

MODEL_FILE = torch_model.MODEL_FILE
OUTCOME_FILE = "outcome.json"
HELD_OUT_FILE = "held-out.json"


class HeldOut(files.Checksummed):
    """By digest, whether the exported model got each validation photo right before it could train on it."""

    format: int = 2
    right: dict[str, bool]


@dataclass(frozen=True)
class _FinalModel:
    """An ensemble as it would be exported: fused and calibrated, with its graph and its detector."""

    selection: Selection
    mode: TrainingMode
    ensemble: Ensemble
    graph: Graph
    detector: OodDetector

    @property
    def sure_from(self) -> float:
        """The probability from which an answer counts as sure."""
        return answers.sure_from(len(self.ensemble.predictable))

    @property
    def calibration(self) -> CalibrationInfo:
        """The temperature, and the photos on which it and the detector rest."""
        return CalibrationInfo(
            temperature=self.selection.contenders[self.mode].temperature,
            calibration_photos=self.selection.choice.validation_photos,
            familiar_photos=self.detector.photos,
            familiar_from=self.detector.familiar_from,
        )

    def read(self, photos: Sequence[Photo]) -> "_Readings":
        """What model.onnx would give for some photos, from their cached features."""
        scores = self.ensemble.scores(photos)
        probabilities = self.selection.contenders[self.mode].probabilities(scores)
        strangeness = self.detector.strangeness(photos, probabilities.argmax(-1))
        return _Readings(scores, probabilities, answers.is_sure(probabilities, strangeness, self.sure_from))

    def answers_for(self, photos: Sequence[Photo], at_home: "_Readings") -> elsewhere.Answers:
        """Its answers for any labs' photos. Those for its own test photos are known already."""
        dataset = self.ensemble.trainer.dataset
        keys = [leaf_class.key for leaf_class in dataset.classes]
        digests = (photo.digest for photo in dataset.on("test"))
        known = dict(zip(digests, at_home.answers(keys), strict=True))
        given = elsewhere.Answers([keys[label] for label in self.ensemble.predictable], known)
        given.extend(photos, lambda batch: self.read(batch).answers(keys))
        return given


class _Readings(NamedTuple):
    """A model's output for some photos: its members' `scores`, its probabilities, and where it is `sure`."""

    scores: Scores
    probabilities: Floats
    sure: Flags

    def answers(self, keys: Sequence[str]) -> list[elsewhere.Answer]:
        """Each photo's answer, given the keys of the lab's classes."""
        labels = self.probabilities.argmax(-1)
        return [elsewhere.Answer(keys[label], bool(sure)) for label, sure in zip(labels, self.sure, strict=True)]


def finalise(
    ensembles: dict[TrainingMode, Ensemble],
    request: Finish,
    finishing: Finishing,
    *,
    home: Path,
    exporter: Exporter | None,
    generated: bool,
    privacy: Spend | None,
) -> None:
    """Write the lab's model, then its outcome. `ensembles` lacks "alone" when that comparison is switched off."""
    selection = select(ensembles, request.tuning, request.calibration)
    models = {mode: _final(selection, mode, ensemble, request, finishing) for mode, ensemble in ensembles.items()}
    model = models[selection.choice.exported]
    chosen = model.ensemble
    dataset = chosen.trainer.dataset

    at_home = {mode: contender.read(dataset.on("test")) for mode, contender in models.items()}
    outcome = _outcome(model, ensembles, _test(model, at_home), request.rounds, privacy)
    outcome = outcome.model_copy(update={"finished": finishing.backbones})
    if isinstance(dataset, SimulatedDataset):
        photos = elsewhere.photos_for(dataset)
        asked = {mode: contender.answers_for(photos, at_home[mode]) for mode, contender in models.items()}
        trials = {"partners": elsewhere.on_partners(dataset, asked), "hold_out": elsewhere.on_hold_out(dataset, asked)}
        outcome = outcome.model_copy(update=trials)
    if exporter:
        outcome = outcome.model_copy(update={"background": check_background(chosen.trainer.dataset.photos)})
        gap = _export(model, _metadata(model, outcome, generated=generated), exporter, home)
        outcome = outcome.model_copy(update={"onnx_max_difference": gap})

    digests = (photo.digest for photo in chosen.trainer.validation)
    right = selection.right[selection.choice.exported].tolist()
    files.save(home / HELD_OUT_FILE, HeldOut(right=dict(zip(digests, right, strict=False))))
    files.save(home / OUTCOME_FILE, outcome)
    if exporter:
        origin.remember(home / MODEL_FILE, home)


def _final(
    selection: Selection, mode: TrainingMode, ensemble: Ensemble, request: Finish, finishing: Finishing
) -> _FinalModel:
    graph = graph_of(ensemble, selection.contenders[mode].fusion)
    is_alone = mode == "alone"
    unseen = {} if is_alone else finishing.unseen
    detector = detector_for(ensemble, graph, request.calibration, is_alone=is_alone, unseen=unseen)
    return _FinalModel(selection, mode, ensemble, graph, detector)


def _test(model: _FinalModel, readings: Mapping[TrainingMode, _Readings]) -> TestResult:
    """Each model's figures on the test photos, which have had no part in any choice."""
    dataset = model.ensemble.trainer.dataset
    return model_choice.test_result(
        {mode: reading.probabilities for mode, reading in readings.items()},
        {mode: reading.sure for mode, reading in readings.items()},
        readings["federated"].scores,
        model.selection.tuned,
        [leaf_class.label for leaf_class in dataset.classes],
    )


def _export(model: _FinalModel, metadata: Metadata, exporter: Exporter, home: Path) -> float:
    """Write the model for ONNX and for PyTorch. Returns the largest gap in probability between the two."""
    ensemble = model.ensemble
    temperature = model.selection.selected.temperature
    answer = OutputModule(model.graph.members, temperature, model.detector.module)
    gap = exporter.export(home / MODEL_FILE, ensemble, model.graph, answer, metadata)
    labels = [model_class.label for model_class in metadata.classes]
    torch_model.save(home, model.graph, ensemble.state.offsets, ensemble.spec.own.head, temperature, labels)
    return gap


def _metadata(model: _FinalModel, outcome: LabOutcome, *, generated: bool) -> Metadata:
    """What model.onnx says about itself."""
    ensemble = model.ensemble
    trainer = ensemble.trainer
    classes = [
        ModelClass(label=leaf_class.label, folders=leaf_class.folders, source=_source(label, ensemble))
        for label, leaf_class in enumerate(trainer.dataset.classes)
    ]
    figures = getattr(outcome.test, outcome.choice.exported)
    return Metadata(
        classes=tuple(classes[label] for label in ensemble.predictable),
        untrained=tuple(model_class for model_class in classes if model_class.source == "untrained"),
        size=(trainer.common_pipeline or trainer.own_pipeline).transform.preparation.size,
        sure_from=model.sure_from,
        kind=outcome.choice.exported,
        backbones=tuple(ensemble.spec.backbones),
        fusion=model.selection.selected.fusion,
        generated=generated,
        crops=tuple(outcome.crops),
        safeguards=model.calibration,
        tested=figures and Tested(**figures.model_dump(include=set(Tested.model_fields))),
        telling_background=outcome.background is not None and outcome.background.far_above_chance,
    )


def _outcome(
    model: _FinalModel,
    ensembles: Mapping[TrainingMode, Ensemble],
    test: TestResult,
    rounds: Sequence[RoundSummary],
    privacy: Spend | None,
) -> LabOutcome:
    """The lab's results, but for those that only an export gives."""
    federated = ensembles["federated"]
    trainer = federated.trainer
    dataset = trainer.dataset
    counts = Counter((photo.label, photo.side) for photo in dataset.photos)
    classes = {
        leaf_class.label: ClassInfo(
            source=_source(label, model.ensemble),
            train=counts[label, "train"],
            validation=counts[label, "validation"],
            test=counts[label, "test"],
        )
        for label, leaf_class in enumerate(dataset.classes)
    }
    return LabOutcome(
        crops=sorted({leaf_class.crop for leaf_class in dataset.classes}),
        classes=classes,
        notes=dataset.remarks,
        near_misses=list(dataset.name_notes),
        choice=model.selection.choice,
        test=test,
        curves={mode: dict(sorted(ensemble.state.log.curve.items())) for mode, ensemble in ensembles.items()},
        trained_on_validation=not trainer.holds_out(trainer.extractor.plan.rounds),
        onnx_max_difference=0,
        local=[name for name in federated.state.log.local if not name.endswith(FROZEN)],
        own_recipe=federated.spec.own if federated.spec.common else None,
        own_fusion=federated.own_fusion.name if federated.own_fusion else None,
        fusion=model.selection.fusion_chosen_here,
        privacy=privacy,
        safeguards=model.calibration,
        photos_used=_photos_used(model.ensemble, model.selection.choice.exported, rounds),
    )


def _photos_used(ensemble: Ensemble, mode: TrainingMode, rounds: Sequence[RoundSummary]) -> int | None:
    """How many training photos the model learned from.

    None where the lab's batches do not tell, as when another lab trained for it.
    """
    trainer = ensemble.trainer
    log = ensemble.state.log
    plan = trainer.extractor.plan
    if mode == "federated" and plan.method == "pooled":
        return None
    if mode == "federated" and plan.epsilon:
        return trainer.photos_used(range(1, plan.rounds + 1))
    if mode == "federated" and log.local == list(trainer.extractor.backbones):
        return trainer.photos_used(range(1, plan.rounds + 1))
    lab = trainer.dataset.name
    summed = {r.number for r in rounds if r.fate == "kept" and any(lab in labs for labs in r.summed.values())}
    counted = set(log.curve) if mode == "alone" else summed
    return trainer.photos_used(counted) if counted <= set(log.trained_rounds) else None


def _source(label: int, ensemble: Ensemble) -> Source:
    """Whose photos taught the model a class."""
    if label in ensemble.trainer.own:
        return "own_photos"
    return "other_labs" if label in ensemble.predictable else "untrained"
