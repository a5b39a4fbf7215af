"""A model with 8-bit weights, kept only if it does as well on the user's own photos."""

import logging
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from fedleaf_client.diagnosis import assessment, model_file, origin
from fedleaf_client.diagnosis.model import Model
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.reports.evaluation import Assessment
from fedleaf_common.reports.wording import percent
from fedleaf_common.storage import files

_MIN_WEIGHTS = 50_000
"""Smaller layers, such as the first and the depthwise ones, save little and suffer most."""
_MAX_LOSS = 0.01


def shrink(model: Model, photos: Path, out: Path, progress: Progress) -> tuple[Assessment, Assessment]:
    """Write the model with 8-bit weights, unless that costs a point of accuracy.

    Returns the figures before and after, on the same photos.
    """
    if out.exists():
        raise FedleafError(f"{out} already exists. Give another --out.")
    if model.metadata.int8:
        raise FedleafError(f"{model.path} already has 8-bit weights.")
    sample = assessment.sample(model, photos, progress)
    before = assessment.score(model, sample, progress)
    data = quantised(model)
    with TemporaryDirectory() as scratch:
        (trial := Path(scratch, out.name)).write_bytes(data)
        after = assessment.score(Model(trial), sample, progress)
    if round(before.accuracy - after.accuracy, 9) >= _MAX_LOSS:
        raise FedleafError(
            f"With 8-bit weights, accuracy on these {after.photos} photos falls from {percent(before.accuracy)} to "
            f"{percent(after.accuracy)}. Keep the full model, or check again on more photos."
        )
    files.write_atomically(out, data)
    if sample.run:
        origin.remember(out, sample.run)
    return before, after


def quantised(model: Model) -> bytes:
    """Weights are rounded with a scale for each output channel. Most are widened again as the model loads."""
    proto = _with_integer_products(model.path)
    graph = proto.graph
    stored = {weights.name: weights for weights in proto.graph.initializer}
    axes = {node.input[1]: axis for node in graph.node if (axis := _output_axis(node)) is not None}
    for name, axis in axes.items():
        if name in stored and (weights := numpy_helper.to_array(stored[name])).size >= _MIN_WEIGHTS:
            others = tuple(other for other in range(weights.ndim) if other != axis)
            scale = np.maximum(np.abs(weights).max(others, keepdims=True), np.float32(1e-12)) / np.float32(127)
            stored[name].CopyFrom(numpy_helper.from_array(np.rint(weights / scale).astype(np.int8), f"{name}/int8"))
            graph.initializer.append(numpy_helper.from_array(scale, f"{name}/scale"))
            graph.node.insert(0, helper.make_node("Mul", [f"{name}/float", f"{name}/scale"], [name]))
            graph.node.insert(
                0, helper.make_node("Cast", [f"{name}/int8"], [f"{name}/float"], to=onnx.TensorProto.FLOAT)
            )
    return model_file.sealed(proto, model.metadata.model_copy(update={"int8": True}))


def _with_integer_products(path: Path) -> onnx.ModelProto:
    """A transformer's large products, which take most of the time, also run in 8 bits."""
    graph = onnx.load(path).graph
    large = {weights.name for weights in graph.initializer if math.prod(weights.dims) >= _MIN_WEIGHTS}
    nodes = [
        n.name for n in graph.node if n.op_type == "MatMul" and n.input[1] in large and not n.name.startswith("head/")
    ]
    if not nodes:
        return onnx.load(path)
    with TemporaryDirectory() as scratch:
        logging.disable(logging.WARNING)
        try:
            # Seven bits, since x86 CPUs without VNNI overflow on eight.
            quantize_dynamic(
                onnx.load(path),
                Path(scratch, "model.onnx"),
                ["MatMul"],
                per_channel=True,
                reduce_range=True,
                nodes_to_quantize=nodes,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(Path(scratch, "model.onnx"))


def _output_axis(node: onnx.NodeProto) -> int | None:
    transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return {"Conv": 0, "MatMul": 1, "Gemm": 0 if transposed else 1}.get(node.op_type)
