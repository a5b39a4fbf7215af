"""One member of a recipe with a head of its own, fitted on the final backbones. It never leaves the lab."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from fedleaf_client.data.dataset import Photo
from fedleaf_client.imaging.views import View
from fedleaf_client.training import head_fitting, issae
from fedleaf_client.training.head_fitting import Samples
from fedleaf_client.training.trainer import LocalTrainer, Offsets
from fedleaf_common.arrays import Floats
from fedleaf_common.config.ensemble_spec import Member
from fedleaf_common.config.recipe import Head
from fedleaf_common.seeds import derive_seed


def new_head(width: int, layers: Sequence[int], classes: int, head: Head) -> nn.Module:
    """An untrained head of a recipe's kind, on embeddings of `width`."""
    if head.kind == "issae":
        return issae.Issae(width, layers, classes)
    return head_fitting.dense_head(width, layers, classes, head)


class FittedHead(nn.Module):
    """A `head` for the classes of which the lab has photos. With `fine_tune` it has a `tail` of its own too."""

    def __init__(
        self, trainer: LocalTrainer, member: Member, offsets: Offsets, layers: Sequence[int] | None = None
    ) -> None:
        """`layers` are those of a head that was fitted before."""
        super().__init__()
        self.member = member
        self._trainer = trainer
        self._offsets = offsets
        self._settings = trainer.extractor.spec.own.head
        if layers is None:
            layers = (1, 1) if self._is_issae else member.layers  # ISSAE's tuning sets its own.
        self.layers = tuple(layers)
        backbones = [trainer.extractor.backbones[name] for name in member.backbones]
        self.tail: nn.Module | None = None
        self._live_norms: list[nn.Module] = []
        if self._settings.fine_tune:
            with backbones[0].using(offsets[member.backbones[0]]) as model:
                self.tail = copy.deepcopy(model.tail)
            self._live_norms = track_statistics(self.tail)
        width = sum(backbone.width for backbone in backbones)
        self.head = new_head(width, self.layers, len(trainer.own), self._settings)
        self.to(trainer.extractor.hardware.device).eval()

    @classmethod
    def fitted(cls, trainer: LocalTrainer, member: Member, offsets: Offsets) -> Self:
        """A member's head, fitted on the lab's training photos and stopped or tuned by its validation photos."""
        seed = derive_seed(trainer.extractor.plan.seed, member.name)
        device = trainer.extractor.hardware.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            classifier = cls(trainer, member, offsets)
            classifier._fit(seed)
        return classifier

    @property
    def _is_issae(self) -> bool:
        return self._settings.kind == "issae"

    def _fit(self, seed: int) -> None:
        classes = len(self._trainer.own)
        train = self._samples(self._trainer.head_views())
        validation = self._plain(self._trainer.validation)
        known = validation.truth >= 0
        rows = known.nonzero()[:, 0].cpu()
        scored = Samples(lambda batch, epoch: validation.inputs(rows[batch], epoch), validation.truth[known])
        if self._is_issae:
            tuned = issae.tune(classes, train, scored, self._settings, seed)
            self.head = tuned
            self.layers = tuned.sizes
        else:
            head_fitting.fit_dense(self, classes, train, scored, self._settings)

    def train(self, mode: bool = True) -> Self:
        """Switch between training and scoring. A pretrained tail's BatchNorm stays frozen."""
        self.training = mode
        for module in (self.head, *self._live_norms):
            module.train(mode)
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        if self.tail:
            with self._trainer.extractor.hardware.autocast(exact=inputs.dtype == torch.float32):
                inputs = self.tail(inputs)
        logits: Tensor = self.head(inputs.float())
        return logits

    def probabilities(self, photos: Sequence[Photo], *, exact: bool = False) -> Floats:
        """The head's probabilities, shaped (photos, all of the lab's classes)."""
        result = torch.zeros(len(photos), len(self._trainer.anchors))
        if photos:
            result[:, self._trainer.own] = head_fitting.predict(self, self._plain(photos, exact)).softmax(-1).cpu()
        return result.numpy()

    def _plain(self, photos: Sequence[Photo], exact: bool = False) -> Samples:
        return self._samples([[View(self._trainer.own_pipeline.transform, photo, exact=exact) for photo in photos]])

    def _samples(self, views: list[list[View]]) -> Samples:
        """The head's inputs for `views`, which is indexed by view number, then by sample.

        A class that the head does not know has the truth -1.
        """
        extractor = self._trainer.extractor
        places = {label: place for place, label in enumerate(self._trainer.own)}
        labels = [places.get(view.photo.label, -1) for view in views[0]]
        truth = torch.tensor(labels, dtype=torch.long, device=extractor.hardware.device)
        if self.tail or not labels:

            def features(rows: Tensor, epoch: int) -> Tensor:
                batch = [views[(epoch + row) % len(views)][row] for row in rows.tolist()]
                return extractor.features(self.member.backbones[0], batch)

            return Samples(features, truth)
        embeddings = torch.stack(
            [torch.cat([self._embed(n, alike) for n in self.member.backbones], 1) for alike in views]
        )
        return Samples(lambda rows, epoch: embeddings[(epoch + rows) % len(views), rows], truth)

    def _embed(self, name: str, views: list[View]) -> Tensor:
        extractor = self._trainer.extractor
        with extractor.backbones[name].using(self._offsets[name]) as model:
            embeddings = extractor.mapped(name, views, model.embed)
        return torch.from_numpy(embeddings).to(extractor.hardware.device)


def track_statistics(tail: nn.Module) -> list[nn.Module]:
    """Give running statistics to each BatchNorm without, so that no answer depends on its batch. Returns those."""
    live: list[nn.Module] = []
    for parent in list(tail.modules()):
        for name, norm in list(parent.named_children()):
            if isinstance(norm, nn.BatchNorm2d) and not norm.track_running_stats:
                tracked = nn.BatchNorm2d(norm.num_features, momentum=0.3)
                tracked.weight = norm.weight
                tracked.bias = norm.bias
                setattr(parent, name, tracked)
                live.append(tracked)
    return live
