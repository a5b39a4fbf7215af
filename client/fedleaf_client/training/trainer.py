"""The loop that trains backbones, and the one that scores them: for every recipe, federated or alone."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.imaging.views import View
from fedleaf_client.models.partial_layers import PartiallyTrainable
from fedleaf_client.training.batches import round_batches
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_client.training.hooks import LocalRound, TrainingHook
from fedleaf_client.training.pipeline import DataPipeline, pipeline_for, require_private_stages
from fedleaf_common import schedule
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names
from fedleaf_common.protocol.messages import array_digest
from fedleaf_common.seeds import derive_seed

Offsets = Mapping[str, Floats]
Heads = dict[str, Floats]
"""Per backbone, a row of ANCHOR_WIDTH numbers for each of the lab's classes. Where one is absent, the anchors serve."""

_MAX_HEAD_SAMPLES = 6000
_MAX_VALIDATION = 1000  # Scored every round, so bounded like the steps.


class LocalTrainer:
    """A lab's logits are dot products with its classes' name anchors, or with the rows of a head that it keeps.

    Every method works on the backbones that `offsets` names.
    """

    def __init__(
        self,
        dataset: Dataset,
        extractor: FeatureExtractor,
        seed_name: str | None = None,
        hook: TrainingHook | None = None,
    ) -> None:
        """`seed_name` stands in for the lab's name in seeds, so that a folder trains alike under any name."""
        self.dataset, self.extractor, self._seed_name = dataset, extractor, seed_name or dataset.name
        self.hook = hook
        self.own = sorted({photo.label for photo in dataset.on("train")})
        distinct = {photo.original: photo for photo in dataset.on("validation")}
        self.validation = [distinct[digest] for digest in sorted(distinct)[:_MAX_VALIDATION]]
        self.anchors = names.anchors([leaf_class.key for leaf_class in dataset.classes])
        spec, seed, photos = extractor.spec, extractor.plan.seed, dataset.on("train")
        if extractor.plan.epsilon:
            require_private_stages(spec.own, dataset.name)
        self.own_pipeline = pipeline_for(spec.own, spec.own_backbones, photos, seed)
        self.common_pipeline = pipeline_for(spec.common, spec.common_backbones, photos, seed) if spec.common else None

    def pipeline_of(self, backbone: str) -> DataPipeline:
        """The pipeline that trains a backbone, and shows it photos for its name anchors."""
        return (
            self.common_pipeline
            if self.common_pipeline and backbone in self.common_pipeline.transform.backbones
            else self.own_pipeline
        )

    def new_heads(self) -> Heads:
        """Local heads start from a secret, so that guessed names say nothing of them.

        The photos are that secret, which makes a run repeatable; under differential privacy nothing may depend on them.
        """
        if not self.extractor.plan.local_heads:
            return {}
        photos = "".join(photo.digest for photo in self.dataset.on("train"))
        secret = secrets.token_hex() if self.extractor.plan.epsilon else hashlib.sha256(photos.encode()).hexdigest()
        rows = names.anchors([f"{secret}/{label}" for label in range(len(self.anchors))])
        return dict.fromkeys(self.extractor.backbones, rows)

    def holds_out(self, number: int) -> bool:
        """Whether the validation photos are still unseen after round `number`."""
        return not self.dataset.trains_on_validation or number <= schedule.held_out_rounds(self.extractor.plan.rounds)

    def training_photos(self, number: int) -> list[Photo]:
        return self.dataset.on("train") + ([] if self.holds_out(number) else self.dataset.on("validation"))

    def head_views(self) -> list[list[View]]:
        """What the own recipe's head is fitted on: for each view number, that view of every sample."""
        pipeline, views = self.own_pipeline, self.own_pipeline.recipe.augmentation.views
        samples = sorted([*self.dataset.on("train"), *pipeline.extra], key=lambda photo: photo.digest[::-1])
        samples = samples[: max(_MAX_HEAD_SAMPLES // views, _MAX_HEAD_SAMPLES // 3)]
        return [[View(pipeline.transform, photo, number) for photo in samples] for number in range(views)]

    def photos_used(self, rounds: Iterable[int]) -> int:
        """How many of the lab's training photos these rounds and the recipe's head train on."""
        spec = self.extractor.spec
        pipeline = self.common_pipeline or (None if spec.own.frozen and spec.fits_heads else self.own_pipeline)
        views = (
            [view for number in rounds for batch in self.batches(pipeline, number) for view in batch]
            if pipeline
            else []
        )
        if spec.fits_heads:
            views += self.head_views()[0]
        shown = {view.photo for view in views}
        return sum(photo in shown for photo in self.dataset.on("train"))

    def views_needed(self) -> list[View]:
        """Every view that the run will ask for, the most used first."""
        plan, pipelines = (
            self.extractor.plan,
            [pipeline for pipeline in (self.common_pipeline, self.own_pipeline) if pipeline],
        )
        rounds = range(1, plan.rounds + 1) if plan.alone or not plan.epsilon else ()
        views = [
            view
            for pipeline in pipelines
            for number in rounds
            for batch in self.batches(pipeline, number)
            for view in batch
        ]
        private = self.dataset.on("train") if plan.epsilon else []
        views += [View(pipeline.transform, photo) for pipeline in pipelines for photo in (*self.validation, *private)]
        views += [view for alike in self.head_views() for view in alike] if self.extractor.spec.fits_heads else []
        views += [
            View(pipeline.transform, photo, exact=True) for pipeline in pipelines for photo in self.dataset.on("test")
        ]
        return list(dict.fromkeys(views))

    def train(
        self, offsets: Offsets, number: int, heads: Heads, *, alone: bool = False
    ) -> tuple[dict[str, Floats], float]:
        """Run round `number` from `offsets`, updating `heads`. Returns each tail's change, and the mean loss."""
        hook = None if alone else self.hook
        changes, losses = {}, []
        for name, offset in offsets.items():
            backbone = self.extractor.backbones[name]
            backbone.load_offset(offset)
            losses += self._train_member(name, self.batches(self.pipeline_of(name), number), number, heads, hook)
            changes[name] = backbone.change_from(offset)
        return changes, float(torch.stack(losses).mean())

    def logits(self, offsets: Offsets, heads: Heads, photos: Sequence[Photo], *, exact: bool = False) -> Floats:
        """Shaped (members, photos, classes), over all of the lab's classes."""
        logits = np.zeros((len(offsets), len(photos), len(self.anchors)), np.float32)
        for row, (name, offset) in zip(logits, offsets.items() if photos else (), strict=False):
            row[:] = self.projected(name, offset, photos, exact=exact) @ heads.get(name, self.anchors).T
        return logits

    def projected(self, name: str, offset: Floats, photos: Sequence[Photo], *, exact: bool) -> Floats:
        backbone, views = (
            self.extractor.backbones[name],
            [View(self.pipeline_of(name).transform, p, exact=exact) for p in photos],
        )
        backbone.load_offset(offset)
        what = f"projected by {array_digest(offset)}" if exact else ""
        return self.extractor.mapped(
            name, views, lambda x: backbone.projection(self.through_tail(name, x, exact)), what
        )

    def head(self, name: str, heads: Heads) -> Tensor:
        return torch.tensor(heads.get(name, self.anchors), device=self.extractor.hardware.device)

    def truth(self, photos: Sequence[Photo]) -> Integers:
        return np.array([photo.label for photo in photos], np.int64)

    def batches(self, pipeline: DataPipeline, number: int) -> list[list[View]]:
        seed = derive_seed(self.extractor.plan.seed, self._seed_name)
        photos = [*self.training_photos(number), *pipeline.extra]
        batches = round_batches(photos, pipeline.recipe, number, self.extractor.plan.rounds, seed)
        return [[View(pipeline.transform, photo, view) for photo, view in batch] for batch in batches]

    def _train_member(
        self, name: str, batches: list[list[View]], number: int, heads: Heads, hook: TrainingHook | None
    ) -> list[Tensor]:
        """The loss covers only classes of which the lab has photos, so it never argues against the others."""
        backbone, training, plan = (
            self.extractor.backbones[name],
            self.pipeline_of(name).recipe.training,
            self.extractor.plan,
        )
        lr_scale = schedule.lr_scale(number, plan.rounds)
        tail = [weight for weight in backbone.tail.parameters() if weight.requires_grad]
        head = self.head(name, heads).requires_grad_(name in heads)
        last = [weight for weight in (*backbone.projection.parameters(), head) if weight.requires_grad]
        groups = [
            {"params": tail, "lr": lr_scale * backbone.member.learning_rate},
            {"params": last, "lr": lr_scale * training.projection_learning_rate},
        ]
        optimiser = torch.optim.Adam(groups, fused=True)
        chance = torch.Generator().manual_seed(derive_seed(plan.seed, self._seed_name, name, number))
        steps = min(len(batches), training.max_steps)
        local = self._local_round(name, number, steps) if hook else None
        if hook and local:
            hook.before_round(local)
        losses = []
        # A large lab adds several batches up in each step: more steps would go further than clipping lets a change go.
        for step in np.array_split(np.arange(len(batches)), steps):
            for batch in (batches[index] for index in step):
                embedding = self.embed(name, batch)
                kept = (torch.rand(embedding.shape, generator=chance) >= training.dropout).to(embedding.device)
                logits = backbone.projection(embedding * kept / (1 - training.dropout)) @ head[self.own].T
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
        if name in heads:
            heads[name] = head.detach().cpu().numpy()
        return losses

    def _local_round(self, name: str, number: int, steps: int) -> LocalRound:
        backbone = self.extractor.backbones[name]
        parameters = {key: weight for key, weight in backbone.named_parameters() if weight.requires_grad}
        gains = {m.change: m.gain for m in backbone.modules() if isinstance(m, PartiallyTrainable)}
        return LocalRound(
            lab=self.dataset.name,
            backbone=name,
            number=number,
            steps=steps,
            parameters=parameters,
            start={key: weight.detach().clone() for key, weight in parameters.items()},
            gains={key: gains.get(weight, 1.0) for key, weight in parameters.items()},
        )

    def embed(self, name: str, views: Sequence[View]) -> Tensor:
        return self.through_tail(name, self.extractor.features(name, views), views[0].exact)

    def through_tail(self, name: str, features: Tensor, exact: bool) -> Tensor:
        with self.extractor.hardware.autocast(exact=exact), self.extractor.hardware.repeatable_attention():
            embedding: Tensor = self.extractor.backbones[name].tail(features)
        return embedding.float()
