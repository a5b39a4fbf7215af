"""The heads and fusions of a graph as data, from which modules of the same shape can be built again."""

import torch
from torch import nn

from fedleaf_client.export.graph import MemberHead, MemberHeads, OwnRecipe
from fedleaf_client.training.fitted_head import new_head
from fedleaf_common.config.recipe import Head
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.storage.files import Record


class Single(Record):
    """A `MemberHead`. `layers` are the hidden ones of a fitted head, and None for name anchors."""

    span: tuple[int, int]
    layers: tuple[int, ...] | None
    classes: int
    columns: int


class Fused(Record):
    """A `MemberHeads`."""

    fusion: Fusion
    members: tuple["Single | Own", ...]


class Own(Record):
    """An `OwnRecipe`."""

    own: Fused
    common: tuple[Single, ...]
    columns: int


Fused.model_rebuild()


def describe(members: MemberHeads) -> Fused:
    """The layout of a graph's members."""
    parts = (_describe_own(m) if isinstance(m, OwnRecipe) else _describe_single(m) for m in members.members)
    return Fused(fusion=members.fusion, members=tuple(parts))


def build(layout: Fused, head: Head) -> MemberHeads:
    """The heads of that layout, whose weights are yet to be loaded. `head` is the recipe's."""
    parts = [_build_own(part, head) if isinstance(part, Own) else _build_single(part, head) for part in layout.members]
    return MemberHeads(parts, layout.fusion)


def _describe_own(member: OwnRecipe) -> Own:
    common = tuple(map(_describe_single, member.common))
    return Own(own=describe(member.own), common=common, columns=len(member.borrowed))


def _describe_single(member: nn.Module) -> Single:
    assert isinstance(member, MemberHead)
    widths = [layer.out_features for layer in member.head.modules() if isinstance(layer, nn.Linear)]
    return Single(
        span=(member.span.start, member.span.stop),
        layers=None if isinstance(member.head, nn.Linear) else tuple(widths[:-1]),
        classes=member.spread.shape[0],
        columns=member.spread.shape[1],
    )


def _build_own(layout: Own, head: Head) -> OwnRecipe:
    common = [_build_single(part, head) for part in layout.common]
    return OwnRecipe(build(layout.own, head), common, torch.zeros(layout.columns))


def _build_single(layout: Single, head: Head) -> MemberHead:
    start, stop = layout.span
    module: nn.Module
    if layout.layers is None:
        module = nn.Linear(stop - start, layout.classes, bias=False)
    else:
        module = new_head(stop - start, layout.layers, layout.classes, head)
    return MemberHead(slice(start, stop), module, torch.zeros(layout.classes, layout.columns))
