"""The fused ensemble as one ONNX file, checked against what training computed before it is kept."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedleaf_client.data.dataset import Photo
from fedleaf_client.diagnosis import model_file
from fedleaf_client.diagnosis.metadata import OUTPUT, OUTPUTS, PREPARED_INPUT, Metadata
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.export import heat_cells, joining
from fedleaf_client.export.graph import Branch, Graph, Junction, Tap
from fedleaf_client.export.outputs import OutputModule
from fedleaf_client.imaging.views import View
from fedleaf_client.models import partial_layers, tracing
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.models.trunk_graph import TrunkGraph, giving
from fedleaf_client.training import trunks
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_client.training.trainer import Offsets
from fedleaf_common.arrays import Floats, Pixels
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

_TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2}
"""The gap in probability that rounding may leave, by the device that training ran its trunks on."""
_CHECK_PHOTOS = 2


class _Modules(NamedTuple):
    """A graph's modules: a branch for each tap, and the head on all their outputs."""

    branches: list[Branch]
    head: nn.Module

    def probabilities(self, pixels: Sequence[Tensor], features: Sequence[Tensor] = ()) -> Floats:
        """PyTorch's probabilities for each branch's pixels, or for its trunk's output if `features` gives that.

        They do not depend on the heat map's cells, so each cell is given the whole photo's embedding.
        """
        values = []
        for place, branch in enumerate(self.branches):
            with giving({branch.backbone.trunk: features[place]} if features else {}):
                embedding, signature = branch([pixels[place]])
            values += [embedding.expand(-1, 1 + heat_cells.CELLS, -1), signature]
        return np.asarray(self.head(values)[0].numpy())


class Exporter:
    """The writer of a run's models. They share the graphs of their trunks. `tried` have passed the trial export."""

    def __init__(self) -> None:
        self._trunks: dict[tuple[Backbone, int], tuple[TrunkGraph, onnx.GraphProto]] = {}
        self.tried: set[Backbone] = set()

    def export(self, path: Path, ensemble: Ensemble, graph: Graph, answer: OutputModule, metadata: Metadata) -> float:
        """Write the model. Returns the largest gap in probability between it and training, on a few photo files."""
        trainer = ensemble.trainer
        check = [*trainer.dataset.on("test"), *trainer.dataset.on("train")][:_CHECK_PHOTOS]
        sides = {name: transform.preparation.size for name, transform in graph.transforms.items()}
        features = [_features(trainer.extractor, graph, tap, check) for tap in graph.taps]
        device = trainer.extractor.hardware.device
        with _modules_of(graph, answer, ensemble.state.offsets, device) as modules:
            model = self._joined(graph.taps, modules, sides)
            blank = [torch.zeros(len(check), sides[tap.input], sides[tap.input], 3) for tap in graph.taps]
            expected = modules.probabilities(blank, features)
        unchecked = path.with_name(f".{path.name}.unchecked")
        files.write_atomically(unchecked, *_sealed(model, graph, metadata))
        exported = Model(unchecked)
        gap = float(np.abs(np.stack([exported.probabilities(photo.path) for photo in check]) - expected).max())
        if not gap <= _TOLERANCES[device.type]:
            files.remove(unchecked)
            raise _differs(gap)
        files.replace(unchecked, path)
        return gap

    def export_without_photos(
        self, path: Path, graph: Graph, answer: OutputModule, offsets: Offsets, metadata: Metadata, device: torch.device
    ) -> None:
        """Write a model that belongs to no lab. It is checked against PyTorch on a picture of noise."""
        pixels = {name: trunks.probe(transform.preparation.size)[None] for name, transform in graph.transforms.items()}
        model, expected = self.convert(graph, answer, offsets, pixels, device)
        parts = _sealed(model, graph, metadata)
        gap = float(np.abs(model_file.session_of(parts[0]).run([OUTPUT], pixels)[0] - expected).max())
        if not gap <= _TOLERANCES["cpu"]:
            raise _differs(gap)
        files.write_atomically(path, *parts)

    def convert(
        self, graph: Graph, answer: OutputModule, offsets: Offsets, pixels: Mapping[str, Pixels], device: torch.device
    ) -> tuple[onnx.ModelProto, Floats]:
        """The ONNX graph, and PyTorch's probabilities for each input's `pixels`, which may be any pictures."""
        sides = {name: pictures.shape[1] for name, pictures in pixels.items()}
        with _modules_of(graph, answer, offsets, device) as modules:
            model = self._joined(graph.taps, modules, sides)
            return model, modules.probabilities([torch.from_numpy(pixels[tap.input]) for tap in graph.taps])

    def backbone_graphs(self, tap: Tap, branch: Branch, side: int) -> joining.BackboneGraphs:
        """The graphs of a tap, with the present weights of its `branch`."""
        if (tap.backbone, side) not in self._trunks:
            trunk = TrunkGraph(branch.backbone, side)
            self._trunks[tap.backbone, side] = trunk, trunk.graph() if trunk.parts else onnx.GraphProto()
        trunk, trunk_graph = self._trunks[tap.backbone, side]
        with partial_layers.merged(branch), heat_cells.with_cells(branch):
            rest = tracing.graph_of(_AfterParts(branch, trunk.parts), trunk.example, ["embedding", "signature"])
        return joining.BackboneGraphs(tap.input, trunk_graph, rest)

    def _joined(self, taps: Sequence[Tap], modules: _Modules, sides: Mapping[str, int]) -> onnx.ModelProto:
        backbones = [
            self.backbone_graphs(tap, branch, sides[tap.input])
            for tap, branch in zip(taps, modules.branches, strict=True)
        ]
        ports = [port for backbone in backbones for port in backbone.rest.output]
        example = {f"value{place}": tracing.example_for(port) for place, port in enumerate(ports)}
        return joining.joined(backbones, tracing.graph_of(modules.head, example, OUTPUTS, resizable=True))


