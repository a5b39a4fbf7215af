"""The fused ensemble as one ONNX file, checked against PyTorch before it is kept."""

import hashlib
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import INPUT, KEY, OUTPUT, Metadata
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.photos.collection import Photo
from fedleaf_client.photos.decode import to_input
from fedleaf_client.training.learner import Heads, Offsets
from fedleaf_client.training.workshop import Workshop
from fedleaf_common import files
from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion import Fusion, fuse

_TOLERANCE = 1e-3
_EMBEDDINGS = "embeddings"
_OPSET = 18


class Exporter:
    """Tracing the backbones is the slow part, so labs that export the same ones share one trace."""

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._traced: tuple[object, onnx.ModelProto] | None = None

    def export(self, path: Path, offsets: Offsets, heads: Heads, metadata: Metadata, check: Sequence[Photo]) -> float:
        """Write the model. Returns the largest gap in probability between ONNX and PyTorch on the `check` photos."""
        weights = metadata.fusion.weights
        names = [name for name, weight in zip(offsets, weights, strict=True) if weight or not any(weights)]
        for name in names:
            self._workshop.backbones[name].load_offset(offsets[name])
        body = _Body([self._workshop.backbones[name] for name in names]).eval()
        fusion = _only(metadata.fusion, [list(offsets).index(name) for name in names])
        head = _Head(np.stack([heads[name] for name in names]), fusion).eval()
        pixels = torch.from_numpy(np.stack([to_input(photo.open(metadata.size), metadata.size) for photo in check]))
        body.cpu()  # A GPU's faster float32 arithmetic would differ from onnxruntime's by more than the tolerance.
        try:
            with torch.no_grad():
                embeddings = body(pixels)
                expected = head(embeddings).numpy()
            key = [(name, hashlib.sha256(offsets[name].data).digest()) for name in names]
            if self._traced is None or self._traced[0] != key:
                self._traced = key, _trace(body, pixels, INPUT, _EMBEDDINGS)
        finally:
            body.to(self._workshop.hardware.device)
        model = _join(self._traced[1], _trace(head, embeddings, _EMBEDDINGS, OUTPUT))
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


class _Body(nn.Module):
    def __init__(self, backbones: Sequence[nn.Module]) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(backbones)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.stack([backbone(pixels) for backbone in self.backbones], 1)


class _Head(nn.Module):
    columns: Tensor

    def __init__(self, heads: Floats, fusion: Fusion) -> None:
        super().__init__()
        self.register_buffer("columns", torch.from_numpy(heads).transpose(1, 2).contiguous())
        self.fusion = fusion

    def forward(self, embeddings: Tensor) -> Tensor:
        return fuse(self.fusion, (embeddings.transpose(0, 1) @ self.columns).softmax(-1), torch)


def _only(fusion: Fusion, members: Sequence[int]) -> Fusion:
    lists = {field: values for field, values in fusion if isinstance(values, tuple) and values}
    return fusion.model_copy(update={field: tuple(values[i] for i in members) for field, values in lists.items()})


def _trace(module: nn.Module, example: Tensor, input_name: str, output_name: str) -> onnx.ModelProto:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[input_name],
            output_names=[output_name],
            dynamic_shapes=({0: torch.export.Dim("count")},),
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
