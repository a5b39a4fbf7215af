"""From PyTorch modules to ONNX graphs.

Tracing takes seconds, so a trace holds no weights: all modules of one structure share it, in this process and, through
the user's cache folder, in later ones.
"""

import gc
import hashlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.models.provenance import code_digest
from fedleaf_common import fusion
from fedleaf_common.storage.disk_cache import DiskCache

LIBRARIES = ("torch", "timm", "onnx", "onnx-ir", "onnxscript")
EXAMPLE_ROWS = 2
"""The rows of an example. With one, a trace would take no other number."""

_OPSET = 18
_IR_VERSION = 10
_WEIGHTS = "weights/"
_CACHE_BYTES = 50 * 10**6
_KNOWN_PACKAGES = {"torch", "timm", "fedleaf_client"}
_NO_STRUCTURE = {*vars(nn.Module()), "is_usable", "in_features", "out_features"} - {"training"}
"""The attributes of modules that no trace depends on. A linear layer takes its sizes from its weights."""
_ADDRESS = " at 0x"
_traces: dict[str, onnx.GraphProto] = {}


def graph_of(
    module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str], *, resizable: bool = False
) -> onnx.GraphProto:
    """The graph of a module, with its present weights, which may be on any device.

    The module takes the tensors of `example` as a list, each with any number of rows. With `resizable`, modules whose
    weights differ in shape also share a trace, which is slower to make.
    """
    weights = {_WEIGHTS + name: weight.detach() for name, weight in _weights_of(module).items()}
    shapes = [[min(size, 2) for size in weight.shape] if resizable else weight.shape for weight in weights.values()]
    inputs = [(name, tensor.shape[1:], tensor.dtype) for name, tensor in example.items()]
    structure = ascii((_structure_of(module), list(weights), shapes, inputs, outputs, resizable))
    for variant in itertools.count():  # A module's code may fix a size that was left open.
        key = f"{structure} {variant}"
        if key not in _traces:
            _traces[key] = _recalled(key) or _kept(key, _trace(module, example, outputs, resizable=resizable))
        if (sizes := _open_sizes(_traces[key], weights)) is not None:
            break
    return _with_weights(_traces[key], weights, sizes or {})


def model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    """A model that holds a copy of a graph."""
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, producer_name="fedleaf", ir_version=_IR_VERSION, opset_imports=opsets)


def example_for(port: onnx.ValueInfoProto) -> Tensor:
    """A tensor like those that a graph gives at one of its outputs of float32."""
    return torch.empty(EXAMPLE_ROWS, *(axis.dim_value for axis in port.type.tensor_type.shape.dim[1:]))


class _WeightsAsInputs(nn.Module):
    """A module that is given its weights with each call."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = list(_weights_of(module))
        self.unregistered = (module,)

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> object:
        by_name = dict(zip(self.names, weights, strict=True))
        return torch.func.functional_call(self.unregistered[0], by_name, (inputs,), tie_weights=False)


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Each layer's weights, once for the layer: PyTorch cannot put back a weight that it replaced under two names."""
    weights: dict[str, Tensor] = {}
    for prefix, layer in module.named_modules():
        weights.update(layer.named_parameters(prefix, recurse=False, remove_duplicate=False))
        weights.update(layer.named_buffers(prefix, recurse=False, remove_duplicate=False))
    return weights


def _trace(
    module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str], *, resizable: bool
) -> onnx.GraphProto:
    """The graph of a module, with its weights among its inputs.

    PyTorch's TorchScript exporter is ten times as fast as its successor, which serves where that one fails or is gone.
    """
    with suppress(Exception):
        return _by_torchscript(module, example, outputs)
    return _by_torch_export(module, example, outputs, resizable=resizable)


def _by_torchscript(module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str]) -> onnx.GraphProto:
    weights = _weights_of(module)
    device = next(iter(weights.values())).device
    inputs = [torch.zeros(tensor.shape, dtype=tensor.dtype, device=device) for tensor in example.values()]
    file: Any = io.BytesIO()
    with _quietly(), _without_graph_dumps(), torch.no_grad():
        results = module(inputs)
        torch.onnx.export(
            module,
            (inputs,),
            file,
            input_names=list(example),
            output_names=list(outputs),
            dynamic_axes={name: {0: "count"} for name in (*example, *outputs)},
            opset_version=_OPSET,
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.PRESERVE,
        )
    graph = onnx.load_from_string(file.getvalue()).graph
    stored = module.state_dict(keep_vars=True)
    first_names = {id(weight): _WEIGHTS + name for name, weight in weights.items()}
    renamed = {name: first_names[id(weight)] for name, weight in stored.items()}
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for ports, tensors in (
        (graph.input, dict(zip(example, inputs, strict=True))),
        (graph.output, dict(zip(outputs, results, strict=True))),
    ):
        del ports[:]
        ports.extend(_port(name, tensor, ["count", *tensor.shape[1:]]) for name, tensor in tensors.items())
    graph.input.extend(_port(_WEIGHTS + name, weight, weight.shape) for name, weight in weights.items())
    return graph


def _port(name: str, like: Tensor, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=like.dtype).numpy().dtype)
    return helper.make_tensor_value_info(name, kind, list(shape))


