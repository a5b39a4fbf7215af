"""The yardstick: the lab by itself, with the federation's recipe, batches, steps and schedule."""

from collections.abc import Callable, Sequence

import numpy as np

from fedleaf_client.track import Scores, Track
from fedleaf_client.training.learner import Learner
from fedleaf_common import fusion_choice
from fedleaf_common.fusion_choice import Trial


def train_alone(learner: Learner, track: Track, members: Sequence[str], advance: Callable[[], None]) -> None:
    """Train from the pretrained backbones, going on from the track's last round."""
    backbones = learner.workshop.backbones
    track.offsets = track.offsets or {name: np.zeros(backbones[name].pin.length, np.float32) for name in members}
    for number in range(len(track.log.curve) + 1, learner.workshop.plan.rounds + 1):
        changes, loss = learner.train(track.offsets, number, track.heads_for(number))
        if not np.isfinite(loss):
            raise FloatingPointError("training alone diverged")
        track.offsets = {name: track.offsets[name] + change for name, change in changes.items()}
        track.trained(number, loss)
        if learner.validation and learner.holds_out(number):
            track.validate(track.offsets, number)
        track.save()
        advance()


def own_fusion(members: Sequence[str], scores: Scores) -> Trial:
    """Choose among the untuned rules on the lab's own validation photos."""
    fixed = fusion_choice.fixed_candidates(members, fusion_choice.member_sums(scores.probabilities, scores.truth))
    counts = fusion_choice.count(list(fixed.values()), scores.probabilities, scores.truth)
    return fusion_choice.choose(fusion_choice.trials_of(fixed, counts))
