"""A trial export before the rounds, so that a lab never trains a model that its libraries cannot write.

Its traces are those that the models are later made of, so it adds next to nothing to a run.
"""

from functools import partial
from importlib.metadata import version

import numpy as np
import onnxruntime
import torch

from fedleaf_client.diagnosis import model_file
from fedleaf_client.diagnosis.metadata import INPUT
from fedleaf_client.export import joining
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.graph import Branch, Tap
from fedleaf_client.models.tracing import LIBRARIES
from fedleaf_client.training import trunks
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.errors import FedleafError


def require_exportable(trainer: LocalTrainer, exporter: Exporter) -> None:
    """Raise FedleafError unless the lab's backbones export. Each is tried once for all the labs of an exporter."""
    extractor = trainer.extractor
    for name, backbone in extractor.backbones.items():
        if backbone in exporter.tried:
            continue
        try:
            extractor.within_memory(partial(_try, trainer, name, exporter))
        except Exception as error:  # The exporter's and onnxruntime's errors share no narrower base class.
            cause = str(error).strip().partition("\n")[0][:200]
            versions = ", ".join(f"{library} {version(library)}" for library in LIBRARIES)
            raise FedleafError(
                f"{name} cannot be exported to ONNX with {versions}, onnxruntime {onnxruntime.__version__} ({cause}). "
                f"Run `pip install --upgrade torchvision onnxruntime {' '.join(LIBRARIES)}`, or choose another recipe."
            ) from error
        exporter.tried.add(backbone)


def _try(trainer: LocalTrainer, name: str, exporter: Exporter) -> None:
    """Export one backbone at its starting weights, and compare its embedding of a picture with PyTorch's."""
    backbone = trainer.extractor.backbones[name]
    side = trainer.pipeline_of(name).transform.preparation.size
    pixels = trunks.probe(side)[None]
    tap = Tap(name, backbone, INPUT, True)
    with backbone.using(np.zeros(backbone.pin.length, np.float32)) as model, torch.no_grad():
        branch = Branch(tap, model).eval()
        graphs = exporter.backbone_graphs(tap, branch, side)
        expected = branch([torch.from_numpy(pixels).to(trainer.extractor.hardware.device)])[0].cpu().numpy()
    session = model_file.session_of(joining.alone(graphs).SerializeToString(), threads=1)
    if not trunks.agrees(session.run(None, {INPUT: pixels})[0][:, :1], expected):
        raise ArithmeticError("onnxruntime differs from PyTorch")
