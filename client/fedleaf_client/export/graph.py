"""An ensemble as PyTorch modules to export: the backbones, which labs may share, and the members' heads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import INPUT, PREPARED_INPUT
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_client.models import pooling
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.training.pipeline import DataPipeline
from fedleaf_common.classes.names import ANCHOR_WIDTH
from fedleaf_common.config.ensemble_spec import OWN
from fedleaf_common.config.preprocessing import LeafCrop
from fedleaf_common.fusion.rules import Fusion, fuse, with_borrowed


class Tap(NamedTuple):
    """A backbone on one input. It gives its projection if `projected`, or else its embedding.

    `own_tail` is the lab's fine-tuned copy, which stands in for the backbone's tail.
    """

    name: str
    backbone: Backbone
    input: str
    projected: bool
    own_tail: nn.Module | None = None

    @property
    def width(self) -> int:
        """The length of its output."""
        return ANCHOR_WIDTH if self.projected else self.backbone.width

    @property
    def signs_by_trunk(self) -> bool:
        """Whether a photo's signature, by which unfamiliar pictures are told, comes from the trunk or the tail.

        A trunk is better: it has not seen the lab's photos, so it treats new ones as it does those.
        """
        return self.backbone.has_trunk_maps


class Branch(nn.Module):
    """A tap's embeddings of a photo, in the rows of `heat_cells.with_cells`, and its signature of the photo.

    A solved member's signature is its trunk's output.
    """

    def __init__(self, tap: Tap, model: MemberModel) -> None:
        super().__init__()
        self.backbone = model
        self.own_tail = tap.own_tail
        self.signs_by_trunk = tap.signs_by_trunk
        self.is_solved = tap.backbone.member.solved

    def forward(self, pixels: list[Tensor]) -> list[Tensor]:
        (photos,) = pixels
        features = self.backbone.trunk_output(photos)
        embed = self.own_tail or self.backbone.embed
        embedding = embed(features).unflatten(0, (photos.shape[0], -1))
        if self.is_solved:
            return [embedding, torch.unflatten(features, 0, (photos.shape[0], -1))[:, 0]]
        return [embedding, pooling.moments(features) if self.signs_by_trunk else embedding[:, 0]]


class Junction(nn.Module):
    """From the branches' outputs to the answer's: their embeddings or projections end to end, then their signatures.

    Taps on the input `unplaced` see another part of the photo than the rest, and so add nothing to the heat map.
    """

    def __init__(self, taps: Sequence[Tap], models: Mapping[str, MemberModel], unplaced: str | None) -> None:
        super().__init__()
        self.is_placed = [tap.input != unplaced for tap in taps]
        self.projections = nn.ModuleList(
            models[tap.name].projection if tap.projected else nn.Identity() for tap in taps
        )

    def forward(self, branches: list[Tensor]) -> list[Tensor]:
        outputs = []
        for embedding, projection, is_placed in zip(branches[::2], self.projections, self.is_placed, strict=True):
            outputs.append(projection(embedding if is_placed else embedding[:, :1].expand_as(embedding)))
        return [torch.cat(outputs, 2), *branches[1::2]]


class MemberHead(nn.Module):
    """A head on its span of the body's output. `spread` puts its classes in the model's columns."""

    spread: Tensor

    def __init__(self, span: slice, head: nn.Module, spread: Tensor) -> None:
        super().__init__()
        self.span = span
        self.head = head
        self.register_buffer("spread", spread)

    def forward(self, values: Tensor) -> Tensor:
        probabilities: Tensor = self.head(values[:, self.span]).softmax(-1) @ self.spread
        return probabilities


class MemberHeads(nn.Module):
    """Each member's probabilities, shaped (members, rows, classes), for `fusion` to join."""

    def __init__(self, members: Sequence[nn.Module], fusion: Fusion) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.fusion = fusion

    def forward(self, values: Tensor) -> Tensor:
        return torch.stack([member(values) for member in self.members])


class OwnRecipe(nn.Module):
    """The lab's own members as one, with the `borrowed` classes from the `common` ones."""

    borrowed: Tensor

    def __init__(self, own: MemberHeads, common: Sequence[nn.Module], borrowed: Tensor) -> None:
        super().__init__()
        self.own = own
        self.common = nn.ModuleList(common)
        self.register_buffer("borrowed", borrowed)

    def forward(self, values: Tensor) -> Tensor:
        own: Tensor = fuse(self.own.fusion, self.own(values), torch)
        if not self.common:
            return own
        return with_borrowed(own, torch.stack([member(values) for member in self.common]), self.borrowed)


