"""Training only some of a tail's weights, so that a round's change is small enough for a poor link.

Every layer trains the weights from its first few input channels. All labs pick the same ones, so sums stay exact.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_Layer = nn.Conv2d | nn.Linear


class PartiallyTrainable(nn.Module):
    """A frozen layer plus a trained `change`, which counts for as much more as its channels are fewer."""

    def __init__(self, layer: _Layer, channels: int) -> None:
        super().__init__()
        self.layer = layer
        self.gain = layer.weight.shape[1] / channels
        self.change = nn.Parameter(torch.zeros_like(layer.weight[:, :channels]))
        self.merged: nn.Module | None = None
        layer.weight.requires_grad_(False)

    def weight(self) -> Tensor:
        """The layer's weight with the change added."""
        weight = self.layer.weight.clone()
        weight[:, : self.change.shape[1]] += self.gain * self.change
        return weight

    def as_plain_layer(self) -> nn.Module:
        """A copy of the layer with the change added."""
        layer = copy.deepcopy(self.layer)
        layer.weight.data = self.weight().detach()
        return layer

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = (
            self.merged(inputs)
            if self.merged
            else torch.func.functional_call(self.layer, {"weight": self.weight()}, inputs)
        )
        return output


def narrow(tail: nn.Module, example: Tensor, most: int) -> bool:
    """Leave at most `most` weights to train, or return False. `example` is an input for the tail.

    Layers that come after a pooling stay frozen: they hold most of a MobileNet's tail, and training them gains nothing.
    """
    if _trained(tail) <= most:
        return True
    for layer in _after_pooling(tail, example):
        layer.requires_grad_(False)
    layers = {name: m for name, m in tail.named_modules() if isinstance(m, _Layer) and m.weight.requires_grad}
    room = most - _trained(tail) + sum(layer.weight.numel() for layer in layers.values())
    widths = range(1, max((layer.weight.shape[1] for layer in layers.values()), default=0) + 1)
    fitting = [n for n in widths if sum(layer.weight[:, :n].numel() for layer in layers.values()) <= room]
    for name, layer in layers.items():
        if fitting and layer.weight.shape[1] > fitting[-1]:
            tail.set_submodule(name, PartiallyTrainable(layer, fitting[-1]))
    return bool(fitting)


@contextmanager
def merged(network: nn.Module) -> Iterator[None]:
    """Make each narrowed layer a plain one with its present weights, to export it."""
    narrowed = [module for module in network.modules() if isinstance(module, PartiallyTrainable)]
    for module in narrowed:
        module.merged = module.as_plain_layer()
    try:
        yield
    finally:
        for module in narrowed:
            module.merged = None


def merge_for_good(network: nn.Module) -> None:
    """Replace each narrowed layer by a plain one with its present weights."""
    for name, module in list(network.named_modules()):
        if isinstance(module, PartiallyTrainable):
            network.set_submodule(name, module.as_plain_layer())


def _trained(tail: nn.Module) -> int:
    return sum(weight.numel() for weight in tail.parameters() if weight.requires_grad)


def _after_pooling(tail: nn.Module, example: Tensor) -> list[nn.Module]:
    """The convolutions that see a map of one place, even though the tail was given a larger one."""
    found: list[nn.Module] = []

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0].shape[2:] == (1, 1):
            found.append(layer)

    hooks = [layer.register_forward_pre_hook(note) for layer in tail.modules() if isinstance(layer, nn.Conv2d)]
    with torch.no_grad():
        tail(example.repeat(1, 1, 4, 4) if example.ndim == 4 else example)
    for hook in hooks:
        hook.remove()
    return found
