"""Weights on their way in, checked, and changes on their way out, as integers."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedleaf_client.training.features import FeatureExtractor
from fedleaf_common import schedule, updates
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Failure, LabError
from fedleaf_common.updates import Part, UpdateKey

_MIN_LEVELS = 2
_FEWEST_LEVELS = updates.levels_for(updates.MAX_LABS * updates.MAX_LAB_WEIGHT)


def offsets_in(extractor: FeatureExtractor, request: messages.Weights) -> dict[str, Floats]:
    """Return the offsets of the lab's shared backbones, checked against the digests that all labs were given."""
    offsets = {}
    for name, backbone in extractor.backbones.items():
        if name in extractor.offered and request.pins.get(name) == extractor.digests[name]:
            sent = request.offsets.get(name)
            if request.digests.get(name) != (None if sent is None else messages.array_digest(sent)):
                raise LabError(Failure.MALFORMED)
            offsets[name] = np.zeros(backbone.pin.length, updates.OFFSET) if sent is None else sent
            messages.expect(offsets[name], updates.OFFSET, backbone.pin.length)
            if sent is not None and not (sent.any() and np.isfinite(sent).all()):
                raise LabError(Failure.MALFORMED)
    return offsets


def require_fine_scale(extractor: FeatureExtractor, request: messages.Train, backbones: Iterable[str]) -> None:
    """Refuse a scale on which this lab's change would round to zero, and leave a peer's alone in the sum."""
    lr_scale = schedule.lr_scale(request.number, extractor.plan.rounds)
    for name in backbones:
        if extractor.backbones[name].member.solved:
            if request.limits[name] > updates.SOLVED_REACH or request.levels < _FEWEST_LEVELS:
                raise LabError(Failure.POLICY, f"The server's scale for {name} is too coarse for a solved member.")
            continue
        training = extractor.spec.recipe_of(name).training
        rate = min(extractor.backbones[name].member.learning_rate, training.projection_learning_rate)
        if request.levels * lr_scale * rate * training.min_steps / request.limits[name] < _MIN_LEVELS:
            raise LabError(Failure.POLICY, f"The server's scale for {name} is too coarse for this lab's recipe.")


def encoded(
    extractor: FeatureExtractor,
    changes: Mapping[str, Floats],
    request: messages.Train,
    *,
    weight: int,
    parts: Sequence[Part],
) -> dict[str, Integers]:
    """Return a round's changes as the arrays that are summed: for each part trained, its integers and their energy."""
    arrays: dict[str, Integers] = {}
    for name, change in changes.items():
        whole = updates.encode(change, limit=request.limits[name], levels=request.levels, weight=weight)
        spans = extractor.backbones[name].pin.parts
        for key in (UpdateKey(part, name) for part in parts if part in spans):
            piece = whole[spans[key.part]]
            arrays[key.change] = piece
            arrays[key.energy] = np.array([updates.energy(piece, weight)], np.int64)
    return arrays
