"""The end of a lab's run: compare with training alone, choose, test once, and export."""

from collections import Counter
from pathlib import Path

from fedleaf_client import verdict
from fedleaf_client.alone import train_alone
from fedleaf_client.diagnosis.metadata import Metadata, ModelClass
from fedleaf_client.track import Track
from fedleaf_client.training.export import Exporter
from fedleaf_client.training.learner import Learner
from fedleaf_client.verdict import Contender
from fedleaf_common import files
from fedleaf_common.fusion import Fusion
from fedleaf_common.messages import Finish
from fedleaf_common.progress import Progress
from fedleaf_common.results import ClassInfo, Kind, LabOutcome, Source

MODEL_FILE = "model.onnx"
OUTCOME_FILE = "outcome.json"
_CHECK_PHOTOS = 3


def conclude(
    learner: Learner,
    tracks: dict[Kind, Track],
    request: Finish,
    *,
    home: Path,
    exporter: Exporter,
    progress: Progress,
    generated: bool,
) -> None:
    """Write the lab's model, then its outcome. `tracks` lacks "alone" when that comparison is switched off."""
    collection, plan, federated = learner.collection, learner.workshop.plan, tracks["federated"]
    fusions: dict[Kind, Fusion] = {"federated": request.fusions[request.chosen]}
    if "alone" in tracks:
        with progress.bar(f"{collection.name} alone", plan.rounds, len(tracks["alone"].curve)) as advance:
            fusions["alone"] = train_alone(learner, tracks["alone"], advance)
    right = {kind: Contender(fusions[kind], track.validation()).right for kind, track in tracks.items()}
    choice = verdict.choose(right["federated"], right.get("alone"), gains_classes=federated.predictable != learner.own)
    tested = {kind: Contender(fusions[kind], track.test()) for kind, track in tracks.items()}

    chosen, labels = tracks[choice.exported], [leaf_class.label for leaf_class in collection.classes]
    classes = [
        ModelClass(label=leaf_class.label, folders=leaf_class.folders, source=_source(i, learner, chosen))
        for i, leaf_class in enumerate(collection.classes)
    ]
    metadata = Metadata(
        classes=tuple(classes[i] for i in chosen.predictable),
        untrained=tuple(model_class for model_class in classes if model_class.source == "untrained"),
        size=learner.workshop.size,
        kind=choice.exported,
        backbones=tuple(learner.workshop.backbones),
        fusion=fusions[choice.exported],
        generated=generated,
    )
    check = collection.on("train")[:_CHECK_PHOTOS]
    gap = exporter.export(home / MODEL_FILE, chosen.offsets, learner.anchors[chosen.predictable], metadata, check)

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
        test=verdict.test_result(tested["federated"], tested.get("alone"), request.fusions, labels),
        curves={kind: dict(sorted(track.curve.items())) for kind, track in tracks.items()},
        trained_on_validation=not learner.holds_out(plan.rounds),
        onnx_max_difference=gap,
    )
    files.save(home / OUTCOME_FILE, outcome)


def _source(label: int, learner: Learner, track: Track) -> Source:
    return "own_photos" if label in learner.own else "other_labs" if label in track.predictable else "untrained"
