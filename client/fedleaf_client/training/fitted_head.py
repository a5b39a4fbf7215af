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
from fedleaf_common.seeds import derive_seed


class FittedHead(nn.Module):
    """Its `head` answers for the classes of which the lab has photos. With `fine_tune` it has its own `tail` too."""

    def __init__(
        self, trainer: LocalTrainer, member: Member, offsets: Offsets, layers: Sequence[int] | None = None
    ) -> None:
        """`layers` are those of a head that was fitted before."""
        super().__init__()
        self._trainer, self.member, self._offsets = trainer, member, offsets
        self._spec, self.layers = trainer.extractor.spec.own.head, tuple(member.layers if layers is None else layers)
        backbones = [trainer.extractor.backbones[name] for name in member.backbones]
        width, classes = sum(backbone.projection.in_features for backbone in backbones), len(trainer.own)
        self.tail: nn.Module | None = None
        if self._spec.fine_tune:
            backbones[0].load_offset(offsets[member.backbones[0]])
            self.tail = copy.deepcopy(backbones[0].tail)
        self._live = _track_statistics(self.tail) if self.tail else []
        self.head: nn.Module
        if self._spec.kind == "issae":
            self.head = issae.Issae(width, layers or (1, 1), classes)
        else:
            self.head = head_fitting.dense_head(width, self.layers, classes, self._spec)
        self.to(trainer.extractor.hardware.device).eval()

    @classmethod
    def fitted(cls, trainer: LocalTrainer, member: Member, offsets: Offsets) -> Self:
        seed = derive_seed(trainer.extractor.plan.seed, member.name)
        device = trainer.extractor.hardware.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            classifier = cls(trainer, member, offsets)
            train, validation = classifier._samples(trainer.head_views()), classifier._plain(trainer.validation)
            known = validation.truth >= 0
            rows = known.nonzero()[:, 0].cpu()
            scored = Samples(lambda batch, epoch: validation.inputs(rows[batch], epoch), validation.truth[known])
            if classifier._spec.kind == "issae":
                classifier.head = head = issae.tune(len(trainer.own), train, scored, classifier._spec, seed)
                classifier.layers = head.sizes
            else:
                head_fitting.fit_dense(classifier, len(trainer.own), train, scored, classifier._spec)
        return classifier

    def train(self, mode: bool = True) -> Self:
        """A pretrained tail's BatchNorm stays frozen."""
        self.training = mode
        for module in (self.head, *self._live):
            module.train(mode)
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        if self.tail:
            with self._trainer.extractor.hardware.autocast(exact=inputs.dtype == torch.float32):
                inputs = self.tail(inputs)
        logits: Tensor = self.head(inputs.float())
        return logits

    def probabilities(self, photos: Sequence[Photo], *, exact: bool = False) -> Floats:
        """Shaped (photos, all of the lab's classes)."""
        result = torch.zeros(len(photos), len(self._trainer.anchors))
        if photos:
            result[:, self._trainer.own] = head_fitting.predict(self, self._plain(photos, exact)).softmax(-1).cpu()
        return result.numpy()

    def _plain(self, photos: Sequence[Photo], exact: bool = False) -> Samples:
        return self._samples([[View(self._trainer.own_pipeline.transform, photo, exact=exact) for photo in photos]])

    def _samples(self, views: list[list[View]]) -> Samples:
        """`views` is indexed by view number, then by sample. A class that the head does not know has the truth -1."""
        extractor, places = self._trainer.extractor, {label: place for place, label in enumerate(self._trainer.own)}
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
        trainer, extractor = self._trainer, self._trainer.extractor
        extractor.backbones[name].load_offset(self._offsets[name])
        embeddings = extractor.mapped(
            name, views, lambda features: trainer.through_tail(name, features, views[0].exact)
        )
        return torch.from_numpy(embeddings).to(extractor.hardware.device)


def _track_statistics(tail: nn.Module) -> list[nn.Module]:
    """Give running statistics to each BatchNorm that has none, so that no answer depends on its batch."""
    live: list[nn.Module] = []
    for parent in list(tail.modules()):
        for name, norm in list(parent.named_children()):
            if isinstance(norm, nn.BatchNorm2d) and not norm.track_running_stats:
                tracked = nn.BatchNorm2d(norm.num_features, momentum=0.3)
                tracked.weight, tracked.bias = norm.weight, norm.bias
                setattr(parent, name, tracked)
                live.append(tracked)
    return live
