"""The cells of the heat map: what each part of a picture adds to a network's pooled features."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import HEAT_SIDE
from fedleaf_client.models.pooling import Pool, Statistics, TokenPool, TokenStatistics

CELLS = HEAT_SIDE**2
_PULL = 0.25


@contextmanager
def with_cells(network: nn.Module) -> Iterator[None]:
    """Make each pool give 1 + CELLS rows for a photo: its own, then that one pulled towards each cell in turn."""

    def widen(pool: Pool, inputs: tuple[Tensor], pooled: Tensor) -> Tensor:
        own = pooled[:, None]
        return torch.cat([own, own + _PULL * (_by_cell(pool, inputs[0], pooled) - own)], 1).flatten(0, 1)

    with ExitStack() as hooks:
        for pool in (module for module in network.modules() if isinstance(module, Pool)):
            hooks.enter_context(pool.register_forward_hook(widen))
        yield


def _by_cell(pool: Pool, maps: Tensor, pooled: Tensor) -> Tensor:
    """What a pool would give if the whole picture were like one cell, for each cell along the second axis."""
    if isinstance(pool, Statistics):
        mean, _, maximum = pooled.chunk(3, 1)
        spread = _cell_spread(maps.flatten(2).transpose(1, 2), mean, *maps.shape[2:])
        return torch.cat([spread, maximum[:, None].expand(-1, CELLS, -1)], 2)
    if isinstance(pool, TokenStatistics):
        token, mean, _ = pooled.chunk(3, 1)
        side = round((int(maps.shape[1]) - pool.prefix) ** 0.5)
        spread = _cell_spread(pool.standardised(maps)[:, pool.prefix :], mean, side, side)
        return torch.cat([token[:, None].expand(-1, CELLS, -1), spread], 2)
    if isinstance(pool, TokenPool):
        side = round((int(maps.shape[1]) - pool.prefix) ** 0.5)
        return torch.cat([maps[:, :1].expand(-1, CELLS, -1), _cell_means(maps[:, pool.prefix :], side, side)], 2)
    return _cell_means(maps.flatten(2).transpose(1, 2), *maps.shape[2:])[..., None, None]


def _cell_spread(places: Tensor, mean: Tensor, height: int, width: int) -> Tensor:
    """Each cell's mean, then how far its places lie from the whole picture's `mean`."""
    squares = _cell_means((places - mean[:, None]).square(), height, width)
    return torch.cat([_cell_means(places, height, width), (squares + 1e-8).sqrt()], 2)


def _cell_means(places: Tensor, height: int, width: int) -> Tensor:
    """The mean of the places in each cell. It is two products with fixed matrices: ONNX has no adaptive pooling."""

    def shares(length: int) -> list[list[float]]:
        spans = [range(cell * length // HEAT_SIDE, -(-(cell + 1) * length // HEAT_SIDE)) for cell in range(HEAT_SIDE)]
        return [[(place in span) / len(span) for place in range(length)] for span in spans]

    if height == width == HEAT_SIDE:
        return places
    by_row = places.new_tensor(shares(height)) @ torch.unflatten(places, 1, (height, width)).flatten(2)
    return (places.new_tensor(shares(width)) @ torch.unflatten(by_row, 2, (width, -1))).flatten(1, 2)
