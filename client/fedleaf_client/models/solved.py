"""The model of a solved member: frozen backbones pooled at several depths, then two linear layers that labs solve.

The projection gives the answer. The second layer, `familiarity`, imitates a fixed matrix of each crop on that crop's
photos, and fails to on pictures that are unlike them.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from timm.models import MobileNetV3, VisionTransformer
from torch import Tensor, nn

from fedleaf_client.models import families
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.models.pooling import Pool, Statistics, TokenStatistics
from fedleaf_common.arrays import Floats
from fedleaf_common.classes import names
from fedleaf_common.config.recipe import MemberRecipe

SHARPNESS = 8.0
"""The logit of a class whose anchor the projection gives exactly."""

_DOUBT = 2.0
"""How much a weak best score adds to remoteness. Other crops, shot alike, are often imitated well but score low."""
_HEAD_RIDGE = 0.01
_STATISTICS = 3
_LONGEST = 1.3
"""The length to which an odd picture's features are cut, so that it neither scores high nor sways a fit."""


class SolvedModel(MemberModel):
    """A solved member. Its trunk gives the pooled features, and its tail only standardises them."""

    def __init__(self, networks: Sequence[nn.Module], member: MemberRecipe) -> None:
        pooled = [_PooledStages(network, own) for network, own in zip(networks, member.networks, strict=True)]
        with torch.no_grad():
            widths = [[row.shape[1] for row in one.eval()(torch.zeros(2, 3, one.size, one.size))] for one in pooled]
        trunk = nn.Sequential(_Joined(pooled)).requires_grad_(False)
        tail = nn.Sequential(_Standardise(widths))
        super().__init__(families.Cut(trunk, tail, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)), member.side)
        self.familiarity = nn.Linear(widths[0][-1], names.CROP_WIDTH)
        for weight in self.familiarity.parameters():
            nn.init.zeros_(weight)

    @property
    def standardise(self) -> "_Standardise":
        """Its tail's one layer."""
        (layer,) = self.tail.children()
        assert isinstance(layer, _Standardise)
        return layer


class Remoteness(nn.Module):
    """How far photos lie from those of each of some crops, for a solved member's present weights.

    It is the logarithm of the squared error in imitating the crop's matrix, less a share of the best class's score.
    """

    errors: Tensor
    bias: Tensor
    scores: Tensor
    score_bias: Tensor

    def __init__(self, model: SolvedModel, crops: Sequence[str], head: Floats) -> None:
        """`head` has a row for each class that the model can answer."""
        super().__init__()
        self.standardise = copy.deepcopy(model.standardise).requires_grad_(False)
        imitation = model.familiarity.weight.detach().T
        rows = imitation.new_tensor(head / SHARPNESS)
        projection: Any = model.projection
        self.register_buffer("errors", imitation - crop_matrices(crops, imitation))
        self.register_buffer("bias", model.familiarity.bias.detach().clone())
        self.register_buffer("scores", (rows @ projection.weight.detach()).T.contiguous())
        self.register_buffer("score_bias", rows @ projection.bias.detach())

    def forward(self, features: Tensor) -> Tensor:
        """The remoteness from each crop, shaped (photos, crops), for the trunk's output."""
        errors = self.standardise.deepest(features) @ self.errors + self.bias
        return remoteness_of(errors, self.standardise(features) @ self.scores + self.score_bias).T


def remoteness_of(errors: Tensor, scores: Tensor) -> Tensor:
    """Each photo's remoteness, from its errors of imitation and its classes' scores, both along the last axis."""
    return (errors.square().sum(-1) + 1e-12).log() - _DOUBT * scores.amax(-1)


def crop_matrices(crops: Sequence[str], like: Tensor) -> Tensor:
    """The matrix of each crop, with the shape and the device of `like`."""
    return like.new_tensor(np.array([names.crop_matrix(crop, len(like)) for crop in crops]))


