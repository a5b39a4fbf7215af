"""The yardstick: the lab by itself, with the federation's recipe, batches, steps and schedule."""

from collections.abc import Callable

import numpy as np

from fedleaf_client.track import Track
from fedleaf_client.training.learner import Learner
from fedleaf_common import fusion_choice
from fedleaf_common.fusion import Fusion


def train_alone(learner: Learner, track: Track, advance: Callable[[], None]) -> Fusion:
    """Train from the pretrained backbones, going on from the track's last round, and choose a fusion rule."""
    backbones = learner.workshop.backbones
    track.offsets = track.offsets or {name: np.zeros(b.pin.length, np.float32) for name, b in backbones.items()}
    for number in range(len(track.curve) + 1, learner.workshop.plan.rounds + 1):
        changes, loss = learner.train(track.offsets, number)
        if not np.isfinite(loss):
            raise FloatingPointError("training alone diverged")
        track.offsets = {name: track.offsets[name] + change for name, change in changes.items()}
        track.trained(number, loss)
        track.validate(track.offsets, number)
        track.save()
        advance()
    scores = track.validation()
    fixed = fusion_choice.fixed_candidates(
        list(backbones), fusion_choice.member_sums(scores.probabilities, scores.truth)
    )
    counts = fusion_choice.count(list(fixed.values()), scores.probabilities, scores.truth)
    return fusion_choice.choose(fusion_choice.trials_of(fixed, counts)).fusion