class Graph(NamedTuple):
    """A whole ensemble: its taps, and the members on their outputs.

    `transforms` make each input's pixels. For `unplaced`, see `Junction`.
    """

    taps: list[Tap]
    unplaced: str | None
    members: MemberHeads
    transforms: dict[str, ViewTransform]


def graph_of(ensemble: Ensemble, fusion: Fusion) -> Graph:
    """The graph of an ensemble under a fusion.

    A member whose weight is zero is left out, but a solved one keeps its tap, by which familiarity is judged.
    """
    builder = _Builder(ensemble)
    members = builder.fused(ensemble.spec.members, fusion, own=ensemble.spec.common is None)
    for name in ensemble.spec.solved[:1]:
        builder.require_tap(name)
    transforms = builder.transforms
    cropped = len(transforms) > 1 and any(
        isinstance(stage, LeafCrop) for stage in transforms[PREPARED_INPUT].preparation.stages
    )
    return Graph(builder.taps, PREPARED_INPUT if cropped else None, members.eval(), transforms)


class _Builder:
    """A maker of an ensemble's members, which collects the taps and the inputs that they need."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.taps: list[Tap] = []
        self.transforms: dict[str, ViewTransform] = {}
        self._ensemble = ensemble
        self._trainer = ensemble.trainer
        self._columns = ensemble.predictable
        self._anchored_members: dict[tuple[str, bool], MemberHead] = {}

    def fused(self, names: Sequence[str], fusion: Fusion, *, own: bool) -> MemberHeads:
        """The members with a weight in a fusion. `own` says that they are those of the lab's own recipe."""
        used, kept = fusion.without_idle_members()
        return MemberHeads([self._member(names[i], own=own) for i in used], kept)

    def require_tap(self, name: str) -> None:
        """Add a tap on a backbone, unless a member has one."""
        if all(tap.name != name for tap in self.taps):
            self._anchored(name)

    def _member(self, name: str, *, own: bool) -> nn.Module:
        if name == OWN and self._ensemble.own_fusion:
            return self._own_recipe(self._ensemble.own_fusion.fusion)
        if own and self._ensemble.spec.fits_heads:
            return self._fitted(name)
        if (name, own) not in self._anchored_members:
            self._anchored_members[name, own] = self._anchored(name)
        return self._anchored_members[name, own]

    def _own_recipe(self, fusion: Fusion) -> OwnRecipe:
        spec = self._ensemble.spec
        borrowed = self._ensemble.borrowed
        own = self.fused([member.name for member in spec.own_members], fusion, own=True)
        common = [self._member(name, own=False) for name in spec.common_backbones if borrowed.any()]
        return OwnRecipe(own, common, torch.from_numpy(borrowed[self._columns]))

    def _fitted(self, name: str) -> MemberHead:
        fitted = self._ensemble.classifiers[name]
        span = self._tap(fitted.member.backbones, self._trainer.own_pipeline, projected=False, tail=fitted.tail)
        return MemberHead(span, fitted.head, torch.tensor(np.equal.outer(self._trainer.own, self._columns)).float())

    def _anchored(self, name: str) -> MemberHead:
        rows = nn.Linear(ANCHOR_WIDTH, len(self._columns), bias=False)
        rows.weight.data = torch.from_numpy(self._trainer.rows(name, self._ensemble.state.heads)[self._columns])
        span = self._tap([name], self._trainer.pipeline_of(name), projected=True)
        return MemberHead(span, rows, torch.eye(len(self._columns)))

    def _tap(
        self, names: Sequence[str], pipeline: DataPipeline, *, projected: bool, tail: nn.Module | None = None
    ) -> slice:
        """Add a tap on each of some backbones. Returns their span in all the taps' outputs, end to end."""
        trainer = self._trainer
        first = (trainer.common_pipeline or trainer.own_pipeline).transform.preparation
        is_plain = pipeline.transform.preparation == first.model_copy(update={"stages": ()})
        source = INPUT if is_plain else PREPARED_INPUT
        self.transforms[source] = pipeline.transform
        start = sum(tap.width for tap in self.taps)
        self.taps += [Tap(name, trainer.extractor.backbones[name], source, projected, tail) for name in names]
        return slice(start, sum(tap.width for tap in self.taps))
