"""The seam for changing how a lab trains in a round, as FedProx and SCAFFOLD do."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class LocalRound:
    """One lab's training of one backbone in one federated round.

    `parameters` are the weights that train and are averaged, by name, and `start` their values when the round began.
    A parameter that stands for a few channels of a frozen layer counts `gains[name]` times in that layer's output.
    """

    lab: str
    backbone: str
    number: int
    steps: int
    parameters: dict[str, nn.Parameter]
    start: dict[str, Tensor]
    gains: dict[str, float]


class TrainingHook:
    """A change to local training. Override what you need. Training alone, the yardstick, calls no hook."""

    def before_round(self, local: LocalRound) -> None:
        """Called once the shared weights are loaded."""

    def before_step(self, local: LocalRound) -> None:
        """Called when the gradients are ready, and may change them."""

    def after_round(self, local: LocalRound) -> None:
        """Called after the last step, before the change is measured."""


class FedProx(TrainingHook):
    """FedProx (Li et al., 2020): the loss gains mu/2 times the squared distance from the round's start."""

    def __init__(self, mu: float = 0.1) -> None:
        self.mu = mu

    def before_step(self, local: LocalRound) -> None:
        for name, weight in local.parameters.items():
            assert weight.grad is not None
            weight.grad.add_(weight.detach() - local.start[name], alpha=self.mu * local.gains[name] ** 2)
