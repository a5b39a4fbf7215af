"""Where a network's feature map becomes one vector, and what each part of the picture adds to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import HEAT_SIDE
from fedleaf_client.models.fast_layers import place_mean

CELLS = HEAT_SIDE**2
_PULL = 0.25


class Pool(nn.Module):
    """The mean over a convolutional map's places, as a map of one place."""

    def forward(self, maps: Tensor) -> Tensor:
        return place_mean(maps)

    def by_cell(self, maps: Tensor) -> Tensor:
        """What `forward` would give if the whole picture were like one cell, for each cell along the second axis."""
        return _cell_means(maps.flatten(2).transpose(1, 2), *maps.shape[2:])[..., None, None]


class TokenPool(Pool):
    """A transformer's class token, and the mean of its patches."""

    def __init__(self, prefix: int) -> None:
        super().__init__()
        self.prefix = prefix

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps[:, 0], maps[:, self.prefix :].mean(1)], 1)

    def by_cell(self, maps: Tensor) -> Tensor:
        side = round((maps.shape[1] - self.prefix) ** 0.5)
        return torch.cat([maps[:, :1].expand(-1, CELLS, -1), _cell_means(maps[:, self.prefix :], side, side)], 2)


@contextmanager
def with_cells(network: nn.Module) -> Iterator[None]:
    """Make each pool give 1 + CELLS rows for a photo: its own, then that one pulled towards each cell in turn."""

    def widen(pool: Pool, inputs: tuple[Tensor], pooled: Tensor) -> Tensor:
        own = pooled[:, None]
        return torch.cat([own, own + _PULL * (pool.by_cell(inputs[0]) - own)], 1).flatten(0, 1)

    with ExitStack() as hooks:
        for pool in (module for module in network.modules() if isinstance(module, Pool)):
            hooks.enter_context(pool.register_forward_hook(widen))
        yield


def moments(features: Tensor) -> Tensor:
    """Each channel's mean and deviation over a map's places, or over a transformer's patches."""
    places = features.flatten(2).transpose(1, 2) if features.ndim == 4 else features[:, 1:]
    mean = places.mean(1)
    return torch.cat([mean, ((places - mean[:, None]).square().mean(1) + 1e-8).sqrt()], 1)


def _cell_means(places: Tensor, height: int, width: int) -> Tensor:
    """As a product with a fixed matrix, since ONNX has no adaptive pooling."""

    def shares(length: int) -> list[list[float]]:
        spans = [range(cell * length // HEAT_SIDE, -(-(cell + 1) * length // HEAT_SIDE)) for cell in range(HEAT_SIDE)]
        return [[(place in span) / len(span) for place in range(length)] for span in spans]

    matrix = [[a * b for a in down for b in across] for down in shares(height) for across in shares(width)]
    return places if height == width == HEAT_SIDE else places.new_tensor(matrix) @ places
