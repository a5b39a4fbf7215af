"""The yardstick: the lab by itself, with the federation's recipe, batches, steps and schedule."""

from collections.abc import Callable, Sequence

import numpy as np

from fedleaf_client.training.state import Track
from fedleaf_client.training.trainer import Learner


def train_alone(learner: Learner, track: Track, members: Sequence[str], advance: Callable[[], None]) -> None:
    """Train from the pretrained backbones, going on from the track's last round."""
    backbones = learner.workshop.backbones
    if not track.offsets.keys() >= set(members):
        track.restart({name: np.zeros(backbones[name].pin.length, np.float32) for name in members})
    for number in range(len(track.log.curve) + 1, learner.workshop.plan.rounds + 1):
        changes, loss = learner.train(track.offsets, number, track.heads_for(number), alone=True)
        if not np.isfinite(loss):
            raise FloatingPointError("training alone diverged")
        track.offsets = {name: track.offsets[name] + change for name, change in changes.items()}
        track.trained(number, loss)
        if learner.validation and learner.holds_out(number):
            track.validate(track.offsets, number)
        track.save()
        advance()
