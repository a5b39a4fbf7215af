"""The loop that fits every head, and the dense head."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedleaf_common.config.recipe import Head


@dataclass(frozen=True)
class Samples:
    """`inputs(rows, epoch)` gives a batch. Each epoch shows a sample's next view."""

    inputs: Callable[[Tensor, int], Tensor]
    truth: Tensor


def epochs(
    weights: Iterable[nn.Parameter], loss: Callable[[Tensor, int], Tensor], count: int, head: Head, rate: float
) -> Iterator[tuple[float, torch.optim.Optimizer]]:
    """Train for as long as the caller goes on, yielding after each epoch its mean loss, and the optimiser."""
    optimiser: torch.optim.Optimizer
    if head.optimiser == "adam":
        optimiser = torch.optim.Adam(list(weights), rate, fused=True)
    else:
        optimiser = torch.optim.RMSprop(list(weights), rate, alpha=0.9)
    batches, passes = max(1, min(math.ceil(count / head.batch_size), count // 2)), 0
    while True:
        losses: list[Tensor] = []
        while len(losses) < head.epoch_steps:
            for rows in torch.randperm(count).tensor_split(batches):
                value = loss(rows, passes)
                value.backward()  # type: ignore[no-untyped-call]
                optimiser.step()
                optimiser.zero_grad()
                losses.append(value.detach())
            passes += 1
        if not math.isfinite(mean := float(torch.stack(losses).mean())):
            raise FloatingPointError("fitting the head diverged: lower head.learning_rate")
        yield mean, optimiser


def dense_head(width: int, layers: Sequence[int], classes: int, head: Head) -> nn.Sequential:
    modules: list[nn.Module] = [nn.BatchNorm1d(width)] if head.batch_norm == "input" else []
    for number, size in enumerate(layers, 1):
        modules += [nn.Linear(width, size), nn.ReLU()]
        modules += [nn.BatchNorm1d(size)] if head.batch_norm == "hidden" else []
        modules += [nn.Dropout(head.dropout)] if head.dropout_after == "each" or number == len(layers) else []
        width = size
    return nn.Sequential(*modules, nn.Linear(width, classes))


def focal_loss(logits: Tensor, truth: Tensor, power: float, class_weights: Tensor) -> Tensor:
    """With a power of 0 and equal weights, this is cross-entropy."""
    surprise = nn.functional.cross_entropy(logits, truth, reduction="none")
    doubt = (1 - torch.exp(-surprise)).clamp(min=1e-12)
    return (class_weights[truth] * doubt**power * surprise).mean()


def balanced_weights(truth: Tensor, classes: int) -> Tensor:
    """N / (C n) for a class of n samples, counted after any resampling, and 0 for an absent one."""
    counts = torch.bincount(truth, minlength=classes)
    return torch.where(counts > 0, len(truth) / (classes * counts), 0)


def fit_dense(network: nn.Module, classes: int, train: Samples, validation: Samples, head: Head) -> None:
    """With `patience`, the network ends as it was at its best validation loss."""
    weights = balanced_weights(train.truth, classes)
    weights = weights if head.class_weights else torch.ones_like(weights)
    hidden = [module.weight for module in network.modules() if isinstance(module, nn.Linear)][:-1] if head.l2 else []

    def loss(rows: Tensor, epoch: int) -> Tensor:
        value = focal_loss(network(train.inputs(rows, epoch)), train.truth[rows], head.focal, weights)
        return sum((head.l2 * weight.square().sum() for weight in hidden), value)

    trainable = [weight for weight in network.parameters() if weight.requires_grad]
    running = epochs(trainable, loss, len(train.truth), head, head.learning_rate)
    best, kept, stale = math.inf, None, 0
    for _ in range(head.epochs):
        network.train()
        _, optimiser = next(running)
        if not (len(validation.truth) and (head.plateau or head.patience)):
            continue
        found = float(focal_loss(predict(network, validation), validation.truth, head.focal, weights))
        best, stale = (found, 0) if found < best else (best, stale + 1)
        if head.patience and not stale:
            kept = copy.deepcopy(network.state_dict())
        if head.patience and stale >= head.patience:
            break
        if head.plateau and stale and stale % head.plateau == 0:
            optimiser.param_groups[0]["lr"] /= 2
    if kept:
        network.load_state_dict(kept)
    network.eval()


@torch.no_grad()
def predict(network: nn.Module, samples: Samples) -> Tensor:
    network.eval()
    return torch.cat([network(samples.inputs(rows, 0)) for rows in torch.split(torch.arange(len(samples.truth)), 32)])
