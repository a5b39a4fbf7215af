"""The convolutional part of ECNN (doi:10.3390/math10040580), as we read the paper. It has no pretrained weights."""

import numpy as np
import torch
from torch import Tensor, nn


class Ecnn(nn.Module):
    """Three blocks of convolutions. Their BatchNorm has no running statistics until a lab fine-tunes its own copy."""

    def __init__(self) -> None:
        super().__init__()
        self.pretrained_cfg = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
        self.standardise = _Standardise()
        self.blocks = nn.Sequential(
            nn.Sequential(*_normalised(nn.Conv2d(3, 32, 5, padding=2, bias=False)), nn.MaxPool2d(3)),
            nn.Sequential(*_separable(32, 64), *_separable(64, 64), nn.MaxPool2d(3)),
            nn.Sequential(*_separable(64, 128), *_separable(128, 128), nn.MaxPool2d(3)),
        )
        rng = np.random.RandomState(0)  # Every lab must start alike, and NumPy never changes this generator.
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                drawn = rng.uniform(-1, 1, module.weight.shape) / module.weight[0].numel() ** 0.5
                module.weight.data = torch.from_numpy(drawn).float()


class _Standardise(nn.Module):
    """Each channel of each picture, brought to a mean of 0 and a deviation of 1."""

    def forward(self, pictures: Tensor) -> Tensor:
        centred = pictures - pictures.mean((2, 3), keepdim=True)
        return centred / (centred.square().mean((2, 3), keepdim=True).sqrt() + 1e-6)


def _separable(inputs: int, outputs: int) -> list[nn.Module]:
    depthwise = nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs, bias=False)
    return [depthwise, *_normalised(nn.Conv2d(inputs, outputs, 1, bias=False))]


def _normalised(convolution: nn.Conv2d) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels, track_running_stats=False), nn.ReLU(inplace=True)]
