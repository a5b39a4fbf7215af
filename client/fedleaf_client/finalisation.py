"""The end of a lab's run: compare with training alone, choose, test once, and export."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.diagnosis import answers, origin
from fedleaf_client.diagnosis.metadata import Metadata, ModelClass, Tested
from fedleaf_client.ensemble import model_choice
from fedleaf_client.ensemble.members import Ensemble, choose_fusion
from fedleaf_client.ensemble.model_choice import CalibratedEnsemble
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.graph import graph_of
from fedleaf_client.export.ood_detector import OodDetector
from fedleaf_client.export.outputs import OutputModule
from fedleaf_client.inspection.background import check_background
from fedleaf_common.config.ensemble_spec import FROZEN
from fedleaf_common.results import (
    CalibrationInfo,
    ClassInfo,
    LabOutcome,
    RoundSummary,
    Source,
    Spend,
    TrainingMode,
    Tuning,
)
from fedleaf_common.storage import files

MODEL_FILE = "model.onnx"
OUTCOME_FILE = "outcome.json"
HELD_OUT_FILE = "held-out.json"
_ANCHOR_TEMPERATURE = 0.55
"""Label smoothing leaves name anchors too modest. This value suited the twelve labs best, on their spare photos."""


class HeldOut(files.Checksummed):
    """By digest, whether the exported model got each validation photo right before it could train on it."""

    format: int = 2
    right: dict[str, bool]


def finalise(
    ensembles: dict[TrainingMode, Ensemble],
    tuning: Tuning,
    rounds: Sequence[RoundSummary],
    *,
    home: Path,
    exporter: Exporter | None,
    generated: bool,
    privacy: Spend | None,
) -> None:
    """Write the lab's model, then its outcome. `ensembles` lacks "alone" when that comparison is switched off."""
    federated = ensembles["federated"]
    trainer, spec = federated.trainer, federated.spec
    dataset, plan = trainer.dataset, trainer.extractor.plan
    fits = tuning.backbones == spec.members and (spec.fusion.rule == "auto" or tuning.trials[0].photos > 0)
    tuned = {trial.name: trial.fusion for trial in tuning.trials} if fits else {}
    validation = {kind: ensemble.validation() for kind, ensemble in ensembles.items()}
    own = {
        kind: choose_fusion(spec.members, scores, spec.fusion, trainer)
        for kind, scores in validation.items()
        if kind == "alone" or not tuned
    }
    fusions = {kind: own[kind].fusion if kind in own else tuned[tuning.chosen] for kind in ensembles}
    right = {kind: model_choice.right(fusions[kind], scores) for kind, scores in validation.items()}
    choice = model_choice.choose(
        right["federated"], right.get("alone"), gains_classes=federated.predictable != trainer.own
    )
    smoothed = any(spec.recipe_of(name).training.label_smoothing for name in spec.anchored)
    usual = _ANCHOR_TEMPERATURE if smoothed and not plan.epsilon else 1
    contenders = {
        k: CalibratedEnsemble.calibrated(fusions[k], e.predictable, validation[k], usual) for k, e in ensembles.items()
    }

    chosen, labels = ensembles[choice.exported], [leaf_class.label for leaf_class in dataset.classes]
    graph, temperature = graph_of(chosen, fusions[choice.exported]), contenders[choice.exported].temperature
    detector, sure_from = OodDetector(chosen, graph), answers.sure_from(len(chosen.predictable))
    scores = {kind: ensemble.test() for kind, ensemble in ensembles.items()}
    answered = {kind: contender.probabilities(scores[kind]) for kind, contender in contenders.items()}
    given = answered[choice.exported]
    sure = answers.is_sure(given, detector.strangeness(dataset.on("test"), given.argmax(-1)), sure_from)
    test = model_choice.test_result(answered, {choice.exported: sure}, scores["federated"], tuned, labels)

    classes = [
        ModelClass(label=leaf_class.label, folders=leaf_class.folders, source=_source(i, chosen))
        for i, leaf_class in enumerate(dataset.classes)
    ]
    crops, figures = sorted({leaf_class.crop for leaf_class in dataset.classes}), getattr(test, choice.exported)
    background = check_background(dataset.photos) if exporter else None
    metadata = Metadata(
        classes=tuple(classes[i] for i in chosen.predictable),
        untrained=tuple(model_class for model_class in classes if model_class.source == "untrained"),
        size=(trainer.common_pipeline or trainer.own_pipeline).transform.preparation.size,
        sure_from=sure_from,
        kind=choice.exported,
        backbones=tuple(spec.backbones),
        fusion=fusions[choice.exported],
        generated=generated,
        crops=tuple(crops),
        safeguards=CalibrationInfo(
            temperature=temperature, calibration_photos=choice.validation_photos, familiar_photos=detector.photos
        ),
        tested=figures and Tested(**figures.model_dump(include=set(Tested.model_fields))),
        telling_background=background is not None and background.far_above_chance,
    )
    answer = OutputModule(graph.members, temperature, detector.known, detector.limits)
    gap = exporter.export(home / MODEL_FILE, chosen, graph, answer, metadata) if exporter else 0
    digests = (photo.digest for photo in trainer.validation)
    files.save(home / HELD_OUT_FILE, HeldOut(right=dict(zip(digests, right[choice.exported].tolist(), strict=False))))

    counts = Counter((photo.label, photo.side) for photo in dataset.photos)
    outcome = LabOutcome(
        crops=crops,
        classes={
            c.label: ClassInfo(
                source=c.source, train=counts[i, "train"], validation=counts[i, "validation"], test=counts[i, "test"]
            )
            for i, c in enumerate(classes)
        },
        notes=dataset.remarks,
        near_misses=list(dataset.name_notes),
        choice=choice,
        test=test,
        curves={kind: dict(sorted(ensemble.state.log.curve.items())) for kind, ensemble in ensembles.items()},
        trained_on_validation=not trainer.holds_out(plan.rounds),
        onnx_max_difference=gap,
        local=[name for name in federated.state.log.local if not name.endswith(FROZEN)],
        own_recipe=spec.own if spec.common else None,
        own_fusion=federated.own_fusion.name if federated.own_fusion else None,
        fusion=own["federated"].name if "federated" in own else None,
        privacy=privacy,
        safeguards=metadata.safeguards,
        photos_used=_photos_used(chosen, choice.exported, rounds),
        background=background,
    )
    files.save(home / OUTCOME_FILE, outcome)
    if exporter:
        origin.remember(home / MODEL_FILE, home)


def _photos_used(ensemble: Ensemble, kind: TrainingMode, rounds: Sequence[RoundSummary]) -> int | None:
    """None where the lab's batches do not tell: under differential privacy, or if another lab trained for it."""
    trainer, log = ensemble.trainer, ensemble.state.log
    name, plan = trainer.dataset.name, trainer.extractor.plan
    if kind == "federated" and (plan.epsilon or plan.method == "pooled"):
        return None
    if kind == "federated" and log.local == list(trainer.extractor.backbones):
        return trainer.photos_used(range(1, plan.rounds + 1))
    summed = {r.number for r in rounds if r.fate == "kept" and any(name in labs for labs in r.summed.values())}
    counted = set(log.curve) if kind == "alone" else summed
    return trainer.photos_used(counted) if counted <= set(log.trained_rounds) else None


def _source(label: int, ensemble: Ensemble) -> Source:
    return (
        "own_photos"
        if label in ensemble.trainer.own
        else "other_labs"
        if label in ensemble.predictable
        else "untrained"
    )