def _by_torch_export(
    module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str], *, resizable: bool
) -> onnx.GraphProto:
    import onnxscript.optimizer  # Only a first run needs it.

    weights = _weights_of(module)
    rows = {0: torch.export.Dim("count")}
    sizes = [dict.fromkeys(range(w.ndim), torch.export.Dim.AUTO) if resizable else None for w in weights.values()]
    with _quietly(), _out_of_place(module), torch.no_grad():
        program = torch.onnx.export(
            _WeightsAsInputs(module).eval(),
            ([_blank(tensor) for tensor in example.values()], [_blank(weight) for weight in weights.values()]),
            input_names=[*example, *(_WEIGHTS + name for name in weights)],
            output_names=outputs,
            dynamic_shapes=([rows] * len(example), sizes),
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        onnxscript.optimizer.optimize(program.model)
        graph: onnx.GraphProto = program.model_proto.graph
    ranges = program.exported_program.range_constraints if program.exported_program else {}
    fixed = {str(size): int(span.lower) for size, span in ranges.items() if span.lower == span.upper}
    _fix_sizes([*graph.input, *graph.output], fixed)
    graph.ClearField("value_info")
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # The exporter's notes hold stack traces with this machine's paths.
    return graph


def _blank(tensor: Tensor) -> Tensor:
    """A tensor of the same shape and type on the CPU. Tracing reads no values, but would take two views for one."""
    return torch.empty(tensor.shape, dtype=tensor.dtype)


@contextmanager
def _quietly() -> Iterator[None]:
    """A scope without the exporter's chatter, and without garbage collection, which would take much of its time."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def _without_graph_dumps() -> Iterator[None]:
    """A scope in which the TorchScript exporter fails silently. No option stops it writing the graph to stdout."""
    native: Any = torch._C
    log = native._jit_onnx_log
    native._jit_onnx_log = lambda *parts: None
    try:
        yield
    finally:
        native._jit_onnx_log = log


@contextmanager
def _out_of_place(module: nn.Module) -> Iterator[None]:
    """A scope in which no activation works in place. Rewriting those that do would take a third of the time."""
    layers: list[Any] = [layer for layer in module.modules() if getattr(layer, "inplace", False) is True]
    for layer in layers:
        layer.inplace = False
    try:
        yield
    finally:
        for layer in layers:
            layer.inplace = True


def _open_sizes(trace: onnx.GraphProto, weights: Mapping[str, Tensor]) -> dict[str, int] | None:
    """The value of each size that a trace leaves open in its weights, or None if these weights do not fit it."""
    sizes: dict[str, int] = {}
    for port in trace.input:
        if port.name in weights:
            for axis, size in zip(port.type.tensor_type.shape.dim, weights[port.name].shape, strict=True):
                if size != (sizes.setdefault(axis.dim_param, size) if axis.dim_param else axis.dim_value):
                    return None
    return sizes


def _with_weights(trace: onnx.GraphProto, weights: Mapping[str, Tensor], sizes: Mapping[str, int]) -> onnx.GraphProto:
    """A copy of a trace that holds the weights it uses. Any that it transposes are stored so, for quantisers."""
    graph = onnx.GraphProto(name="fedleaf", output=trace.output, initializer=trace.initializer)
    graph.input.extend(port for port in trace.input if port.name not in weights)
    values = dict(weights)
    for node in trace.node:
        if node.op_type == "Transpose" and node.input[0] in values and node.attribute:
            values[node.output[0]] = values[node.input[0]].permute(*node.attribute[0].ints)
        else:
            graph.node.append(node)
    for name in dict.fromkeys(name for node in graph.node for name in node.input if name in values):
        graph.initializer.append(numpy_helper.from_array(values[name].contiguous().cpu().numpy(), name))
    _fix_sizes(graph.output, sizes)
    return graph


def _fix_sizes(ports: Iterable[onnx.ValueInfoProto], sizes: Mapping[str, int]) -> None:
    """Put values in place of some sizes' names."""
    for axis in (axis for port in ports for axis in port.type.tensor_type.shape.dim):
        if axis.dim_param in sizes:
            axis.dim_value = sizes[axis.dim_param]


def _structure_of(value: object) -> object:
    """All that a module's trace depends on beside its code and its weights: its parts' classes and settings."""
    match value:
        case nn.Module():
            kind = type(value)
            is_known = kind.__module__.partition(".")[0] in _KNOWN_PACKAGES
            settings = {name: setting for name, setting in vars(value).items() if name not in _NO_STRUCTURE}
            name = repr(kind) if is_known else f"{kind}{_ADDRESS}{id(kind):x}"
            return name, _structure_of(settings), _structure_of(value._modules)
        case Tensor():
            return value.shape, hashlib.sha256(value.detach().cpu().numpy().tobytes()).hexdigest()
        case dict():
            return [(key, _structure_of(part)) for key, part in value.items()]
        case list() | tuple():
            return [_structure_of(part) for part in value]
        case _:
            return repr(value)


def _recalled(key: str) -> onnx.GraphProto | None:
    """The trace that an earlier process kept."""
    name = _stored_name(key)
    data = _disk(cache_folder()).get([name]).get(name)
    return onnx.GraphProto.FromString(data) if data else None


def _kept(key: str, trace: onnx.GraphProto) -> onnx.GraphProto:
    """Keep a trace for later processes, unless it is of a user's own code, which may change under its name."""
    if _ADDRESS not in key:
        _disk(cache_folder()).put({_stored_name(key): trace.SerializeToString()})
    return trace


def _stored_name(key: str) -> str:
    return hashlib.sha256(f"{_traced_code()} {key}".encode()).hexdigest()


@cache
def _traced_code() -> str:
    return code_digest(["models", "export", "training", Path(fusion.__file__).parent], LIBRARIES)


@cache
def _disk(folder: Path) -> DiskCache:
    return DiskCache(folder / "graphs" / "graphs.sqlite", _CACHE_BYTES)
