"""The end of a lab's run: compare with training alone, choose, test once, and export."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.diagnosis import answers, origin
from fedleaf_client.diagnosis.metadata import Metadata, ModelClass, Tested
from fedleaf_client.ensemble import model_choice
from fedleaf_client.ensemble.members import Ensemble, choose_fusion
from fedleaf_client.ensemble.model_choice import Contender
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.graph import graph_of
from fedleaf_client.export.ood_detector import Acquaintance
from fedleaf_client.export.outputs import Answer
from fedleaf_client.inspection.background import check_background
from fedleaf_common.config.ensemble_spec import FROZEN
from fedleaf_common.results import ClassInfo, Kind, LabOutcome, RoundSummary, Safeguards, Source, Spend, Tuning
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


def conclude(
    ensembles: dict[Kind, Ensemble],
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
    learner, design = federated.learner, federated.design
    collection, plan = learner.collection, learner.workshop.plan
    fits = tuning.backbones == design.members and (design.fusion.rule == "auto" or tuning.trials[0].photos > 0)
    tuned = {trial.name: trial.fusion for trial in tuning.trials} if fits else {}
    validation = {kind: ensemble.validation() for kind, ensemble in ensembles.items()}
    own = {
        kind: choose_fusion(design.members, scores, design.fusion, learner)
        for kind, scores in validation.items()
        if kind == "alone" or not tuned
    }
    fusions = {kind: own[kind].fusion if kind in own else tuned[tuning.chosen] for kind in ensembles}
    right = {kind: model_choice.right(fusions[kind], scores) for kind, scores in validation.items()}
    choice = model_choice.choose(
        right["federated"], right.get("alone"), gains_classes=federated.predictable != learner.own
    )
    smoothed = any(design.recipe_of(name).training.label_smoothing for name in design.anchored)
    usual = _ANCHOR_TEMPERATURE if smoothed and not plan.epsilon else 1
    contenders = {
        k: Contender.calibrated(fusions[k], e.predictable, validation[k], usual) for k, e in ensembles.items()
    }

    chosen, labels = ensembles[choice.exported], [leaf_class.label for leaf_class in collection.classes]
    graph, temperature = graph_of(chosen, fusions[choice.exported]), contenders[choice.exported].temperature
    acquaintance, sure_from = Acquaintance(chosen, graph), answers.sure_from(len(chosen.predictable))
    scores = {kind: ensemble.test() for kind, ensemble in ensembles.items()}
    answered = {kind: contender.probabilities(scores[kind]) for kind, contender in contenders.items()}
    given = answered[choice.exported]
    sure = answers.is_sure(given, acquaintance.strangeness(collection.on("test"), given.argmax(-1)), sure_from)
    test = model_choice.test_result(answered, {choice.exported: sure}, scores["federated"], tuned, labels)

    classes = [
        ModelClass(label=leaf_class.label, folders=leaf_class.folders, source=_source(i, chosen))
        for i, leaf_class in enumerate(collection.classes)
    ]
    crops, figures = sorted({leaf_class.crop for leaf_class in collection.classes}), getattr(test, choice.exported)
    background = check_background(collection.photos) if exporter else None
    metadata = Metadata(
        classes=tuple(classes[i] for i in chosen.predictable),
        untrained=tuple(model_class for model_class in classes if model_class.source == "untrained"),
        size=(learner.common_wing or learner.own_wing).viewer.preparation.size,
        sure_from=sure_from,
        kind=choice.exported,
        backbones=tuple(design.backbones),
        fusion=fusions[choice.exported],
        generated=generated,
        crops=tuple(crops),
        safeguards=Safeguards(
            temperature=temperature, calibration_photos=choice.validation_photos, familiar_photos=acquaintance.photos
        ),
        tested=figures and Tested(**figures.model_dump(include=set(Tested.model_fields))),
        telling_background=background is not None and background.far_above_chance,
    )
    answer = Answer(graph.members, temperature, acquaintance.known, acquaintance.limits)
    gap = exporter.export(home / MODEL_FILE, chosen, graph, answer, metadata) if exporter else 0
    digests = (photo.digest for photo in learner.validation)
    files.save(home / HELD_OUT_FILE, HeldOut(right=dict(zip(digests, right[choice.exported].tolist(), strict=False))))

    counts = Counter((photo.label, photo.side) for photo in collection.photos)
    outcome = LabOutcome(
        crops=crops,
        classes={
            c.label: ClassInfo(
                source=c.source, train=counts[i, "train"], validation=counts[i, "validation"], test=counts[i, "test"]
            )
            for i, c in enumerate(classes)
        },
        notes=collection.remarks,
        near_misses=list(collection.name_notes),
        choice=choice,
        test=test,
        curves={kind: dict(sorted(ensemble.track.log.curve.items())) for kind, ensemble in ensembles.items()},
        trained_on_validation=not learner.holds_out(plan.rounds),
        onnx_max_difference=gap,
        local=[name for name in federated.track.log.local if not name.endswith(FROZEN)],
        own_recipe=design.own if design.common else None,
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


def _photos_used(ensemble: Ensemble, kind: Kind, rounds: Sequence[RoundSummary]) -> int | None:
    """None where the lab's batches do not tell: under differential privacy, or if another lab trained for it."""
    learner, log = ensemble.learner, ensemble.track.log
    name, plan = learner.collection.name, learner.workshop.plan
    if kind == "federated" and (plan.epsilon or plan.method == "pooled"):
        return None
    if kind == "federated" and log.local == list(learner.workshop.backbones):
        return learner.photos_used(range(1, plan.rounds + 1))
    summed = {r.number for r in rounds if r.fate == "kept" and any(name in labs for labs in r.summed.values())}
    counted = set(log.curve) if kind == "alone" else summed
    return learner.photos_used(counted) if counted <= set(log.trained_rounds) else None


def _source(label: int, ensemble: Ensemble) -> Source:
    return (
        "own_photos"
        if label in ensemble.learner.own
        else "other_labs"
        if label in ensemble.predictable
        else "untrained"
    )
