"""A trunk as an ONNX graph. One trace serves both the passes over a lab's photos and its exported model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import onnx
import torch
from torch import Tensor, nn

from fedleaf_client.models import tracing
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.models.pooling import Pool

PIXELS = "pixels"
FEATURES = "features"


class TrunkGraph:
    """The trunk of a model, for pictures of one side.

    Its graph gives the trunk's output, and that of each of its `parts`: the largest pieces that give a map and hold no
    pool. An export changes what the pools give, so it takes the parts' output from this graph and traces only the rest.
    `example` holds a tensor like the pixels, and one like each part's output.
    """

    def __init__(self, model: MemberModel, side: int) -> None:
        self._model = model
        pixels = torch.zeros(tracing.EXAMPLE_ROWS, side, side, 3, dtype=torch.uint8, device=model.mean.device)
        pieces = {f"part{place}": piece for place, piece in enumerate(_without_pools(model.trunk))}
        with torch.no_grad(), _recorded(pieces) as calls:
            model.trunk_output(pixels)
        maps = {name: outputs[0] for name, outputs in calls.items() if len(outputs) == 1 and _is_map(outputs[0])}
        self.parts = {name: pieces[name] for name in maps}
        self.example = {name: tensor.to("meta") for name, tensor in ({PIXELS: pixels} | maps).items()}

    def graph(self) -> onnx.GraphProto:
        """The graph from PIXELS to FEATURES and the parts' output, with its weights."""
        module = _WithParts(self._model, self.parts)
        return tracing.graph_of(module, {PIXELS: self.example[PIXELS]}, [FEATURES, *self.parts])


@contextmanager
def giving(outputs: Mapping[nn.Module, Tensor]) -> Iterator[None]:
    """A scope in which each of some modules computes nothing, and gives a ready output."""
    for module, output in outputs.items():
        module.forward = partial(_ready, output)
    try:
        yield
    finally:
        for module in outputs:
            del module.forward


class _WithParts(nn.Module):
    """A model's trunk, which also gives the output of its parts."""

    def __init__(self, model: MemberModel, parts: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.model = model
        self.parts = parts

    def forward(self, pixels: list[Tensor]) -> list[Tensor]:
        with _recorded(self.parts) as calls:
            features = self.model.trunk_output(pixels[0])
        return [features, *(calls[name][0] for name in self.parts)]


def _ready(output: Tensor, *inputs: object, **options: object) -> Tensor:
    return output


def _without_pools(module: nn.Module) -> Iterator[nn.Module]:
    """The largest pieces of a module that have weights, can be called, and hold no pool."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or any(isinstance(inner, Pool) for inner in module.modules()):
        for child in module.children():
            yield from _without_pools(child)
    elif list(module.parameters()):
        yield module


def _is_map(output: object) -> bool:
    """Whether an output has several places or patches, and so comes before any pool."""
    if not isinstance(output, Tensor):
        return False
    return output.shape[2:].numel() > 1 if output.ndim == 4 else output.ndim == 3 and output.shape[1] > 1


@contextmanager
def _recorded(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, list[Tensor]]]:
    """What each module gives in this scope. The outputs are copies, since a later layer may work in place."""
    calls: dict[str, list[Tensor]] = {name: [] for name in modules}

    def record(name: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        calls[name].append(output.clone() if isinstance(output, Tensor) else output)

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield calls
