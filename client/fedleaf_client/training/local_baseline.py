"""The yardstick: the lab by itself, with the federation's recipe, batches, steps and schedule."""

from collections.abc import Callable, Sequence

import numpy as np

from fedleaf_client.training.state import TrainingState
from fedleaf_client.training.trainer import LocalTrainer


def train_alone(
    trainer: LocalTrainer, state: TrainingState, members: Sequence[str], advance: Callable[[], None]
) -> None:
    """Train from the pretrained backbones, going on from the training state's last round.

    A solved member needs no rounds: the lab finds its best fit at once.
    """
    backbones = trainer.extractor.backbones
    if not state.offsets.keys() >= set(members):
        state.restart({name: np.zeros(backbones[name].pin.length, np.float32) for name in members})
        for name in set(members) & set(trainer.extractor.spec.solved):
            state.offsets[name] = trainer.solver(name, state.heads).alone()
    trained = [name for name in state.offsets if not backbones[name].member.solved]
    for round_number in range(len(state.log.curve) + 1, (trainer.extractor.plan.rounds if trained else 1) + 1):
        state.begin_round(round_number)
        train_round(trainer, state, trained, round_number)
        if trainer.validation and trainer.holds_out(round_number):
            state.validate(state.offsets, round_number)
        state.save()
        advance()


def train_round(trainer: LocalTrainer, state: TrainingState, members: Sequence[str], round_number: int) -> None:
    """Train some members of a state for one round, by the lab itself."""
    result = trainer.train({name: state.offsets[name] for name in members}, round_number, state.heads, alone=True)
    if result.loss is not None and not np.isfinite(result.loss):
        raise FloatingPointError("training alone diverged")
    state.offsets = state.offsets | {name: state.offsets[name] + change for name, change in result.changes.items()}
    state.trained(round_number, result)
