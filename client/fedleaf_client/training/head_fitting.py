"""The loop that fits every head, and the dense head."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fedleaf_common.config.recipe import Head


@dataclass(frozen=True)
class Samples:
    """What a head is fitted or scored on. `inputs(rows, epoch)` gives a batch, in that epoch's view."""

    inputs: Callable[[Tensor, int], Tensor]
    truth: Tensor


def new_optimiser(weights: Iterable[nn.Parameter], head: Head, rate: float) -> torch.optim.Optimizer:
    """The recipe's optimiser, over those of `weights` that train."""
    trained = [weight for weight in weights if weight.requires_grad]
    if head.optimiser == "adam":
        return torch.optim.Adam(trained, rate, fused=True)
    return torch.optim.RMSprop(trained, rate, alpha=0.9)


def epochs(
    optimiser: torch.optim.Optimizer, loss: Callable[[Tensor, int], Tensor], count: int, head: Head
) -> Iterator[float]:
    """Train on `count` samples for as long as the caller goes on, yielding each epoch's mean loss."""
    batches = max(1, min(math.ceil(count / head.batch_size), count // 2))
    passes = 0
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
        yield mean


def dense_head(width: int, layers: Sequence[int], classes: int, head: Head) -> nn.Sequential:
    """An untrained dense head with hidden `layers`."""
    modules: list[nn.Module] = []
    if head.batch_norm == "input":
        modules.append(nn.BatchNorm1d(width))
    for depth, size in enumerate(layers, 1):
        modules += [nn.Linear(width, size), nn.ReLU()]
        if head.batch_norm == "hidden":
            modules.append(nn.BatchNorm1d(size))
        if head.dropout_after == "each" or depth == len(layers):
            modules.append(nn.Dropout(head.dropout))
        width = size
    return nn.Sequential(*modules, nn.Linear(width, classes))


def focal_loss(logits: Tensor, truth: Tensor, power: float, class_weights: Tensor) -> Tensor:
    """The focal loss (Lin et al., 2017). With a power of 0 and equal weights, it is cross-entropy."""
    surprise = nn.functional.cross_entropy(logits, truth, reduction="none")
    doubt = (1 - torch.exp(-surprise)).clamp(min=1e-12)
    return (class_weights[truth] * doubt**power * surprise).mean()


def balanced_weights(truth: Tensor, classes: int) -> Tensor:
    """The classes' weights: N / (C n) for a class of n samples, after any resampling, and 0 for an absent one."""
    counts = torch.bincount(truth, minlength=classes)
    return torch.where(counts > 0, len(truth) / (classes * counts), 0)


def fit_dense(network: nn.Module, classes: int, train: Samples, validation: Samples, head: Head) -> None:
    """Fit a network. With `patience`, it ends as it was at its best validation loss."""
    weights = balanced_weights(train.truth, classes)
    weights = weights if head.class_weights else torch.ones_like(weights)
    hidden = [module.weight for module in network.modules() if isinstance(module, nn.Linear)][:-1] if head.l2 else []

    def loss(rows: Tensor, epoch: int) -> Tensor:
        value = focal_loss(network(train.inputs(rows, epoch)), train.truth[rows], head.focal, weights)
        return sum((head.l2 * weight.square().sum() for weight in hidden), value)

    optimiser = new_optimiser(network.parameters(), head, head.learning_rate)
    # The scheduler's patience counts the epochs that it lets pass, and so is one less than the recipe's plateau.
    scheduler = ReduceLROnPlateau(optimiser, factor=0.5, patience=max(head.plateau - 1, 0), threshold=0, eps=0)
    running = epochs(optimiser, loss, len(train.truth), head)
    best_loss = math.inf
    best_epoch = -1
    kept = None
    for epoch in range(head.epochs):
        network.train()
        next(running)
        if not (len(validation.truth) and (head.plateau or head.patience)):
            continue
        found = float(focal_loss(predict(network, validation), validation.truth, head.focal, weights))
        if head.plateau:
            scheduler.step(found)
        if not head.patience:
            continue
        if found < best_loss:
            best_loss = found
            best_epoch = epoch
            kept = copy.deepcopy(network.state_dict())
        elif epoch - best_epoch >= head.patience:
            break
    if kept:
        network.load_state_dict(kept)
    network.eval()


@torch.no_grad()
def predict(network: nn.Module, samples: Samples) -> Tensor:
    """A network's logits for the plain view of each sample."""
    network.eval()
    return torch.cat([network(samples.inputs(rows, 0)) for rows in torch.split(torch.arange(len(samples.truth)), 32)])
