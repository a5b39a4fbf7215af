"""Where a network's feature map becomes one vector."""

import torch
from torch import Tensor, nn

from fedleaf_client.models.fast_layers import place_mean


class Pool(nn.Module):
    """The mean over a convolutional map's places, as a map of one place."""

    def forward(self, maps: Tensor) -> Tensor:
        return place_mean(maps)


class TokenPool(Pool):
    """A transformer's class token, and the mean of its patches."""

    def __init__(self, prefix: int) -> None:
        super().__init__()
        self.prefix = prefix

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps[:, 0], maps[:, self.prefix :].mean(1)], 1)


class Statistics(Pool):
    """Each channel's mean, deviation and maximum over a convolutional map's places."""

    def forward(self, maps: Tensor) -> Tensor:
        places = maps.float().flatten(2)
        mean = places.mean(2)
        return torch.cat([mean, _deviation((places - mean[..., None]).square().mean(2)), places.amax(2)], 1)


class TokenStatistics(Pool):
    """A transformer's class token, and its patches' mean and deviation, after each token is standardised."""

    def __init__(self, prefix: int) -> None:
        super().__init__()
        self.prefix = prefix

    def standardised(self, tokens: Tensor) -> Tensor:
        """Tokens with a mean of 0 and a deviation of 1 over their channels. A few would otherwise outweigh the rest."""
        return nn.functional.layer_norm(tokens.float(), (int(tokens.shape[-1]),))

    def forward(self, maps: Tensor) -> Tensor:
        tokens = self.standardised(maps)
        patches = tokens[:, self.prefix :]
        mean = patches.mean(1)
        return torch.cat([tokens[:, 0], mean, _deviation((patches - mean[:, None]).square().mean(1))], 1)


def moments(features: Tensor) -> Tensor:
    """Each channel's mean and deviation over a map's places, or over a transformer's patches."""
    places = features.flatten(2).transpose(1, 2) if features.ndim == 4 else features[:, 1:]
    mean = places.mean(1)
    return torch.cat([mean, _deviation((places - mean[:, None]).square().mean(1))], 1)


def _deviation(variance: Tensor) -> Tensor:
    return (variance + 1e-8).sqrt()
