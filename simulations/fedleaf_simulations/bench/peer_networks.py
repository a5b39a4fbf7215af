"""The peers' networks in PyTorch: the recipe's trunks and whole tails, with BatchNorm frozen."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fedleaf_client.models import families, pretrained
from fedleaf_common.config.recipe import MemberRecipe


class PeerNetwork:
    """A backbone in three parts. `shrink` makes a transformer's trunk output smaller before its tail trains on it."""

    def __init__(self, member: MemberRecipe, weights: Path | None) -> None:
        network, _ = pretrained.load(member, weights)
        shrinking = len(families.family_of(network, member).layout(network).at_cut)
        cut = families.cut(network, member)
        layers = list(cut.trunk)
        self._trunk = nn.Sequential(*layers[: len(layers) - shrinking])
        self._mean = 255 * torch.tensor(cut.mean).view(1, 3, 1, 1)
        self._deviation = 255 * torch.tensor(cut.deviation).view(1, 3, 1, 1)
        self._size = member.size
        self.shrink = nn.Sequential(*layers[len(layers) - shrinking :])
        self.tail = cut.tail
        for part in (self._trunk, self.tail):
            part.eval().to(memory_format=torch.channels_last)

    def trunk_output(self, pixels: Tensor) -> Tensor:
        """The trunk's output for pictures of 0 to 255, shaped (photos, side, side, 3)."""
        pictures = pixels.permute(0, 3, 1, 2).float()
        if pictures.shape[-1] != self._size:
            pictures = nn.functional.interpolate(pictures, (self._size, self._size), mode="bilinear")
        output: Tensor = self._trunk((pictures - self._mean) / self._deviation)
        return output


def for_storing(features: Tensor) -> Tensor:
    """Trunk output with the channels of a map last, where they already are in memory."""
    return features.permute(0, 2, 3, 1) if features.ndim == 4 else features


def from_storing(features: Tensor) -> Tensor:
    """The reverse of `for_storing`."""
    return features.permute(0, 3, 1, 2) if features.ndim == 4 else features
