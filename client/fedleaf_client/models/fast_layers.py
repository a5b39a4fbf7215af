"""Stand-ins for a tail's layers that pass gradients back faster."""

import math
from typing import Any

import torch
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn


def speed_up(tail: nn.Module) -> None:
    """Change how gradients are computed, and neither what the tail gives nor the names of its weights."""
    for name, module in list(tail.named_modules()):
        if type(module) is SqueezeExcite:
            tail.set_submodule(name, _Excite(module))
        elif type(module) is nn.Conv2d and _Depthwise.suits(module):
            tail.set_submodule(name, _Depthwise(module))
        elif getattr(module, "inplace", False):
            module.inplace = False


def place_mean(maps: Tensor) -> Tensor:
    """The mean over a map's places, as a map of one place."""
    mean: Tensor = _PlaceMean.apply(maps) if maps.requires_grad else maps.mean((2, 3), keepdim=True)
    return mean


class _PlaceMean(torch.autograd.Function):
    """The mean over a map's places. PyTorch's own gives a gradient with its channels first, which slows all after."""

    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        context.shape = maps.shape
        return maps.mean((2, 3), keepdim=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        spread = (gradient / math.prod(context.shape[2:])).expand(context.shape)
        return spread.contiguous(memory_format=torch.channels_last)


class _Excite(nn.Module):
    """timm's squeeze-and-excite block, on `place_mean`."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv_reduce = block.conv_reduce
        self.act1 = block.act1
        self.conv_expand = block.conv_expand
        self.gate = block.gate

    def forward(self, maps: Tensor) -> Tensor:
        return torch.mul(maps, self.gate(self.conv_expand(self.act1(self.conv_reduce(place_mean(maps))))))


class _Depthwise(nn.Module):
    """A frozen depthwise convolution. On a CPU, PyTorch's gradient for one takes longer than all the rest of a step."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.bias = convolution.bias
        self.stride = convolution.stride[0]

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        """Whether a layer is frozen and depthwise, with an odd square kernel and the padding that centres it."""
        height, width = layer.kernel_size
        depthwise = layer.groups == layer.in_channels == layer.out_channels > 1
        centred = height == width and width % 2 == 1 and layer.padding == (width // 2, width // 2)
        return depthwise and centred and layer.dilation == (1, 1) and not layer.weight.requires_grad

    def forward(self, maps: Tensor) -> Tensor:
        convolve: Any = _Turned.apply if maps.requires_grad and not self.weight.requires_grad else _convolve
        output: Tensor = convolve(maps, self.weight, self.bias, self.stride)
        return output


class _Turned(torch.autograd.Function):
    """A frozen depthwise convolution, whose gradient is another one, with the kernel turned round."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        context.shape = maps.shape
        context.weight = weight
        context.stride = stride
        return _convolve(maps, weight, bias, stride)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        spaced = gradient.contiguous(memory_format=torch.channels_last)
        if context.stride > 1:
            spaced = gradient.new_zeros([context.shape[i] for i in (0, 2, 3, 1)]).permute(0, 3, 1, 2)
            spaced[:, :, :: context.stride, :: context.stride] = gradient
        return _convolve(spaced, context.weight.flip(2, 3).to(gradient.dtype), None, 1), None, None, None


def _convolve(maps: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    return nn.functional.conv2d(maps, weight, bias, stride, weight.shape[-1] // 2, groups=len(weight))
