"""The fused ensemble as one ONNX file, checked against PyTorch before it is kept."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import INPUT, KEY, OUTPUT, PREPARED_INPUT, Metadata
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.ensemble import Ensemble
from fedleaf_client.photos.collection import Photo
from fedleaf_client.training.graph import graph_of
from fedleaf_client.training.views import PLAIN
from fedleaf_common import files
from fedleaf_common.errors import FedleafError
from fedleaf_common.messages import array_digest

_TOLERANCE = 1e-3
_EMBEDDINGS = "embeddings"
_OPSET = 18


class Exporter:
    """Tracing the backbones is the slow part, so labs that export the same ones share one trace."""

    def __init__(self) -> None:
        self._traced: tuple[object, onnx.ModelProto] | None = None

    def export(self, path: Path, ensemble: Ensemble, metadata: Metadata, check: Sequence[Photo]) -> float:
        """Write the model. Returns the largest gap in probability between it and training on the `check` photos."""
        learner, offsets = ensemble.learner, ensemble.track.offsets
        body, head = graph_of(ensemble, metadata.fusion)
        for tap in body.taps:
            tap.backbone.load_offset(offsets[tap.name])
        viewer = learner.own_wing.viewer
        metadata = metadata.model_copy(
            update={"preparation": viewer.preparation if PREPARED_INPUT in body.inputs else None}
        )
        viewers = {INPUT: (learner.common_wing or learner.own_wing).viewer, PREPARED_INPUT: viewer}
        pixels = [torch.from_numpy(np.stack([viewers[n].pixels(photo, PLAIN) for photo in check])) for n in body.inputs]
        modules = nn.ModuleList([body, head]).cpu()  # A GPU's float32 would differ from onnxruntime's too much.
        try:
            with torch.no_grad():
                embeddings = body(pixels)
                expected = head(embeddings).numpy()
            key = [(*tap, array_digest(offsets[tap.name])) for tap in body.taps], [p.shape[1:] for p in pixels]
            if self._traced is None or self._traced[0] != key:
                self._traced = key, _trace(body, pixels, body.inputs, _EMBEDDINGS)
            model = _join(self._traced[1], _trace(head, embeddings, [_EMBEDDINGS], OUTPUT))
        finally:
            modules.to(learner.workshop.hardware.device)
        onnx.helper.set_model_props(model, {KEY: metadata.model_dump_json()})
        unchecked = path.with_name(f".{path.name}.unchecked")
        files.write_atomically(unchecked, model.SerializeToString())
        exported = Model(unchecked)
        gap = float(np.abs(np.stack([exported.probabilities(photo.path) for photo in check]) - expected).max())
        if not gap <= _TOLERANCE:
            unchecked.unlink()
            raise FedleafError(f"The ONNX model differs from PyTorch by {gap:.2g}. Update onnxruntime and run again.")
        unchecked.replace(path)
        return gap


def _trace(
    module: nn.Module, example: Tensor | list[Tensor], input_names: list[str], output_name: str
) -> onnx.ModelProto:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    count = {0: torch.export.Dim("count")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            (example,),
            input_names=input_names,
            output_names=[output_name],
            dynamic_shapes=([count] * len(example) if isinstance(example, list) else count,),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # The exporter's stack traces hold this machine's paths.
    return model


def _join(body: onnx.ModelProto, head: onnx.ModelProto) -> onnx.ModelProto:
    head = onnx.compose.add_prefix(head, "head/", rename_outputs=False)
    return onnx.compose.merge_models(body, head, [(_EMBEDDINGS, f"head/{_EMBEDDINGS}")], producer_name="fedleaf")
