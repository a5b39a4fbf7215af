"""One ONNX model from the graphs of its backbones and its head."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import helper

from fedleaf_client.models import tracing
from fedleaf_client.models.trunk_graph import PIXELS


class BackboneGraphs(NamedTuple):
    """A backbone on the model's input of this name. `rest` takes the pixels, and by name the outputs of `trunk`."""

    input: str
    trunk: onnx.GraphProto
    rest: onnx.GraphProto


class _Piece(NamedTuple):
    """A graph within the model. Its values' names get a `prefix`, but for those that `ports` names."""

    graph: onnx.GraphProto
    prefix: str
    ports: Mapping[str, str]

    def name_of(self, value: str) -> str:
        """A value's name in the model. An empty one stands for an input that is left out."""
        return self.ports.get(value, value and self.prefix + value)

    def nodes(self) -> list[onnx.NodeProto]:
        """Its nodes, under the model's names."""
        return [
            onnx.NodeProto(
                name=self.prefix + node.name,
                op_type=node.op_type,
                input=map(self.name_of, node.input),
                output=map(self.name_of, node.output),
                attribute=node.attribute,
            )
            for node in self.graph.node
        ]


def joined(backbones: Sequence[BackboneGraphs], head: onnx.GraphProto) -> onnx.ModelProto:
    """The model in which the backbones' outputs, in order, are the head's inputs."""
    pieces = []
    values = []
    for place, backbone in enumerate(backbones):
        trunk, rest = _pieces_of(backbone, f"backbone{place}/")
        pieces += [trunk, rest]
        values += [rest.name_of(port.name) for port in rest.graph.output]
    ports = {port.name: value for port, value in zip(head.input, values, strict=True)}
    pieces.append(_Piece(head, "head/", ports | {port.name: port.name for port in head.output}))
    return _model_of(pieces, backbones, head.output)


def alone(backbone: BackboneGraphs) -> onnx.ModelProto:
    """The model of one backbone, without a head."""
    outputs = [helper.make_value_info(f"tail/{port.name}", port.type) for port in backbone.rest.output]
    return _model_of(_pieces_of(backbone, ""), [backbone], outputs)


def _pieces_of(backbone: BackboneGraphs, prefix: str) -> tuple[_Piece, _Piece]:
    trunk = _Piece(backbone.trunk, f"{prefix}trunk/", {PIXELS: backbone.input})
    return trunk, _Piece(backbone.rest, f"{prefix}tail/", {p.name: trunk.name_of(p.name) for p in backbone.rest.input})


def _model_of(
    pieces: Sequence[_Piece], backbones: Sequence[BackboneGraphs], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """The model of some pieces, less all that its outputs do not need. The weights are copied once."""
    types = {backbone.input: backbone.rest.input[0].type for backbone in backbones}
    inputs = [helper.make_value_info(name, types[name]) for name in sorted(types)]
    needed = {port.name for port in outputs}
    nodes = []
    for node in reversed([node for piece in pieces for node in piece.nodes()]):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            nodes.append(node)
    model = tracing.model_of(helper.make_graph(nodes[::-1], "fedleaf", inputs, outputs))
    for piece in pieces:
        for weights in piece.graph.initializer:
            if (name := piece.name_of(weights.name)) in needed:
                model.graph.initializer.append(weights)
                model.graph.initializer[-1].name = name
    return model
