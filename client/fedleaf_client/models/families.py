"""The families of networks that fedleaf knows, and how each is cut into a trunk and a tail."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from fedleaf_client.models.registry import RegisteredNetwork
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.errors import FedleafError


@dataclass(frozen=True)
class Layout:
    """A network's layers in order, up to one vector for each photo. `at_cut` is put between a trunk and its tail."""

    stem: Sequence[nn.Module]
    stages: Sequence[nn.Module]
    end: Sequence[nn.Module]
    at_cut: Sequence[nn.Module] = ()


@dataclass(frozen=True)
class Family:
    """All that fedleaf knows of one class of networks.

    `covers` tells which networks of the class have this layout. A `streamlined` network has its BatchNorm folded away,
    its depthwise kernels frozen and its slow layers replaced, which suits only pretrained networks that we have tried.
    """

    title: str
    layout: Callable[[Any], Layout]
    covers: Callable[[Any], bool] = lambda network: True
    streamlined: bool = True


@dataclass(frozen=True)
class Cut:
    """A network in two: the frozen trunk, from a picture normalised by `mean` and `deviation`, and the tail."""

    trunk: nn.Sequential
    tail: nn.Sequential
    mean: Sequence[float]
    deviation: Sequence[float]


def _pooled() -> list[nn.Module]:
    return [Pool(), nn.Flatten()]


def _children(network: nn.Module, *prefixes: str) -> list[nn.Module]:
    return [module for name, module in network.named_children() if name.startswith(prefixes)]


def _mobilenet(net: Any) -> Layout:
    return Layout([net.conv_stem, net.bn1], net.blocks, [Pool(), net.conv_head, net.norm_head, net.act2, nn.Flatten()])


def _efficientnet(net: Any) -> Layout:
    return Layout([net.conv_stem, net.bn1], net.blocks, [net.conv_head, net.bn2, *_pooled()])


def _resnet(net: Any) -> Layout:
    return Layout([net.conv1, net.bn1, net.act1, net.maxpool], _children(net, "layer"), _pooled())


def _convnext(net: Any) -> Layout:
    net.head.global_pool = Pool()
    return Layout([net.stem], net.stages, [net.norm_pre, net.head])


def _densenet(net: Any) -> Layout:
    names, modules = zip(*net.features.named_children(), strict=True)
    first = names.index("denseblock1")
    return Layout(
        modules[:first], [nn.Sequential(*modules[i : i + 2]) for i in range(first, len(modules), 2)], _pooled()
    )


def _inception(net: Any) -> Layout:
    return Layout(_children(net, "Conv2d", "Pool"), _children(net, "Mixed"), _pooled())


def _xception(net: Any) -> Layout:
    stem = [net.conv1, net.bn1, net.act1, net.conv2, net.bn2, net.act2]
    last = nn.Sequential(net.conv3, net.bn3, net.act3, net.conv4, net.bn4, net.act4)
    return Layout(stem, [*_children(net, "block"), last], _pooled())


def _vgg(net: Any) -> Layout:
    ends = [i + 1 for i, module in enumerate(net.features) if isinstance(module, nn.MaxPool2d)]
    return Layout([], [net.features[start:end] for start, end in itertools.pairwise([0, *ends])], _pooled())


def _transformer(net: Any) -> Layout:
    end = [net.norm, TokenPool(net.num_prefix_tokens)]
    merge = _MergePatches(net.num_prefix_tokens, net.patch_embed.grid_size)
    return Layout([_Tokens(net), net.norm_pre], net.blocks, end, at_cut=[merge])


def _is_plain_transformer(net: Any) -> bool:
    return net.cls_token is not None and not net.no_embed_class


def _ecnn(net: Any) -> Layout:
    return Layout([net.standardise], net.blocks, _pooled())


def _registered(net: Any) -> Layout:
    return Layout([net.stem], net.stages, [net.end, _RequireMap(net.name), *_pooled()])


FAMILIES: dict[type[nn.Module], Family] = {
    MobileNetV3: Family("MobileNetV3", _mobilenet),
    EfficientNet: Family("EfficientNet", _efficientnet),
    ResNet: Family("ResNet", _resnet),
    ConvNeXt: Family("ConvNeXt", _convnext),
    DenseNet: Family("DenseNet", _densenet),
    InceptionV3: Family("InceptionV3", _inception),
    Xception: Family("Xception", _xception),
    VGG: Family("VGG", _vgg),
    VisionTransformer: Family("plain ViT", _transformer, covers=_is_plain_transformer),
    Ecnn: Family("ECNN", _ecnn, streamlined=False),
    RegisteredNetwork: Family("your own (register_backbone)", _registered, streamlined=False),
}
"""The networks that can be cut, by their class."""

