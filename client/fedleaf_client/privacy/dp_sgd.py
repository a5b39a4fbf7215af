"""One step of DP-SGD (Abadi et al., 2016) on the projections, through Opacus.

With a few hundred photos, noise would drown a tail of millions of weights. So the tails stay as received, and the step
is taken in the few directions that move the lab's own logits, which also spares other labs' classes the noise.
"""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fedleaf_client.data.dataset import Photo
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.privacy import noise
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_client.training.trainer import Heads, LocalTrainer, Offsets
from fedleaf_common import schedule
from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError

_CLIP = 0.3
"""Per member, for the gradient of a unit embedding: most photos reach it, so all count alike."""
_STEP = 0.012
"""The root mean square of a step in the logits' weights, at the full learning rate."""
_BATCH = 32


class _SecureOptimiser(DPOptimizer):  # type: ignore[misc]
    """Opacus's optimiser with secure noise. Its own secure mode needs torchcsprng, which no current PyTorch has."""

    def add_noise(self) -> None:
        """Add noise from the system's secure source to each clipped sum."""
        for weight in self.params:
            drawn = noise.gaussian(self.noise_multiplier * self.max_grad_norm, *weight.shape)
            weight.grad = weight.summed_grad + torch.from_numpy(drawn).to(weight)


def require_photos_apart(extractor: FeatureExtractor) -> None:
    """Refuse a network in which a photo's embedding depends on its batch: clipping could not bound its effect."""
    rng = torch.Generator().manual_seed(0)
    for name, backbone in extractor.backbones.items():
        size = backbone.member.size
        batches = torch.randint(256, (2, 2, size, size, 3), generator=rng, dtype=torch.uint8)
        batches[1, 0] = batches[0, 0]
        batches[1, 1] = 0
        with torch.no_grad(), backbone.using(np.zeros(backbone.pin.length, np.float32)) as model:
            first, second = (
                model.embed(model.trunk_output(batch))[0] for batch in batches.to(extractor.hardware.device)
            )
        if not torch.allclose(first, second, rtol=1e-3, atol=1e-4):
            raise FedleafError(f"{name} mixes the photos of a batch, which --epsilon cannot cover. Choose another.")


def step(
    trainer: LocalTrainer,
    offsets: Offsets,
    heads: Heads,
    photos: Sequence[Photo],
    round_number: int,
    noise_multiplier: float,
) -> tuple[dict[str, Floats], float]:
    """The change to each projection, and the mean loss. A photo's gradient is clipped over all members together."""
    backbones = trainer.extractor.backbones
    device = trainer.extractor.hardware.device
    rows = {name: trainer.head(name, heads)[trainer.own] for name in offsets}
    probes = nn.ModuleList(nn.Linear(backbones[name].width, len(trainer.own), bias=False) for name in offsets)
    optimiser = _private_optimiser(probes.to(device), noise_multiplier)
    total = 0.0
    with ExitStack() as scopes:
        models = {name: scopes.enter_context(backbones[name].using(offset)) for name, offset in offsets.items()}
        for start in range(0, max(len(photos), 1), _BATCH):
            batch = photos[start : start + _BATCH]
            targets = torch.tensor([trainer.own.index(photo.label) for photo in batch], dtype=torch.long, device=device)
            losses = []
            for (name, model), probe in zip(models.items(), probes, strict=True):
                with torch.no_grad():
                    embedding = _bounded(_embed(trainer, name, model, batch))
                    logits = _bounded(model.from_embedding(embedding, rows[name]))
                logits = logits + probe(nn.functional.normalize(embedding))
                losses.append(nn.functional.cross_entropy(logits, targets, reduction="sum"))
            loss = torch.stack(losses).sum()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook")  # Opacus needs only the output's gradient.
                loss.backward()  # type: ignore[no-untyped-call]
            optimiser.signal_skip_step(start + _BATCH < len(photos))
            optimiser.step()
            optimiser.zero_grad()
            total += loss.item()
    size = _STEP * schedule.lr_scale(round_number, trainer.extractor.plan.rounds)
    changes = {
        name: _as_change(weight, rows[name], size) for name, weight in zip(offsets, probes.parameters(), strict=True)
    }
    return changes, total / max(len(photos) * len(probes), 1)


def _private_optimiser(probes: nn.ModuleList, noise_multiplier: float) -> _SecureOptimiser:
    """An optimiser whose one step leaves in `probes`, which start at zero, the noisy sum of the clipped gradients."""
    for weight in probes.parameters():
        nn.init.zeros_(weight)
    GradSampleModule(probes, loss_reduction="sum")
    return _SecureOptimiser(
        torch.optim.SGD(probes.parameters(), lr=1),
        noise_multiplier=noise_multiplier,
        max_grad_norm=_CLIP * len(probes) ** 0.5,
        expected_batch_size=None,
        loss_reduction="sum",
    )


def _bounded(values: Tensor) -> Tensor:
    """Values made finite. Weights could be made to overflow on one photo alone, and no noise hides a NaN."""
    return values.nan_to_num().clamp(-1e4, 1e4)


def _embed(trainer: LocalTrainer, name: str, model: MemberModel, photos: Sequence[Photo]) -> Tensor:
    """The embedding of one view of each photo, so that none counts twice. Sampling may leave a round with no photos."""
    if not photos:
        return torch.zeros(0, model.width, device=trainer.extractor.hardware.device)
    return model.embed(trainer.extractor.features(name, trainer.plain_views(name, photos)))


def _as_change(noisy: Tensor, rows: Tensor, size: float) -> Floats:
    """The projection's weights and bias, end to end, that move the logits' weights by `size` along the noisy step."""
    direction = (noisy - noisy.mean(0)).detach().cpu().numpy()
    weights = np.linalg.pinv(rows.cpu().numpy()) @ (size * direction / np.sqrt(np.mean(direction**2)))
    return np.concatenate([weights.ravel(), np.zeros(len(weights))]).astype(np.float32)
