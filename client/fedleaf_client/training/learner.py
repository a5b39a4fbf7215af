"""The one training loop and the one scoring loop, for a federation and for a lab alone."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.photos.collection import Collection, Photo
from fedleaf_client.photos.split import spends_validation
from fedleaf_client.training.batches import round_batches
from fedleaf_client.training.views import PLAIN, View
from fedleaf_client.training.workshop import Workshop
from fedleaf_common import names, schedule
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.seeds import derive_seed

Offsets = Mapping[str, Floats]
_SCORING_BATCH = 32
_MAX_VALIDATION = 1000  # Scored every round, so bounded like the steps.


class Learner:
    """A lab's logits are dot products with its classes' name anchors, so it has no head to train or to hide."""

    def __init__(self, collection: Collection, workshop: Workshop) -> None:
        self.collection, self.workshop = collection, workshop
        self.own = sorted({photo.label for photo in collection.on("train")})
        self.validation = sorted(collection.on("validation"), key=lambda photo: photo.digest)[:_MAX_VALIDATION]
        self.anchors = names.anchors([leaf_class.key for leaf_class in collection.classes])
        self._anchors = torch.from_numpy(self.anchors).to(workshop.hardware.device)

    def holds_out(self, number: int) -> bool:
        """Whether the validation photos are still unseen after round `number`."""
        return number <= schedule.held_out_rounds(self.workshop.plan.rounds) or not spends_validation(self.collection)

    def training_photos(self, number: int) -> list[Photo]:
        return self.collection.on("train") + ([] if self.holds_out(number) else self.collection.on("validation"))

    def views_needed(self) -> list[View]:
        """Every view that the run will ask for, the most used first."""
        rounds = range(1, self.workshop.plan.rounds + 1)
        trained = [view for number in rounds for batch in self._batches(number) for view in batch]
        validated = [View(photo, PLAIN) for photo in self.validation]
        tested = [View(photo, PLAIN, exact=True) for photo in self.collection.on("test")]
        return list(dict.fromkeys(trained + validated + tested))

    def train(self, offsets: Offsets, number: int) -> tuple[dict[str, Floats], float]:
        """Run round `number` from `offsets`. Returns each tail's change, and the mean loss."""
        batches, changes, losses = self._batches(number), {}, []
        for name, backbone in self.workshop.backbones.items():
            backbone.load_offset(offsets[name])
            losses += self._train_member(name, batches, number)
            changes[name] = backbone.change_from(offsets[name])
        return changes, float(torch.stack(losses).mean())

    @torch.no_grad()
    def logits(self, offsets: Offsets, photos: Sequence[Photo], *, exact: bool = False) -> Floats:
        """Shaped (members, photos, classes), over all of the lab's classes."""
        logits = np.zeros((len(self.workshop.backbones), len(photos), len(self.anchors)), np.float32)
        for row, (name, backbone) in zip(logits, self.workshop.backbones.items(), strict=True):
            backbone.load_offset(offsets[name])
            for start in range(0, len(photos), _SCORING_BATCH):
                views = [View(photo, PLAIN, exact) for photo in photos[start : start + _SCORING_BATCH]]
                projected = backbone.projection(self._embed(name, views))
                row[start : start + len(views)] = (projected @ self._anchors.T).cpu().numpy()
        return logits

    def truth(self, photos: Sequence[Photo]) -> Integers:
        return np.array([photo.label for photo in photos], np.int64)

    def _batches(self, number: int) -> list[list[View]]:
        seed = derive_seed(self.workshop.plan.seed, self.collection.name)
        return round_batches(self.training_photos(number), self.workshop.recipe, number, seed)

    def _train_member(self, name: str, batches: list[list[View]], number: int) -> list[Tensor]:
        """The loss covers only classes of which the lab has photos, so it never argues against the others."""
        backbone, training, plan = self.workshop.backbones[name], self.workshop.recipe.training, self.workshop.plan
        pace = schedule.pace(number, plan.rounds)
        tail = [weight for weight in backbone.tail.parameters() if weight.requires_grad]
        groups = [
            {"params": tail, "lr": pace * backbone.member.learning_rate},
            {"params": list(backbone.projection.parameters()), "lr": pace * training.projection_learning_rate},
        ]
        optimiser = torch.optim.Adam(groups, fused=True)
        chance = torch.Generator().manual_seed(derive_seed(plan.seed, self.collection.name, name, number))
        anchors, losses = self._anchors[self.own], []
        for batch in batches:
            embedding = self._embed(name, batch)
            kept = (torch.rand(embedding.shape, generator=chance) >= training.dropout).to(embedding.device)
            logits = backbone.projection(embedding * kept / (1 - training.dropout)) @ anchors.T
            targets = torch.tensor([self.own.index(view.photo.label) for view in batch], device=logits.device)
            loss = nn.functional.cross_entropy(logits, targets, label_smoothing=training.label_smoothing)
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        return losses

    def _embed(self, name: str, views: Sequence[View]) -> Tensor:
        features = self.workshop.features(name, views)
        with self.workshop.hardware.autocast(exact=views[0].exact), self.workshop.hardware.repeatable_attention():
            embedding: Tensor = self.workshop.backbones[name].tail(features)
        return embedding.float()