def head_for(anchors: Floats) -> Floats:
    """The rows that read each class's logit from a projection: anchors overlap a little, and these undo that."""
    gram = anchors.T.astype(float) @ anchors + _HEAD_RIDGE * np.eye(anchors.shape[1])
    rows = np.linalg.solve(gram, anchors.T).T
    return np.asarray(SHARPNESS * rows / (rows * anchors).sum(1).mean(), np.float32)


class _PooledStages(nn.Module):
    """One backbone, from pictures of 0 to 1 to the pooled output of several of its stages."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: Any, member: MemberRecipe) -> None:
        super().__init__()
        layout = families.layout_of(network, member)
        layers = [*layout.stem, *layout.stages]
        ends = [len(layout.stem) + count for count in _pooled_after(network, len(layout.stages))]
        self.size = member.size
        self.segments = nn.ModuleList(nn.Sequential(*layers[a:b]) for a, b in itertools.pairwise([0, *ends]))
        is_transformer = isinstance(network, VisionTransformer)
        self.pool: Pool = TokenStatistics(network.num_prefix_tokens) if is_transformer else Statistics()
        self.register_buffer("mean", torch.tensor(network.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor(network.pretrained_cfg["std"]).view(1, 3, 1, 1))

    def forward(self, pictures: Tensor) -> list[Tensor]:
        if pictures.shape[-1] != self.size:
            pictures = nn.functional.interpolate(pictures, (self.size, self.size), mode="bilinear")
        maps = (pictures - self.mean) / self.deviation
        pooled = []
        for segment in self.segments:
            maps = segment(maps)
            pooled.append(self.pool(maps))
        return pooled


def _pooled_after(network: nn.Module, stages: int) -> list[int]:
    """The stages whose output is pooled, counted from 1. MobileNetV3's last is one wide layer, which costs accuracy."""
    if isinstance(network, VisionTransformer):
        return sorted({round(stages * share) for share in (2 / 3, 5 / 6, 1)})
    last = stages - 1 if isinstance(network, MobileNetV3) else stages
    return list(range(min(2, last), last + 1))


class _Joined(nn.Module):
    """Several backbones' pooled features, end to end."""

    def __init__(self, backbones: Sequence[_PooledStages]) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(backbones)

    def forward(self, pictures: Tensor) -> Tensor:
        return torch.cat([pooled for backbone in self.backbones for pooled in backbone(pictures)], 1)


class _Standardise(nn.Module):
    """Each feature less its mean and over its scale, so that a photo's have a length of about 1.

    A backbone counts by its number of features, and each of its stages alike: early ones are narrow, but see colour
    and texture. `widths` has the features of each stage of each backbone.
    """

    shares: Tensor

    def __init__(self, widths: Sequence[Sequence[int]]) -> None:
        super().__init__()
        total = sum(map(sum, widths))
        shares = [torch.full((width,), sum(own) / (total * len(own) * width)) for own in widths for width in own]
        self.register_buffer("shares", torch.cat(shares))
        self._deepest = slice(sum(widths[0][:-1]), sum(widths[0]))
        self.mean = nn.Parameter(torch.zeros(total))
        self.log_scale = nn.Parameter(torch.zeros(total))

    def forward(self, features: Tensor) -> Tensor:
        rows = (features - self.mean) * ((-self.log_scale).exp() * self.shares.sqrt())
        length = (rows.square().sum(1, keepdim=True) + 1e-12).sqrt()
        return rows / (length / _LONGEST).clamp(min=1)

    def deepest(self, features: Tensor) -> Tensor:
        """The features that familiarity is judged on: those of the first backbone's last stage, centred.

        Each of the three statistics has one scale, and no length is cut. Scales for single features, or rows of unit
        length, would hide how far a picture lies from a federation that has only one crop.
        """
        centred = (features - self.mean)[:, self._deepest].chunk(_STATISTICS, 1)
        variances = (2 * self.log_scale[self._deepest]).exp().chunk(_STATISTICS)
        return torch.cat(
            [part / (_STATISTICS * own.sum()).sqrt() for part, own in zip(centred, variances, strict=True)], 1
        )
