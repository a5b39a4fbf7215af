"""From PyTorch modules to one ONNX graph."""

import logging
import warnings
from collections.abc import Sequence

import onnx
import onnxscript.optimizer
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

_OPSET = 18
_structures: dict[str, onnx.ModelProto] = {}
"""Traced graphs without their weights, by the architecture that they came from. Each takes under a megabyte."""


def traced(module: nn.Module, example: list[Tensor], inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
    """The graph of a module that takes a list of tensors, each with any number of rows."""
    return _optimised(_trace(module, example, inputs, outputs))


def traced_once(
    module: nn.Module, example: list[Tensor], inputs: Sequence[str], outputs: Sequence[str], architecture: str
) -> onnx.ModelProto:
    """The graph that `traced` gives. Tracing is slow, so modules of one `architecture` share it but for the weights."""
    weights = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    key = ascii((architecture, repr(module), [tensor.shape[1:] for tensor in example], inputs, outputs))
    if key not in _structures:
        structure = _trace(module, example, inputs, outputs)
        for stored in structure.graph.initializer:
            if stored.name in weights:
                stored.ClearField("raw_data")
        _structures[key] = onnx.load_from_string(structure.SerializeToString())  # Only a copy frees that memory.
    model = onnx.ModelProto()
    model.CopyFrom(_structures[key])
    for stored in model.graph.initializer:
        if stored.name in weights:
            stored.CopyFrom(numpy_helper.from_array(weights[stored.name].detach().contiguous().numpy(), stored.name))
    return _optimised(model)


def joined(parts: Sequence[tuple[str, onnx.ModelProto]], head: onnx.ModelProto) -> onnx.ModelProto:
    """One graph in which the parts' outputs, in order, are the head's inputs. Each part comes with its input's name."""
    inputs: dict[str, onnx.ValueInfoProto] = {}
    nodes: list[onnx.NodeProto] = []
    head = onnx.compose.add_prefix(head, "head/", rename_outputs=False)
    head_inputs = iter(head.graph.input)
    graphs = [onnx.compose.add_prefix_graph(part.graph, f"backbone{i}/") for i, (_, part) in enumerate(parts)]
    for (name, _), graph in zip(parts, graphs, strict=True):
        inputs[name] = helper.make_value_info(name, graph.input[0].type)
        nodes += [helper.make_node("Identity", [name], [graph.input[0].name]), *graph.node]
        nodes += [helper.make_node("Identity", [port.name], [next(head_inputs).name]) for port in graph.output]
    graphs.append(head.graph)
    whole = helper.make_graph(
        [*nodes, *head.graph.node],
        "fedleaf",
        [inputs[name] for name in sorted(inputs)],
        head.graph.output,
        [weights for graph in graphs for weights in graph.initializer],
        value_info=[value for graph in graphs for value in graph.value_info],
    )
    return helper.make_model(
        whole, producer_name="fedleaf", ir_version=head.ir_version, opset_imports=head.opset_import
    )


def _trace(module: nn.Module, example: list[Tensor], inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    count = {0: torch.export.Dim("count")}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (example,),
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=([count] * len(example),),
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return _without_notes(program.model_proto)


def _optimised(model: onnx.ModelProto) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"):
        return _without_notes(onnxscript.optimizer.optimize(model))


def _without_notes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A graph less the exporter's notes, which hold stack traces with this machine's paths."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    return model
