"""The fused ensemble as one ONNX file, checked against PyTorch before it is kept."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis import model_file
from fedleaf_client.diagnosis.metadata import OUTPUTS, PREPARED_INPUT, Metadata
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.ensemble import Ensemble
from fedleaf_client.training import narrowing, pooling
from fedleaf_client.training.answer import Answer
from fedleaf_client.training.graph import Body, Graph
from fedleaf_client.training.views import PLAIN
from fedleaf_common import files
from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError
from fedleaf_common.messages import array_digest

TOLERANCE = 1e-3
_CHECK_PHOTOS = 3
_OPSET = 18


class Exporter:
    """Tracing the backbones is the slow part, so labs that export the same ones share one trace."""

    def __init__(self) -> None:
        self._traced: tuple[object, onnx.ModelProto] | None = None

    def export(self, path: Path, ensemble: Ensemble, graph: Graph, answer: Answer, metadata: Metadata) -> float:
        """Write the model. Returns the largest gap in probability between it and training, on a few photo files."""
        learner, offsets, body = ensemble.learner, ensemble.track.offsets, graph.body
        check = learner.collection.on("train")[:_CHECK_PHOTOS]
        for tap in body.taps:
            tap.backbone.load_offset(offsets[tap.name])
        if prepared := graph.viewers.get(PREPARED_INPUT):
            metadata = metadata.model_copy(update={"preparation": prepared.preparation})
        pixels = [torch.from_numpy(np.stack([graph.viewers[n].pixels(p, PLAIN) for p in check])) for n in body.inputs]
        key = [(*tap, array_digest(offsets[tap.name])) for tap in body.taps], [p.shape[1:] for p in pixels]
        model, expected = self.convert(body, answer, pixels, key, learner.workshop.hardware.device)
        unchecked = path.with_name(f".{path.name}.unchecked")
        files.write_atomically(unchecked, model_file.sealed(model, metadata))
        exported = Model(unchecked)
        gap = float(np.abs(np.stack([exported.probabilities(photo.path) for photo in check]) - expected).max())
        if not gap <= TOLERANCE:
            files.remove(unchecked)
            raise FedleafError(f"The ONNX model differs from PyTorch by {gap:.2g}. Update onnxruntime and run again.")
        files.replace(unchecked, path)
        return gap

    def convert(
        self, body: Body, answer: Answer, pixels: list[Tensor], key: object, device: torch.device
    ) -> tuple[onnx.ModelProto, Floats]:
        """The ONNX graph, and PyTorch's probabilities for `pixels`. `key` names all that decides the body's trace."""
        between = ["embeddings", *(f"signature{number}" for number in range(len(body.taps)))]
        modules = nn.ModuleList([body, answer]).eval().cpu()  # A GPU's float32 differs too much from onnxruntime's.
        try:
            with narrowing.merged(body), pooling.with_cells(body), torch.no_grad():
                values = body(pixels)
                if self._traced is None or self._traced[0] != (key, body.unplaced):
                    self._traced = (key, body.unplaced), _trace(body, pixels, body.inputs, between)
                expected = answer(values)[0].numpy()
                return _join(self._traced[1], _trace(answer, values, between, list(OUTPUTS)), between), expected
        finally:
            modules.to(device)


def _trace(module: nn.Module, example: list[Tensor], inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    count = {0: torch.export.Dim("count")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            (example,),
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=([count] * len(example),),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # The exporter's stack traces hold this machine's paths.
    return model


def _join(body: onnx.ModelProto, head: onnx.ModelProto, between: list[str]) -> onnx.ModelProto:
    head = onnx.compose.add_prefix(head, "head/", rename_outputs=False)
    return onnx.compose.merge_models(body, head, [(name, f"head/{name}") for name in between], producer_name="fedleaf")
