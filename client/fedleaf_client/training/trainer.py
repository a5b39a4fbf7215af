"""The loop that trains backbones, and the one that scores them: for every recipe, federated or alone."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.data.dataset import Collection, Photo
from fedleaf_client.imaging.views import View
from fedleaf_client.models.partial_layers import Narrowed
from fedleaf_client.training.batches import round_batches
from fedleaf_client.training.features import Workshop
from fedleaf_client.training.pipeline import Wing, require_private_stages, wing_for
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


class Learner:
    """A lab's logits are dot products with its classes' name anchors, or with the rows of a head that it keeps.

    Every method works on the backbones that `offsets` names.
    """

    def __init__(self, collection: Collection, workshop: Workshop, seed_name: str | None = None) -> None:
        """`seed_name` stands in for the lab's name in seeds, so that a folder trains alike under any name."""
        self.collection, self.workshop, self._seed_name = collection, workshop, seed_name or collection.name
        self.own = sorted({photo.label for photo in collection.on("train")})
        distinct = {photo.original: photo for photo in collection.on("validation")}
        self.validation = [distinct[digest] for digest in sorted(distinct)[:_MAX_VALIDATION]]
        self.anchors = names.anchors([leaf_class.key for leaf_class in collection.classes])
        design, seed, photos = workshop.design, workshop.plan.seed, collection.on("train")
        if workshop.plan.epsilon:
            require_private_stages(design.own, collection.name)
        self.own_wing = wing_for(design.own, design.own_backbones, photos, seed)
        self.common_wing = wing_for(design.common, design.common_backbones, photos, seed) if design.common else None

    def wing_of(self, backbone: str) -> Wing:
        """The wing that trains a backbone, and shows it photos for its name anchors."""
        return self.common_wing if self.common_wing and backbone in self.common_wing.viewer.backbones else self.own_wing

    def new_heads(self) -> Heads:
        """Local heads start from a secret, so that guessed names say nothing of them.

        The photos are that secret, which makes a run repeatable; under differential privacy nothing may depend on them.
        """
        if not self.workshop.plan.local_heads:
            return {}
        photos = "".join(photo.digest for photo in self.collection.on("train"))
        secret = secrets.token_hex() if self.workshop.plan.epsilon else hashlib.sha256(photos.encode()).hexdigest()
        rows = names.anchors([f"{secret}/{label}" for label in range(len(self.anchors))])
        return dict.fromkeys(self.workshop.backbones, rows)

    def holds_out(self, number: int) -> bool:
        """Whether the validation photos are still unseen after round `number`."""
        return not self.collection.trains_on_validation or number <= schedule.held_out_rounds(self.workshop.plan.rounds)

    def training_photos(self, number: int) -> list[Photo]:
        return self.collection.on("train") + ([] if self.holds_out(number) else self.collection.on("validation"))

    def head_views(self) -> list[list[View]]:
        """What the own recipe's head is fitted on: for each view number, that view of every sample."""
        wing, views = self.own_wing, self.own_wing.recipe.augmentation.views
        samples = sorted([*self.collection.on("train"), *wing.extra], key=lambda photo: photo.digest[::-1])
        samples = samples[: max(_MAX_HEAD_SAMPLES // views, _MAX_HEAD_SAMPLES // 3)]
        return [[View(wing.viewer, photo, number) for photo in samples] for number in range(views)]

    def photos_used(self, rounds: Iterable[int]) -> int:
        """How many of the lab's training photos these rounds and the recipe's head train on."""
        design = self.workshop.design
        wing = self.common_wing or (None if design.own.frozen and design.fits_heads else self.own_wing)
        views = [view for number in rounds for batch in self.batches(wing, number) for view in batch] if wing else []
        if design.fits_heads:
            views += self.head_views()[0]
        shown = {view.photo for view in views}
        return sum(photo in shown for photo in self.collection.on("train"))

    def views_needed(self) -> list[View]:
        """Every view that the run will ask for, the most used first."""
        plan, wings = self.workshop.plan, [wing for wing in (self.common_wing, self.own_wing) if wing]
        rounds = range(1, plan.rounds + 1) if plan.alone or not plan.epsilon else ()
        views = [view for wing in wings for number in rounds for batch in self.batches(wing, number) for view in batch]
        private = self.collection.on("train") if plan.epsilon else []
        views += [View(wing.viewer, photo) for wing in wings for photo in (*self.validation, *private)]
        views += [view for alike in self.head_views() for view in alike] if self.workshop.design.fits_heads else []
        views += [View(wing.viewer, photo, exact=True) for wing in wings for photo in self.collection.on("test")]
        return list(dict.fromkeys(views))

    def train(
        self, offsets: Offsets, number: int, heads: Heads, *, alone: bool = False
    ) -> tuple[dict[str, Floats], float]:
        """Run round `number` from `offsets`, updating `heads`. Returns each tail's change, and the mean loss."""
        plan = self.workshop.plan
        proximal = plan.proximal if plan.method == "fedprox" and not alone else 0
        changes, losses = {}, []
        for name, offset in offsets.items():
            backbone = self.workshop.backbones[name]
            backbone.load_offset(offset)
            losses += self._train_member(name, self.batches(self.wing_of(name), number), number, heads, proximal)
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
            self.workshop.backbones[name],
            [View(self.wing_of(name).viewer, p, exact=exact) for p in photos],
        )
        backbone.load_offset(offset)
        what = f"projected by {array_digest(offset)}" if exact else ""
        return self.workshop.mapped(name, views, lambda x: backbone.projection(self.through_tail(name, x, exact)), what)

    def head(self, name: str, heads: Heads) -> Tensor:
        return torch.tensor(heads.get(name, self.anchors), device=self.workshop.hardware.device)

    def truth(self, photos: Sequence[Photo]) -> Integers:
        return np.array([photo.label for photo in photos], np.int64)

    def batches(self, wing: Wing, number: int) -> list[list[View]]:
        seed = derive_seed(self.workshop.plan.seed, self._seed_name)
        photos = [*self.training_photos(number), *wing.extra]
        batches = round_batches(photos, wing.recipe, number, self.workshop.plan.rounds, seed)
        return [[View(wing.viewer, photo, view) for photo, view in batch] for batch in batches]

    def _train_member(
        self, name: str, batches: list[list[View]], number: int, heads: Heads, proximal: float
    ) -> list[Tensor]:
        """The loss covers only classes of which the lab has photos, so it never argues against the others."""
        backbone, training, plan = self.workshop.backbones[name], self.wing_of(name).recipe.training, self.workshop.plan
        pace = schedule.pace(number, plan.rounds)
        tail = [weight for weight in backbone.tail.parameters() if weight.requires_grad]
        head = self.head(name, heads).requires_grad_(name in heads)
        last = [weight for weight in (*backbone.projection.parameters(), head) if weight.requires_grad]
        groups = [
            {"params": tail, "lr": pace * backbone.member.learning_rate},
            {"params": last, "lr": pace * training.projection_learning_rate},
        ]
        optimiser = torch.optim.Adam(groups, fused=True)
        chance = torch.Generator().manual_seed(derive_seed(plan.seed, self._seed_name, name, number))
        starts = [(w, w.detach().clone()) for w in backbone.parameters() if w.requires_grad] if proximal else []
        gains = {m.change: m.gain for m in backbone.modules() if isinstance(m, Narrowed)} if proximal else {}
        losses = []
        # A large lab adds several batches up in each step: more steps would go further than clipping lets a change go.
        for step in np.array_split(np.arange(len(batches)), min(len(batches), training.max_steps)):
            for batch in (batches[index] for index in step):
                embedding = self.embed(name, batch)
                kept = (torch.rand(embedding.shape, generator=chance) >= training.dropout).to(embedding.device)
                logits = backbone.projection(embedding * kept / (1 - training.dropout)) @ head[self.own].T
                targets = torch.tensor([self.own.index(view.photo.label) for view in batch], device=logits.device)
                loss = nn.functional.cross_entropy(logits, targets, label_smoothing=training.label_smoothing)
                (loss / len(step)).backward()  # type: ignore[no-untyped-call]
                losses.append(loss.detach())
            for weight, start in starts:  # FedProx (Li et al., 2020): the gradient of mu/2 times the squared change.
                assert weight.grad is not None
                weight.grad.add_(weight.detach() - start, alpha=proximal * gains.get(weight, 1) ** 2)
            optimiser.step()
            optimiser.zero_grad()
        if name in heads:
            heads[name] = head.detach().cpu().numpy()
        return losses

    def embed(self, name: str, views: Sequence[View]) -> Tensor:
        return self.through_tail(name, self.workshop.features(name, views), views[0].exact)

    def through_tail(self, name: str, features: Tensor, exact: bool) -> Tensor:
        with self.workshop.hardware.autocast(exact=exact), self.workshop.hardware.repeatable_attention():
            embedding: Tensor = self.workshop.backbones[name].tail(features)
        return embedding.float()