class _AfterParts(nn.Module):
    """A branch that is given the output of its trunk's parts, after the pixels."""

    def __init__(self, branch: Branch, parts: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.branch = branch
        self.parts = list(parts.values())

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        pixels, *maps = inputs
        with giving({part: output.clone() for part, output in zip(self.parts, maps, strict=True)}):
            outputs: list[Tensor] = self.branch([pixels])
        return outputs


@contextmanager
def _modules_of(graph: Graph, answer: OutputModule, offsets: Offsets, device: torch.device) -> Iterator[_Modules]:
    """A graph's modules at some offsets, without gradients. They are on the CPU meanwhile, and then on `device`."""
    with ExitStack() as scopes:
        backbones = {tap.name: tap.backbone for tap in graph.taps}
        models = {name: scopes.enter_context(backbone.using(offsets[name])) for name, backbone in backbones.items()}
        branches = [Branch(tap, models[tap.name]) for tap in graph.taps]
        head = nn.Sequential(Junction(graph.taps, models, graph.unplaced), answer)
        everything = nn.ModuleList([*branches, head])
        scopes.callback(everything.to, device)
        everything.eval().cpu()
        with torch.no_grad():
            yield _Modules(branches, head)


def _sealed(model: onnx.ModelProto, graph: Graph, metadata: Metadata) -> tuple[bytes, bytes]:
    """A model file's content. Its metadata says how to make the input "prepared", if the graph has that."""
    if prepared := graph.transforms.get(PREPARED_INPUT):
        metadata = metadata.model_copy(update={"preparation": prepared.preparation})
    return model_file.sealed_parts(model, metadata)


def _differs(gap: float) -> FedleafError:
    return FedleafError(f"The ONNX model differs from PyTorch by {gap:.2g}. Update onnxruntime and run again.")


def _features(extractor: FeatureExtractor, graph: Graph, tap: Tap, photos: Sequence[Photo]) -> Tensor:
    """The trunk output by which training scored some photos."""
    return extractor.features(
        tap.name, [View(graph.transforms[tap.input], photo, exact=True) for photo in photos]
    ).cpu()
