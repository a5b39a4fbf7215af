"""Cutting a timm network into a trunk and a tail."""

import itertools
from collections import OrderedDict
from typing import Any

import torch
from timm.models import (
    VGG,
    ConvNeXt,
    DenseNet,
    EfficientNet,
    InceptionV3,
    MobileNetV3,
    ResNet,
    VisionTransformer,
    Xception,
)
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fedleaf_client.models import fast_layers
from fedleaf_client.models.ecnn import Ecnn
from fedleaf_client.models.pooling import Pool, TokenPool
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.errors import FedleafError


def cut(network: Any, member: MemberRecipe) -> tuple[nn.Sequential, nn.Sequential]:
    """The trunk, from a normalised picture, and the tail, up to the embedding. Changes `network`.

    With no tail stages, the trunk is the whole network, and with `whole` the tail is.
    """
    pretrained = not isinstance(network, Ecnn)
    if pretrained:
        _fold_batch_norms(network)
    stem, stages, end = _parts(network, member)
    if member.tail_stages > len(stages):
        raise FedleafError(f"{member.backbone} has {len(stages)} stages. Set its tail_stages to that or less.")
    first = len(stages) - member.tail_stages
    trunk = nn.Sequential(*stem, *stages[:first])
    if not member.tail_stages:
        return trunk.extend(nn.Sequential(*end)).requires_grad_(False), nn.Sequential()
    if member.whole:
        return nn.Sequential(), nn.Sequential(*stem, *stages, *end)
    if isinstance(network, VisionTransformer):
        trunk.append(_MergePatches(network.num_prefix_tokens, network.patch_embed.grid_size))
    late = OrderedDict((f"stage{i + 1}", stage) for i, stage in enumerate(stages) if i >= first)
    tail = nn.Sequential(OrderedDict(**late, end=nn.Sequential(*end)))
    trunk.requires_grad_(False)
    for module in tail.modules() if pretrained else ():
        # A depthwise kernel holds about 2% of a tail's weights, and its gradient takes half of a CPU step.
        depthwise = isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1
        if depthwise or isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    if pretrained:
        fast_layers.speed_up(tail)
    return trunk, tail


def _parts(net: Any, member: MemberRecipe) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
    kind = type(net)
    pool: list[nn.Module] = [Pool(), nn.Flatten()]
    if kind is MobileNetV3:
        end = [Pool(), net.conv_head, net.norm_head, net.act2, nn.Flatten()]
        return [net.conv_stem, net.bn1], list(net.blocks), end
    if kind is EfficientNet:
        return [net.conv_stem, net.bn1], list(net.blocks), [net.conv_head, net.bn2, *pool]
    if kind is ResNet:
        stages = [net.layer1, net.layer2, net.layer3, net.layer4]
        return [net.conv1, net.bn1, net.act1, net.maxpool], stages, pool
    if kind is ConvNeXt:
        net.head.global_pool = Pool()
        return [net.stem], list(net.stages), [net.norm_pre, net.head]
    if kind is VisionTransformer and net.cls_token is not None and not net.no_embed_class:
        return [_Tokens(net), net.norm_pre], list(net.blocks), [net.norm, TokenPool(net.num_prefix_tokens)]
    if kind is Ecnn:
        return [net.standardise], list(net.blocks), pool
    if kind is InceptionV3:
        stem = [module for name, module in net.named_children() if name.startswith(("Conv2d", "Pool"))]
        return stem, [module for name, module in net.named_children() if name.startswith("Mixed")], pool
    if kind is Xception:
        last = nn.Sequential(net.conv3, net.bn3, net.act3, net.conv4, net.bn4, net.act4)
        blocks = [module for name, module in net.named_children() if name.startswith("block")]
        return [net.conv1, net.bn1, net.act1, net.conv2, net.bn2, net.act2], [*blocks, last], pool
    if kind is DenseNet:
        names, modules = zip(*net.features.named_children(), strict=True)
        first = names.index("denseblock1")
        blocks = [nn.Sequential(*modules[i : i + 2]) for i in range(first, len(modules), 2)]
        return list(modules[:first]), blocks, pool
    if kind is VGG:
        ends = [i + 1 for i, module in enumerate(net.features) if isinstance(module, nn.MaxPool2d)]
        return [], [net.features[a:b] for a, b in itertools.pairwise([0, *ends])], pool
    raise FedleafError(
        f"fedleaf cannot cut {member.backbone} into a trunk and a tail. "
        "Choose a MobileNetV3, EfficientNet, ResNet, ConvNeXt, DenseNet, InceptionV3, Xception, VGG or plain ViT."
    )


def _fold_batch_norms(network: nn.Module) -> None:
    """Freeze BatchNorm by merging each into the convolution declared just before it.

    That is faster, leaves no statistics to average, and trains better than a frozen BatchNorm with a live scale.
    The bias that the merge adds stays frozen.
    """
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))


class _Tokens(nn.Module):
    """A transformer's patches, after its class token, with their positions added."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.patches, self.first, self.positions = network.patch_embed, network.cls_token, network.pos_embed

    def forward(self, pictures: Tensor) -> Tensor:
        tokens = torch.cat([self.first.expand(pictures.shape[0], -1, -1), self.patches(pictures)], 1)
        return torch.add(tokens, self.positions)


class _MergePatches(nn.Module):
    """Average each 2 by 2 patches, which makes the tail and the cache four times cheaper."""

    def __init__(self, prefix: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.prefix, self.grid = prefix, grid

    def forward(self, tokens: Tensor) -> Tensor:
        patches = torch.unflatten(tokens[:, self.prefix :].transpose(1, 2), 2, self.grid)
        merged = nn.functional.avg_pool2d(patches, 2, ceil_mode=True).flatten(2).transpose(1, 2)
        return torch.cat([tokens[:, : self.prefix], merged], 1)
