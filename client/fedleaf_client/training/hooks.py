"""The seam for changing how a lab trains in a round, as FedProx and SCAFFOLD do."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor, nn


@dataclass(frozen=True)
class LocalRound:
    """One lab's training of one backbone in one federated round, which `number` counts from 1.

    `parameters` are the weights that train and are averaged, by name, and `start` their values when the round began.
    A parameter that stands for a few channels of a frozen layer counts `gains[name]` times in that layer's output.

    The last three are for a `stateful` hook, and are empty until it fills them:
    state: what this lab keeps for this backbone. It comes back in the lab's next round.
    to_average: what this lab gives to the mean over labs. Fill it in every round.
    averaged: for each key, the mean of the labs' latest `to_average`, weighted as their updates are.
    """

    lab: str
    backbone: str
    number: int
    steps: int
    parameters: dict[str, nn.Parameter]
    start: dict[str, Tensor]
    gains: dict[str, float]
    state: dict[str, Tensor] = field(default_factory=dict)
    to_average: dict[str, Tensor] = field(default_factory=dict)
    averaged: dict[str, Tensor] = field(default_factory=dict)


class TrainingHook:
    """A change to local training. Override what you need. Training alone, the yardstick, calls no hook.

    One object serves all labs. Whatever must outlast a round belongs in `LocalRound.state`, which is stored with the
    run. Set `stateful` to use that, or `to_average`.
    """

    stateful: ClassVar[bool] = False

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
        """Add the gradient of the proximal term."""
        for name, weight in local.parameters.items():
            assert weight.grad is not None
            weight.grad.add_(weight.detach() - local.start[name], alpha=self.mu * local.gains[name] ** 2)