_UNCUT = Family("uncut", lambda net: Layout([_LastMap(net)], [], _pooled()), streamlined=False)


def family_of(network: nn.Module, member: MemberRecipe) -> Family:
    """The family in which a network can serve as this member. Raises FedleafError if there is none."""
    family = FAMILIES.get(type(network))
    if family and family.covers(network):
        stages = len(family.layout(network).stages)
        if member.tail_stages > stages:
            raise FedleafError(f"{member.backbone} has {stages} stages. Set its tail_stages to that or less.")
        return family
    others = f"of these families: {', '.join(family.title for family in FAMILIES.values())}"
    if member.solved:
        raise FedleafError(f"fedleaf cannot pool the stages of {member.backbone} to solve it. Choose one {others}.")
    if not hasattr(network, "forward_intermediates"):
        raise FedleafError(f"fedleaf cannot read the features of {member.backbone}. Choose one {others}.")
    if member.tail_stages:
        raise FedleafError(
            f"fedleaf cannot cut {member.backbone} into a trunk and a tail. "
            f"Give this member `frozen = true`, or choose one {others}."
        )
    return _UNCUT


def layout_of(network: Any, member: MemberRecipe) -> Layout:
    """The layers of a member's network, which is changed."""
    family = family_of(network, member)
    if family.streamlined:
        _fold_batch_norms(network)
    return family.layout(network)


def cut(network: Any, member: MemberRecipe) -> Cut:
    """The trunk and the tail of a member, made of the layers of `network`, which is changed.

    With no tail stages the trunk is the whole network, and with `whole` the tail is.
    """
    family = family_of(network, member)
    layout = layout_of(network, member)
    layers = [*layout.stem, *layout.stages, *layout.end]
    if not member.tail_stages:
        trunk = nn.Sequential(*layers)
        tail = nn.Sequential()
    elif member.whole:
        trunk = nn.Sequential()
        tail = nn.Sequential(*layers)
    else:
        stages = list(layout.stages)
        first = len(stages) - member.tail_stages
        trunk = nn.Sequential(*layout.stem, *stages[:first], *layout.at_cut)
        late = OrderedDict((f"stage{i + 1}", stages[i]) for i in range(first, len(stages)))
        tail = nn.Sequential(OrderedDict(**late, end=nn.Sequential(*layout.end)))
        if family.streamlined:
            _freeze_slow_layers(tail)
            fast_layers.speed_up(tail)
    return Cut(trunk.requires_grad_(False), tail, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])


def _freeze_slow_layers(tail: nn.Module) -> None:
    """Freeze BatchNorm, and depthwise kernels: they hold 2% of a tail's weights, and take half of a step on a CPU."""
    for module in tail.modules():
        depthwise = isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1
        if depthwise or isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)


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
        self.patches = network.patch_embed
        self.first = network.cls_token
        self.positions = network.pos_embed

    def forward(self, pictures: Tensor) -> Tensor:
        tokens = torch.cat([self.first.expand(pictures.shape[0], -1, -1), self.patches(pictures)], 1)
        return torch.add(tokens, self.positions)


class _MergePatches(nn.Module):
    """The mean of each 2 by 2 patches, which makes the tail and the cache four times cheaper."""

    def __init__(self, prefix: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.prefix = prefix
        self.grid = grid

    def forward(self, tokens: Tensor) -> Tensor:
        patches = torch.unflatten(tokens[:, self.prefix :].transpose(1, 2), 2, self.grid)
        merged = nn.functional.avg_pool2d(patches, 2, ceil_mode=True).flatten(2).transpose(1, 2)
        return torch.cat([tokens[:, : self.prefix], merged], 1)


class _LastMap(nn.Module):
    """The last feature map of any timm network that has `forward_intermediates`, with its channels first."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.with_final_norm = not type(network).__name__.startswith("Hiera")  # Those refuse to apply theirs.

    def forward(self, pictures: Tensor) -> Tensor:
        maps: list[Tensor] = self.network.forward_intermediates(
            pictures, indices=1, norm=self.with_final_norm, output_fmt="NCHW", intermediates_only=True
        )
        return maps[-1]


class _RequireMap(nn.Module):
    """A check that a user's network ends in a feature map."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, maps: Tensor) -> Tensor:
        if maps.ndim != 4:
            raise FedleafError(
                f"{self.name} must end in a map shaped (photos, channels, height, width), but gives "
                f"{tuple(maps.shape)}. Leave out its pooling and its classifier."
            )
        return maps
