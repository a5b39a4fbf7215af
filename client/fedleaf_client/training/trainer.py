"""The loop that trains backbones, and the one that scores them: for every recipe, federated or alone."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from statistics import fmean
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.digests import shuffled_order
from fedleaf_client.imaging.views import View
from fedleaf_client.models import solved
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.models.partial_layers import PartiallyTrainable
from fedleaf_client.training.batches import round_batches
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_client.training.hooks import LocalRound, TrainingHook
from fedleaf_client.training.pipeline import DataPipeline, pipeline_for, require_private_stages
from fedleaf_client.training.solved_start import solve_projection
from fedleaf_client.training.solver import Solver
from fedleaf_common import schedule
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names
from fedleaf_common.seeds import derive_seed

Offsets = Mapping[str, Floats]
"""Per backbone, its trained weights less the starting ones, in one flat vector."""
Heads = dict[str, Floats]
"""Per backbone, a row of ANCHOR_WIDTH numbers for each of the lab's classes. Where one is absent, the anchors serve."""

_MAX_HEAD_SAMPLES = 6000
_MAX_VALIDATION = 1000  # Scored every round, so bounded like the steps.
_STAND_INS = 100


class RoundResult(NamedTuple):
    """What a round of training gives: each backbone's change, the mean loss, and the lab's heads after it."""

    changes: dict[str, Floats]
    loss: float | None
    heads: Heads


