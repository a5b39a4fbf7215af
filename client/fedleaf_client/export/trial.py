"""A trial export before the rounds, so that a lab never trains a model that its libraries cannot write."""

import hashlib
from contextlib import suppress
from importlib.metadata import version

import numpy as np
import onnxruntime
import torch
from torch import nn

from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.diagnosis.metadata import INPUT, OUTPUTS
from fedleaf_client.export.exporter import TOLERANCE, Exporter
from fedleaf_client.export.graph import Graph, MemberHead, MemberHeads, Tap
from fedleaf_client.export.outputs import OutputModule
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.classes.names import ANCHOR_WIDTH
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion.rules import soft_vote
from fedleaf_common.progress import Progress

_LIBRARIES = ("torch", "timm", "onnx", "onnx-ir", "onnxscript")
_CLASSES = 3
_passed: set[str] = set()


def require_exportable(trainer: LocalTrainer, progress: Progress) -> None:
    """Raise FedleafError unless the lab's backbones export. A pass is remembered until they or the libraries change."""
    extractor = trainer.extractor
    versions = [*(f"{name} {version(name)}" for name in _LIBRARIES), f"onnxruntime {onnxruntime.__version__}"]
    subject = hashlib.sha256(ascii((version("fedleaf"), versions, extractor.digests)).encode()).hexdigest()
    mark = cache_folder() / "exports" / subject
    if subject in _passed or mark.exists():
        return
    progress.note("Checking, once for this recipe and these libraries, that the model can be exported")
    try:
        gap = extractor.within_memory(lambda: _trial_gap(trainer))
        if not gap <= TOLERANCE:
            raise ArithmeticError(f"onnxruntime differs from PyTorch by {gap:.2g}")
    except Exception as error:  # The exporter's and onnxruntime's errors share no narrower base class.
        cause = str(error).strip().partition("\n")[0][:200]
        raise FedleafError(
            f"{', '.join(extractor.backbones)} cannot be exported to ONNX with {', '.join(versions)} ({cause}). "
            f"Run `pip install --upgrade torchvision onnxruntime {' '.join(_LIBRARIES)}`, or choose another recipe."
        ) from error
    _passed.add(subject)
    with suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _trial_gap(trainer: LocalTrainer) -> float:
    """Export the backbones under a random head. Returns the largest gap in probability between ONNX and PyTorch."""
    extractor = trainer.extractor
    rng = np.random.default_rng(0)
    members = []
    offsets = {}
    for place, (name, backbone) in enumerate(extractor.backbones.items()):
        offsets[name] = np.zeros(backbone.pin.length, np.float32)
        projection = offsets[name][backbone.pin.parts["projection"]]
        projection += rng.normal(0, 1e-3, len(projection))
        head = nn.Linear(ANCHOR_WIDTH, _CLASSES)
        members.append(MemberHead(slice(place * ANCHOR_WIDTH, (place + 1) * ANCHOR_WIDTH), head, torch.eye(_CLASSES)))
    taps = [Tap(name, backbone, INPUT, True) for name, backbone in extractor.backbones.items()]
    graph = Graph(taps, None, MemberHeads(members, soft_vote(len(members))), {})
    answer = OutputModule(graph.members, 1.0, None, np.ones(_CLASSES, np.float32))
    size = trainer.own_pipeline.transform.preparation.size
    pixels = rng.integers(256, size=(2, size, size, 3), dtype=np.uint8)
    model, expected = Exporter().convert(graph, answer, offsets, {INPUT: pixels}, extractor.hardware.device)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return float(np.abs(session.run(list(OUTPUTS), {INPUT: pixels})[0] - expected).max())
