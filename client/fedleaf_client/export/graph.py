"""An ensemble as PyTorch modules to export: the backbones, which labs may share, and the members' heads."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import INPUT, PREPARED_INPUT
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_client.models import pooling
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.training.pipeline import DataPipeline
from fedleaf_common.classes.names import ANCHOR_WIDTH
from fedleaf_common.config.ensemble_spec import OWN
from fedleaf_common.config.preprocessing import LeafCrop
from fedleaf_common.config.recipe import ECNN
from fedleaf_common.fusion.rules import Fusion, fuse, with_borrowed


class Tap(NamedTuple):
    """A backbone on one input. It gives its projection, or its embedding, by the lab's own `tail` if there is one."""

    name: str
    backbone: Backbone
    input: str
    projected: bool
    tail: nn.Module | None = None

    @property
    def used_tail(self) -> nn.Module:
        return self.tail or self.backbone.tail

    @property
    def signs_by_trunk(self) -> bool:
        """A trunk has not seen the lab's photos, so it treats new ones as it does those. Some backbones have none."""
        member = self.backbone.member
        return member.tail_stages > 0 and member.backbone != ECNN and not member.whole


class Branch(nn.Module):
    """A tap's embeddings of a photo, in the rows of `pooling.with_cells`, and its signature of the photo."""

    def __init__(self, tap: Tap) -> None:
        super().__init__()
        self.tap = tap
        self.backbone = tap.backbone
        self.own_tail = tap.tail

    def forward(self, pixels: list[Tensor]) -> list[Tensor]:
        (photos,) = pixels
        features = self.backbone.features(photos)
        embedding = self.tap.used_tail(features).unflatten(0, (photos.shape[0], -1))
        return [embedding, pooling.moments(features) if self.tap.signs_by_trunk else embedding[:, 0]]


class Junction(nn.Module):
    """From the branches' outputs to the answer's: their embeddings or projections end to end, then their signatures.

    Taps on the input `unplaced` see another part of the photo than the rest, and so add nothing to the heat map.
    """

    def __init__(self, taps: Sequence[Tap], unplaced: str | None) -> None:
        super().__init__()
        self.is_placed = [tap.input != unplaced for tap in taps]
        self.projections = nn.ModuleList(tap.backbone.projection if tap.projected else nn.Identity() for tap in taps)

    def forward(self, branches: list[Tensor]) -> list[Tensor]:
        outputs = []
        for embedding, projection, is_placed in zip(branches[::2], self.projections, self.is_placed, strict=True):
            outputs.append(projection(embedding if is_placed else embedding[:, :1].expand_as(embedding)))
        return [torch.cat(outputs, 2), *branches[1::2]]


class Member(nn.Module):
    """A head on its span of the body's output. `spread` puts its classes in the model's columns."""

    spread: Tensor

    def __init__(self, span: slice, head: nn.Module, spread: Tensor) -> None:
        super().__init__()
        self.span, self.head = span, head
        self.register_buffer("spread", spread)

    def forward(self, values: Tensor) -> Tensor:
        probabilities: Tensor = self.head(values[:, self.span]).softmax(-1) @ self.spread
        return probabilities


class Members(nn.Module):
    """Each member's probabilities, shaped (members, rows, classes), for `fusion` to join."""

    def __init__(self, members: Sequence[nn.Module], fusion: Fusion) -> None:
        super().__init__()
        self.members, self.fusion = nn.ModuleList(members), fusion

    def forward(self, values: Tensor) -> Tensor:
        return torch.stack([member(values) for member in self.members])


class _OwnRecipe(nn.Module):
    """The lab's own members as one, with the `borrowed` classes from the `common` ones."""

    borrowed: Tensor

    def __init__(self, own: Members, common: Sequence[nn.Module], borrowed: Tensor) -> None:
        super().__init__()
        self.own, self.common = own, nn.ModuleList(common)
        self.register_buffer("borrowed", borrowed)

    def forward(self, values: Tensor) -> Tensor:
        own: Tensor = fuse(self.own.fusion, self.own(values), torch)
        if not self.common:
            return own
        return with_borrowed(own, torch.stack([member(values) for member in self.common]), self.borrowed)


class Graph(NamedTuple):
    """`transforms` make each input's pixels. For `unplaced`, see `Junction`."""

    taps: list[Tap]
    unplaced: str | None
    members: Members
    transforms: dict[str, ViewTransform]


def graph_of(ensemble: Ensemble, fusion: Fusion) -> Graph:
    """A member whose weight is zero is left out."""
    trainer, spec, columns = ensemble.trainer, ensemble.spec, ensemble.predictable
    plain = (trainer.common_pipeline or trainer.own_pipeline).transform.preparation.model_copy(update={"stages": ()})
    taps: list[Tap] = []
    transforms: dict[str, ViewTransform] = {}

    def tap(names: Sequence[str], pipeline: DataPipeline, *, projected: bool, tail: nn.Module | None = None) -> slice:
        start, source = _width(taps), INPUT if pipeline.transform.preparation == plain else PREPARED_INPUT
        transforms[source] = pipeline.transform
        taps.extend(Tap(name, trainer.extractor.backbones[name], source, projected, tail) for name in names)
        return slice(start, _width(taps))

    @cache
    def member(name: str, *, own: bool) -> nn.Module:
        if name == OWN and ensemble.own_fusion:
            answer = fused([m.name for m in spec.own_members], ensemble.own_fusion.fusion, own=True)
            common = [member(backbone, own=False) for backbone in spec.common_backbones if ensemble.borrowed.any()]
            return _OwnRecipe(answer, common, torch.from_numpy(ensemble.borrowed[columns]))
        if own and spec.fits_heads:
            classifier = ensemble.classifiers[name]
            span = tap(classifier.member.backbones, trainer.own_pipeline, projected=False, tail=classifier.tail)
            return Member(span, classifier.head, torch.tensor(np.equal.outer(trainer.own, columns)).float())
        rows = nn.Linear(ANCHOR_WIDTH, len(columns), bias=False)
        rows.weight.data = torch.from_numpy(ensemble.state.heads.get(name, trainer.anchors)[columns])
        return Member(tap([name], trainer.pipeline_of(name), projected=True), rows, torch.eye(len(columns)))

    def fused(names: Sequence[str], rule: Fusion, *, own: bool) -> Members:
        used = [i for i, weight in enumerate(rule.weights) if weight or not any(rule.weights)]
        lists = {field: values for field, values in rule if isinstance(values, tuple) and values}
        kept = rule.model_copy(update={field: tuple(values[i] for i in used) for field, values in lists.items()})
        return Members([member(names[i], own=own) for i in used], kept)

    members = fused(spec.members, fusion, own=spec.common is None)
    cropped = len(transforms) > 1 and any(
        isinstance(s, LeafCrop) for s in transforms[PREPARED_INPUT].preparation.stages
    )
    return Graph(taps, PREPARED_INPUT if cropped else None, members.eval(), transforms)


def _width(taps: Sequence[Tap]) -> int:
    return sum(ANCHOR_WIDTH if tap.projected else tap.backbone.projection.in_features for tap in taps)
