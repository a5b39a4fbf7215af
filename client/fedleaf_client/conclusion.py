"""The end of a lab's run: compare with training alone, choose, test once, and export."""

from collections import Counter
from pathlib import Path

from fedleaf_client import verdict
from fedleaf_client.alone import own_fusion, train_alone
from fedleaf_client.diagnosis.metadata import Metadata, ModelClass
from fedleaf_client.track import Track
from fedleaf_client.training.export import Exporter
from fedleaf_client.training.learner import Learner
from fedleaf_client.verdict import Contender
from fedleaf_common import files
from fedleaf_common.fusion import Fusion
from fedleaf_common.progress import Progress
from fedleaf_common.results import ClassInfo, Kind, LabOutcome, Source, Spend, Tuning

MODEL_FILE = "model.onnx"
OUTCOME_FILE = "outcome.json"
HELD_OUT_FILE = "held-out.json"
_CHECK_PHOTOS = 3


class HeldOut(files.Stored):
    """By digest, whether the exported model got each validation photo right before it could train on it."""

    right: dict[str, bool]


def conclude(
    learner: Learner,
    federated: Track,
    alone: Track,
    tuning: Tuning,
    *,
    home: Path,
    exporter: Exporter,
    progress: Progress,
    generated: bool,
    privacy: Spend | None,
) -> None:
    """Write the lab's model, then its outcome."""
    collection, plan, members = learner.collection, learner.workshop.plan, list(learner.workshop.backbones)
    local = [name for name in members if name not in federated.offsets]
    if plan.alone or local:
        with progress.bar(f"{collection.name} alone", plan.rounds, len(alone.log.curve)) as advance:
            train_alone(learner, alone, members if plan.alone else local, advance)
    if local:
        federated.complete_from(alone)
    tuned = {trial.name: trial.fusion for trial in tuning.trials} if tuning.backbones == members and not local else {}
    own = None if tuned else own_fusion(members, federated.validation())
    tracks: dict[Kind, Track] = {"federated": federated}
    fusions: dict[Kind, Fusion] = {"federated": own.fusion if own else tuned[tuning.chosen]}
    if plan.alone:
        tracks["alone"], fusions["alone"] = alone, own_fusion(members, alone.validation()).fusion
    right = {kind: Contender(fusions[kind], track.validation()).right for kind, track in tracks.items()}
    gains_classes = federated.log.predictable != learner.own
    choice = verdict.choose(right["federated"], right.get("alone"), gains_classes=gains_classes)
    tested = {kind: Contender(fusions[kind], track.test()) for kind, track in tracks.items()}

    chosen, labels = tracks[choice.exported], [leaf_class.label for leaf_class in collection.classes]
    classes = [
        ModelClass(label=leaf_class.label, folders=leaf_class.folders, source=_source(i, learner, chosen))
        for i, leaf_class in enumerate(collection.classes)
    ]
    metadata = Metadata(
        classes=tuple(classes[i] for i in chosen.log.predictable),
        untrained=tuple(model_class for model_class in classes if model_class.source == "untrained"),
        size=learner.workshop.size,
        kind=choice.exported,
        backbones=tuple(members),
        fusion=fusions[choice.exported],
        generated=generated,
    )
    heads = {name: chosen.heads.get(name, learner.anchors)[chosen.log.predictable] for name in members}
    gap = exporter.export(home / MODEL_FILE, chosen.offsets, heads, metadata, collection.on("train")[:_CHECK_PHOTOS])
    digests = (photo.digest for photo in learner.validation)
    files.save(home / HELD_OUT_FILE, HeldOut(right=dict(zip(digests, right[choice.exported].tolist(), strict=False))))

    counts = Counter((photo.label, photo.side) for photo in collection.photos)
    outcome = LabOutcome(
        crops=sorted({leaf_class.crop for leaf_class in collection.classes}),
        classes={
            c.label: ClassInfo(
                source=c.source, train=counts[i, "train"], validation=counts[i, "validation"], test=counts[i, "test"]
            )
            for i, c in enumerate(classes)
        },
        notes=list(collection.notes),
        choice=choice,
        test=verdict.test_result(tested["federated"], tested.get("alone"), tuned, labels),
        curves={kind: dict(sorted(track.log.curve.items())) for kind, track in tracks.items()},
        trained_on_validation=not learner.holds_out(plan.rounds),
        onnx_max_difference=gap,
        local=local,
        fusion=own.name if own else None,
        privacy=privacy,
    )
    files.save(home / OUTCOME_FILE, outcome)


def _source(label: int, learner: Learner, track: Track) -> Source:
    return "own_photos" if label in learner.own else "other_labs" if label in track.log.predictable else "untrained"
