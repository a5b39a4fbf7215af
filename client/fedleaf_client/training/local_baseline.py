"""The yardstick: the lab by itself, with the federation's recipe, batches, steps and schedule."""

from collections.abc import Callable, Sequence

import numpy as np

from fedleaf_client.training.state import TrainingState
from fedleaf_client.training.trainer import LocalTrainer


def train_alone(
    trainer: LocalTrainer, state: TrainingState, members: Sequence[str], advance: Callable[[], None]
) -> None:
    """Train from the pretrained backbones, going on from the training state's last round."""
    backbones = trainer.extractor.backbones
    if not state.offsets.keys() >= set(members):
        state.restart({name: np.zeros(backbones[name].pin.length, np.float32) for name in members})
    for round_number in range(len(state.log.curve) + 1, trainer.extractor.plan.rounds + 1):
        state.begin_round(round_number)
        result = trainer.train(state.offsets, round_number, state.heads, alone=True)
        if not np.isfinite(result.loss):
            raise FloatingPointError("training alone diverged")
        state.offsets = {name: state.offsets[name] + change for name, change in result.changes.items()}
        state.trained(round_number, result)
        if trainer.validation and trainer.holds_out(round_number):
            state.validate(state.offsets, round_number)
        state.save()
        advance()
