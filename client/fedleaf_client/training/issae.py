"""ISSAE: a stacked sparse autoencoder under a softmax layer (doi:10.18280/ts.420627). Its settings are our reading."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.training import head_fitting
from fedleaf_client.training.head_fitting import Samples
from fedleaf_common.arrays import Floats
from fedleaf_common.config.recipe import Head
from fedleaf_common.fusion import metaheuristics


class Hyperparameters(NamedTuple):
    """What PPBO tunes: the two layers' sizes, the target activation, its penalty, and the learning rate."""

    layers: tuple[int, int]
    sparsity: float
    penalty: float
    rate: float

    @classmethod
    def at(cls, point: Floats) -> "Hyperparameters":
        """The settings at a point of the unit cube. The penalty and the rate are on a log scale."""
        first, second, sparsity, penalty, rate = point.tolist()
        layers = round(64 + 448 * first), round(16 + 112 * second)
        return cls(layers, 0.02 + 0.28 * sparsity, 0.01 * 300**penalty, 1e-4 * 100**rate)


class Issae(nn.Module):
    """Two sigmoid encoders on standardised embeddings, under a linear output."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, layers: Sequence[int], classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.sizes = tuple(layers)
        self.encoders = nn.ModuleList([nn.Linear(width, layers[0]), nn.Linear(layers[0], layers[1])])
        self.output = nn.Linear(layers[1], classes)

    def code(self, features: Tensor, depth: int) -> Tensor:
        """The output of the first `depth` encoders."""
        values = (features - self.mean) / self.deviation
        for encoder in list(self.encoders)[:depth]:
            values = torch.sigmoid(encoder(values))
        return values

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.output(self.code(features, 2))
        return logits


def sparsity_penalty(activations: Tensor, target: float) -> Tensor:
    """The Kullback-Leibler divergence of each unit's mean activation from the target, summed."""
    mean = activations.mean(0).clamp(1e-6, 1 - 1e-6)
    return (target * torch.log(target / mean) + (1 - target) * torch.log((1 - target) / (1 - mean))).sum()


def tune(classes: int, train: Samples, validation: Samples, head: Head, seed: int) -> Issae:
    """The network whose settings PPBO (reconstructed) finds most accurate on the validation photos."""
    start = np.array([[0.5, 0.5, 0.5, 0.3, 0.9]])

    def cost(point: Floats) -> float:
        logits = head_fitting.predict(fit(Hyperparameters.at(point), classes, train, head, seed), validation)
        mistakes = float((logits.argmax(1) != validation.truth).float().mean())
        return mistakes + 1e-3 * float(nn.functional.cross_entropy(logits, validation.truth))  # The loss breaks ties.

    best = (
        metaheuristics.minimise(cost, "ppbo", start, head.evaluations, seed)[0] if len(validation.truth) else start[0]
    )
    return fit(Hyperparameters.at(best), classes, train, head, seed)


def fit(settings: Hyperparameters, classes: int, train: Samples, head: Head, seed: int) -> Issae:
    """Pretrain each layer, then fine-tune the output, that with the second layer, and all three."""
    torch.manual_seed(seed)
    count = len(train.truth)
    features = train.inputs(torch.arange(count), 0)
    network = Issae(features.shape[1], settings.layers, classes).to(features.device)
    network.mean = features.mean(0)
    network.deviation = features.std(0) + 1e-2 * features.std() + 1e-6
    for depth in range(2):
        _pretrain(network, depth, settings, train, head)

    def loss(rows: Tensor, epoch: int) -> Tensor:
        return nn.functional.cross_entropy(network(train.inputs(rows, epoch)), train.truth[rows])

    network.requires_grad_(False)
    for layer in (network.output, *reversed(network.encoders)):
        layer.requires_grad_(True)
        optimiser = head_fitting.new_optimiser(network.parameters(), head, settings.rate)
        running = head_fitting.epochs(optimiser, loss, count, head)
        for _ in range(max(1, head.epochs // 2)):
            next(running)
    return network.eval()


def _pretrain(network: Issae, depth: int, settings: Hyperparameters, train: Samples, head: Head) -> None:
    """Train one encoder to reconstruct its input. The penalty grows while that improves, and shrinks otherwise."""
    encoder = network.encoders[depth]
    assert isinstance(encoder, nn.Linear)
    decoder = nn.Linear(encoder.out_features, encoder.in_features).to(encoder.weight.device)
    penalty = settings.penalty
    last = float("inf")
    errors: list[float] = []

    def loss(rows: Tensor, epoch: int) -> Tensor:
        with torch.no_grad():
            inputs = network.code(train.inputs(rows, epoch), depth)
        code = torch.sigmoid(encoder(inputs))
        error: Tensor = 0.5 * (decoder(code) - inputs).square().sum(1).mean()
        errors.append(error.item())
        return error + penalty * sparsity_penalty(code, settings.sparsity)

    optimiser = head_fitting.new_optimiser([*encoder.parameters(), *decoder.parameters()], head, settings.rate)
    running = head_fitting.epochs(optimiser, loss, len(train.truth), head)
    for _ in range(head.epochs):
        next(running)
        error = float(np.mean(errors))
        penalty = min(max(penalty * (1.05 if error < last else 0.7), settings.penalty / 10), settings.penalty * 10)
        last = error
        errors.clear()
