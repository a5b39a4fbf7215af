"""The fused ensemble as one ONNX file, checked against PyTorch before it is kept."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from fedleaf_client.diagnosis import model_file
from fedleaf_client.diagnosis.metadata import OUTPUTS, PREPARED_INPUT, Metadata
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.export import heat_cells, tracing
from fedleaf_client.export.graph import Branch, Graph, Junction, Tap
from fedleaf_client.export.outputs import OutputModule
from fedleaf_client.imaging.views import PLAIN
from fedleaf_client.models import partial_layers
from fedleaf_client.training.trainer import Offsets
from fedleaf_common.arrays import Floats, Pixels
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.messages import array_digest
from fedleaf_common.storage import files

TOLERANCE = 1e-3
_CHECK_PHOTOS = 3


class Exporter:
    """The writer of labs' models. Labs that export the same backbones one after another share their graphs."""

    def __init__(self) -> None:
        self._last: dict[object, onnx.ModelProto] = {}

    def export(self, path: Path, ensemble: Ensemble, graph: Graph, answer: OutputModule, metadata: Metadata) -> float:
        """Write the model. Returns the largest gap in probability between it and training, on a few photo files."""
        trainer = ensemble.trainer
        check = trainer.dataset.on("train")[:_CHECK_PHOTOS]
        if prepared := graph.transforms.get(PREPARED_INPUT):
            metadata = metadata.model_copy(update={"preparation": prepared.preparation})
        pixels = {
            name: np.stack([transform.pixels(p, PLAIN) for p in check]) for name, transform in graph.transforms.items()
        }
        model, expected = self.convert(graph, answer, ensemble.state.offsets, pixels, trainer.extractor.hardware.device)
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
        self, graph: Graph, answer: OutputModule, offsets: Offsets, pixels: Mapping[str, Pixels], device: torch.device
    ) -> tuple[onnx.ModelProto, Floats]:
        """The ONNX graph, and PyTorch's probabilities for each input's `pixels`."""
        with ExitStack() as scopes:
            backbones = {tap.name: tap.backbone for tap in graph.taps}
            models = {name: scopes.enter_context(backbone.using(offsets[name])) for name, backbone in backbones.items()}
            branches = [Branch(tap, models[tap.name]) for tap in graph.taps]
            head = nn.Sequential(Junction(graph.taps, models, graph.unplaced), answer)
            modules = nn.ModuleList([*branches, head])
            scopes.callback(modules.to, device)
            modules.eval().cpu()  # A GPU's float32 differs too much from onnxruntime's.
            with partial_layers.merged(modules), heat_cells.with_cells(modules), torch.no_grad():
                parts, values = self._traced_branches(graph.taps, branches, offsets, pixels)
                between = [f"value{place}" for place in range(len(values))]
                return tracing.joined(parts, tracing.traced(head, values, between, OUTPUTS)), head(values)[0].numpy()

    def _traced_branches(
        self, taps: Sequence[Tap], branches: Sequence[Branch], offsets: Offsets, pixels: Mapping[str, Pixels]
    ) -> tuple[list[tuple[str, onnx.ModelProto]], list[torch.Tensor]]:
        """Each branch's graph with the name of its input, and all their outputs for `pixels`."""
        parts = []
        values = []
        graphs: dict[object, onnx.ModelProto] = {}
        for tap, branch in zip(taps, branches, strict=True):
            example = [torch.from_numpy(pixels[tap.input])]
            values += [value.clone() for value in branch(example)]  # A view of another would be traced as that one.
            key = (tap.backbone, tap.own_tail, example[0].shape[1:], array_digest(offsets[tap.name]))
            architecture = f"{tap.backbone.member.digest} {tap.backbone.pin.digest}"
            graphs[key] = self._last.get(key) or tracing.traced_once(
                branch, example, ["pixels"], ["embedding", "signature"], architecture
            )
            parts.append((tap.input, graphs[key]))
        self._last = graphs
        return parts, values