class LocalTrainer:
    """One lab's training and scoring, of the backbones that a call's `offsets` name.

    A lab's logits are dot products with its classes' name anchors, or with the rows of a head that it keeps.
    `own` lists the classes of which it has training photos.
    """

    def __init__(
        self,
        dataset: Dataset,
        extractor: FeatureExtractor,
        seed_name: str | None = None,
        hook: TrainingHook | None = None,
    ) -> None:
        """`seed_name` stands in for the lab's name in seeds, so that a folder trains alike under any name."""
        self.dataset = dataset
        self.extractor = extractor
        self.hook = hook
        self._seed_name = seed_name or dataset.name
        photos = dataset.on("train")
        self.own = sorted({photo.label for photo in photos})
        distinct = {photo.original: photo for photo in dataset.on("validation")}
        self.validation = [distinct[digest] for digest in sorted(distinct)[:_MAX_VALIDATION]]
        self.stand_ins = [] if extractor.plan.epsilon else photos[:_STAND_INS]
        self.anchors = names.anchors([leaf_class.key for leaf_class in dataset.classes])
        spec = extractor.spec
        seed = extractor.plan.seed
        if extractor.plan.epsilon:
            require_private_stages(spec.own, dataset.name)
        self.own_pipeline = pipeline_for(spec.own, spec.own_backbones, photos, seed)
        self.common_pipeline = pipeline_for(spec.common, spec.common_backbones, photos, seed) if spec.common else None

    def leave_unscored(self, digests: Set[str]) -> None:
        """Take some photos out of the validation photos, and of the training photos that stand in if there are none."""
        self.validation = [photo for photo in self.validation if photo.digest not in digests] or self.validation
        self.stand_ins = [photo for photo in self.stand_ins if photo.digest not in digests]

    def train(
        self,
        offsets: Offsets,
        round_number: int,
        heads: Heads,
        *,
        alone: bool = False,
        shares: Mapping[str, float] = MappingProxyType({}),
    ) -> RoundResult:
        """Run a round from `offsets` and `heads`, which are left as they are.

        `shares` has the lab's share in the mean of each solved member. It is 1 where none is given.
        """
        hook = None if alone else self.hook
        changes = {}
        new_heads = dict(heads)
        losses = []
        for name, offset in offsets.items():
            backbone = self.extractor.backbones[name]
            if backbone.member.solved:
                changes[name], loss = self.solver(name, heads).round(offset, round_number, shares.get(name, 1))
                losses.append(loss)
                continue
            head = self.head(name, heads).requires_grad_(name in heads)
            with backbone.using(offset) as model:
                if round_number <= backbone.member.solved_rounds and not offset[backbone.pin.tail].any():
                    views = self.plain_views(name, self.dataset.on("train"))
                    losses.append(solve_projection(self.extractor, name, model, views, head.detach()))
                else:
                    losses.append(self._train_member(name, model, head, round_number, hook))
                changes[name] = backbone.change()
            if name in heads:
                new_heads[name] = head.detach().cpu().numpy()
        return RoundResult(changes, fmean(losses) if losses else None, new_heads)

    def solver(self, name: str, heads: Heads) -> Solver:
        """The solver of a solved member."""
        transform = self.pipeline_of(name).transform
        photos = self.dataset.on("train")
        anchors = heads.get(name, self.anchors)
        return Solver(self.extractor, name, transform, self.dataset, photos, self.validation, anchors)

    def rows(self, name: str, heads: Heads) -> Floats:
        """The rows whose products with a backbone's projection are the logits of the lab's classes."""
        anchors = heads.get(name, self.anchors)
        return solved.head_for(anchors) if self.extractor.backbones[name].member.solved else anchors

    def has_learned(self, offsets: Offsets) -> bool:
        """Whether any round has changed some weights. A solved member has its moments before that."""
        backbones = self.extractor.backbones
        return any(
            offset[span].any() for name, offset in offsets.items() for span in backbones[name].pin.parts.values()
        )

    def logits(self, offsets: Offsets, heads: Heads, photos: Sequence[Photo], *, exact: bool = False) -> Floats:
        """The logits of photos, shaped (members, photos, all of the lab's classes)."""
        logits = np.zeros((len(offsets), len(photos), len(self.anchors)), np.float32)
        if photos:
            for row, (name, offset) in zip(logits, offsets.items(), strict=True):
                row[:] = self.projected(name, offset, photos, exact=exact) @ self.rows(name, heads).T
        return logits

    def projected(self, name: str, offset: Floats, photos: Sequence[Photo], *, exact: bool) -> Floats:
        """One backbone's output before the head, shaped (photos, ANCHOR_WIDTH)."""
        return self.extractor.projected(name, offset, self.plain_views(name, photos, exact=exact))

    def plain_views(self, name: str, photos: Sequence[Photo], *, exact: bool = False) -> list[View]:
        """Photos as a backbone sees them without augmentation."""
        return [View(self.pipeline_of(name).transform, photo, exact=exact) for photo in photos]

    def pipeline_of(self, backbone: str) -> DataPipeline:
        """The pipeline that trains a backbone, and shows it photos for its name anchors."""
        if self.common_pipeline and backbone in self.common_pipeline.transform.backbones:
            return self.common_pipeline
        return self.own_pipeline

    def head(self, name: str, heads: Heads) -> Tensor:
        """A copy of a backbone's head on the device: the lab's own, or else the name anchors."""
        return torch.tensor(heads.get(name, self.anchors), device=self.extractor.hardware.device)

    def new_heads(self) -> Heads:
        """The starting heads of a run with local heads. They come from a secret, so guessed names say nothing of them.

        The photos are that secret, which makes a run repeatable; under differential privacy nothing may depend on them.
        """
        if not self.extractor.plan.local_heads:
            return {}
        photos = "".join(photo.digest for photo in self.dataset.on("train"))
        secret = secrets.token_hex() if self.extractor.plan.epsilon else hashlib.sha256(photos.encode()).hexdigest()
        rows = names.anchors([f"{secret}/{label}" for label in range(len(self.anchors))])
        return dict.fromkeys(self.extractor.backbones, rows)

    def truth(self, photos: Sequence[Photo]) -> Integers:
        """The photos' classes."""
        return np.array([photo.label for photo in photos], np.int64)

    def holds_out(self, round_number: int) -> bool:
        """Whether the validation photos are still unseen after a round."""
        last = schedule.held_out_rounds(self.extractor.plan.rounds)
        return not self.dataset.trains_on_validation or round_number <= last

    def training_photos(self, round_number: int) -> list[Photo]:
        """The photos that a round may train on."""
        if self.holds_out(round_number):
            return self.dataset.on("train")
        return self.dataset.on("train") + self.dataset.on("validation")

    def batches(self, pipeline: DataPipeline, round_number: int) -> list[list[View]]:
        """The views that a round trains on."""
        seed = derive_seed(self.extractor.plan.seed, self._seed_name)
        photos = [*self.training_photos(round_number), *pipeline.extra]
        batches = round_batches(photos, pipeline.recipe, round_number, self.extractor.plan.rounds, seed)
        return [[View(pipeline.transform, photo, view) for photo, view in batch] for batch in batches]

    def head_views(self) -> list[list[View]]:
        """What the own recipe's head is fitted on: for each view number, that view of every sample."""
        pipeline = self.own_pipeline
        views = pipeline.recipe.augmentation.views
        samples = sorted([*self.dataset.on("train"), *pipeline.extra], key=lambda photo: shuffled_order(photo.digest))
        samples = samples[: max(_MAX_HEAD_SAMPLES // views, _MAX_HEAD_SAMPLES // 3)]
        return [[View(pipeline.transform, photo, view) for photo in samples] for view in range(views)]

    def photos_used(self, rounds: Iterable[int]) -> int:
        """How many of the lab's training photos these rounds and the recipe's head train on."""
        spec = self.extractor.spec
        rounds = list(rounds)
        if rounds and spec.solved:
            return len(self.dataset.on("train"))
        only_heads_learn = spec.fits_heads and all(member.frozen for member in spec.own_backbones.values())
        views = []
        if self.common_pipeline or not only_heads_learn:
            views += self._views_in(self.common_pipeline or self.own_pipeline, rounds)
        if spec.fits_heads:
            views += self.head_views()[0]
        shown = {view.photo for view in views}
        return sum(photo in shown for photo in self.dataset.on("train"))

    def views_needed(self) -> list[View]:
        """Every view that the run will ask for, the most used first."""
        plan = self.extractor.plan
        pipelines = [pipeline for pipeline in (self.common_pipeline, self.own_pipeline) if pipeline]
        views = []
        for pipeline in pipelines:
            members = [self.extractor.backbones[name].member for name in pipeline.transform.backbones]
            if plan.epsilon or any(member.solved or member.solved_rounds for member in members):
                numbers = range(max(member.views for member in members))
                views += [View(pipeline.transform, photo, n) for photo in self.dataset.on("train") for n in numbers]
            if not all(member.solved for member in members):
                views += self._views_in(pipeline, range(1, plan.rounds + 1))
        views += [View(pipeline.transform, photo) for pipeline in pipelines for photo in self.validation]
        if self.extractor.spec.fits_heads:
            views += [view for alike in self.head_views() for view in alike]
        for pipeline in pipelines:
            views += [View(pipeline.transform, photo, exact=True) for photo in self.dataset.on("test")]
        return list(dict.fromkeys(views))

    def _views_in(self, pipeline: DataPipeline, rounds: Iterable[int]) -> list[View]:
        return [view for round_number in rounds for batch in self.batches(pipeline, round_number) for view in batch]

    def _train_member(
        self, name: str, model: MemberModel, head: Tensor, round_number: int, hook: TrainingHook | None
    ) -> float:
        """Train one member for a round. Returns its batches' mean loss.

        The loss covers only classes of which the lab has photos, so it never argues against the others.
        """
        pipeline = self.pipeline_of(name)
        training = pipeline.recipe.training
        batches = self.batches(pipeline, round_number)
        optimiser = self._optimiser(name, model, head, round_number)
        rng = torch.Generator().manual_seed(derive_seed(self.extractor.plan.seed, self._seed_name, name, round_number))
        dropout = partial(_dropout, share=training.dropout, rng=rng)
        steps = min(len(batches), training.max_steps)
        local = self._local_round(name, model, round_number, steps) if hook else None
        if hook and local:
            hook.before_round(local)
        losses = []
        # A large lab adds several batches up in each step: more steps would go further than clipping lets a change go.
        for step in np.array_split(np.arange(len(batches)), steps):
            for batch in (batches[index] for index in step):
                logits = model.from_trunk(self.extractor.features(name, batch), head[self.own], dropout)
                targets = torch.tensor([self.own.index(view.photo.label) for view in batch], device=logits.device)
                loss = nn.functional.cross_entropy(logits, targets, label_smoothing=training.label_smoothing)
                (loss / len(step)).backward()  # type: ignore[no-untyped-call]
                losses.append(loss.detach())
            if hook and local:
                hook.before_step(local)
            optimiser.step()
            optimiser.zero_grad()
        if hook and local:
            hook.after_round(local)
        return float(torch.stack(losses).mean())

    def _optimiser(self, name: str, model: MemberModel, head: Tensor, round_number: int) -> torch.optim.Adam:
        lr_scale = schedule.lr_scale(round_number, self.extractor.plan.rounds)
        tail = [weight for weight in model.tail.parameters() if weight.requires_grad]
        last = [weight for weight in (*model.projection.parameters(), head) if weight.requires_grad]
        groups = [
            {"params": tail, "lr": lr_scale * self.extractor.backbones[name].member.learning_rate},
            {"params": last, "lr": lr_scale * self.pipeline_of(name).recipe.training.projection_learning_rate},
        ]
        return torch.optim.Adam(groups, fused=True)

    def _local_round(self, name: str, model: MemberModel, round_number: int, steps: int) -> LocalRound:
        parameters = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
        gains = {layer.change: layer.gain for layer in model.modules() if isinstance(layer, PartiallyTrainable)}
        return LocalRound(
            lab=self.dataset.name,
            backbone=name,
            number=round_number,
            steps=steps,
            parameters=parameters,
            start={key: weight.detach().clone() for key, weight in parameters.items()},
            gains={key: gains.get(weight, 1.0) for key, weight in parameters.items()},
        )


def _dropout(embedding: Tensor, share: float, rng: torch.Generator) -> Tensor:
    """Dropout whose draws are made on the CPU, and so are the same on every device."""
    kept = (torch.rand(embedding.shape, generator=rng) >= share).to(embedding.device)
    return embedding * kept / (1 - share)
