"""A lab's answer to each request about its photos, before any masking."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedleaf_client.conclusion import OUTCOME_FILE, conclude
from fedleaf_client.masker import Masker
from fedleaf_client.track import Scores, Track
from fedleaf_client.training.export import Exporter
from fedleaf_client.training.learner import Learner
from fedleaf_common import fusion_choice, messages, names, schedule, updates
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.messages import Contribution, Done, Failure, LabError, Part
from fedleaf_common.progress import Progress
from fedleaf_common.results import Kind

if TYPE_CHECKING:
    from fedleaf_client.privacy.releases import Releases

_MIN_LEVELS = 2
_WORKING_FILES: dict[Kind, str] = {"federated": "federated.safetensors", "alone": "alone.safetensors"}


@dataclass(frozen=True)
class Lab:
    """All that a lab must remember between messages is on disk, so it survives a restart at any point.

    With a `masker`, no sum gets its values unmasked. With `privacy`, all that its photos affect is noisy.
    """

    learner: Learner
    home: Path
    exporter: Exporter
    progress: Progress
    generated: bool = False
    masker: Masker | None = None
    privacy: "Releases | None" = None
    on_finish: Callable[[messages.Finish], None] = lambda request: None

    @property
    def name(self) -> str:
        return self.learner.collection.name

    @property
    def weight(self) -> int:
        return updates.lab_weight(self.privacy.photos if self.privacy else len(self.learner.collection.on("train")))

    @property
    def parts(self) -> tuple[Part, ...]:
        return ("projection",) if self.privacy else ("tail", "projection")

    @property
    def names_classes(self) -> bool:
        return not self.learner.workshop.plan.local_heads

    def describe(self, request: messages.Describe) -> messages.Profile:
        workshop = self.learner.workshop
        return messages.Profile(
            weight=self.weight,
            pins={name: backbone.pin for name, backbone in workshop.backbones.items()},
            reach={name: updates.reach(b.member, workshop.recipe.training) for name, b in workshop.backbones.items()},
            parts=self.parts,
            min_labs=self.masker.min_labs if self.masker else 1,
            noise=self.privacy.count_noise if self.privacy else 0,
        )

    def train(self, request: messages.Train) -> Contribution:
        learner, offsets, track = self.learner, self._offsets(request), self._track("federated")
        if not offsets:
            raise LabError(Failure.OTHER_BACKBONE)
        if not request.after < request.number <= learner.workshop.plan.rounds:
            raise LabError(Failure.POLICY, "The server asked for a round beyond those that it announced.")
        if self.masker:
            self._require_fine_scale(request, offsets)
        heads = track.heads_for(request.number)
        self._score(track, offsets, request)
        changes, loss = (self.privacy or learner).train(offsets, request.number, heads)
        arrays = self._encoded(changes, request)
        track.trained(request.number, loss)
        track.save()
        # The filter speaks for every shared backbone, so only a lab that trains them all can add to it.
        named = offsets.keys() == request.pins.keys() and self.names_classes
        trained = names.sketch(learner.collection.classes[label].key for label in learner.own if named)
        return Contribution(arrays=arrays | {"trained": names.blinded(trained)} | self._health(track, offsets))

    def deliver(self, request: messages.Deliver) -> messages.Receipt:
        """A lab that came too late to train can still use backbones into which others trained all its classes."""
        messages.expect(request.trained, np.int16, names.SKETCH_SLOTS)
        learner, track, shared = self.learner, self._track("federated"), self._offsets(request)
        track.offsets = {n: offset for n, offset in shared.items() if n in request.contributed} or shared
        by_name = bool(shared) and self.names_classes
        known = {
            i for i, c in enumerate(learner.collection.classes) if by_name and names.in_sketch(c.key, request.trained)
        }
        if shared and not shared.keys() & set(request.contributed) and not known.issuperset(learner.own):
            raise LabError(Failure.NOT_TRAINED)
        track.log.predictable = sorted(known.union(learner.own))
        track.log.delivered = request.identity
        self._score(track, track.offsets, request)
        track.save()
        return messages.Receipt(tunes=not self.privacy and self._tuning_scores(track) is not None)

    def review(self, request: messages.Review) -> Contribution:
        track = self._delivered(request)
        if request.after > self.learner.workshop.plan.rounds:
            raise LabError(Failure.MALFORMED)
        return Contribution(arrays=self._health(track, track.offsets))

    def score_members(self, request: messages.ScoreMembers) -> Contribution:
        scores = self._scores_for_server(request)
        return Contribution(arrays={"counts": fusion_choice.member_sums(scores.probabilities, scores.truth)})

    def score_fusions(self, request: messages.ScoreFusions) -> Contribution:
        scores = self._scores_for_server(request)
        if any(len(candidate.weights) != len(scores.probabilities) for candidate in request.candidates):
            raise LabError(Failure.MALFORMED)
        counts = fusion_choice.count(request.candidates, scores.probabilities, scores.truth)
        return Contribution(arrays={"counts": counts})

    def finish(self, request: messages.Finish) -> Done:
        if not (self.home / OUTCOME_FILE).exists():
            conclude(
                self.learner,
                self._track("federated"),
                self._track("alone"),
                request.tuning,
                home=self.home,
                exporter=self.exporter,
                progress=self.progress,
                generated=self.generated,
                privacy=self.privacy.spend() if self.privacy else None,
            )
        self.on_finish(request)
        for name in _WORKING_FILES.values():
            (self.home / name).unlink(missing_ok=True)
        if self.masker:
            self.masker.close()
        if self.privacy:
            self.privacy.close()
        return Done()

    def _track(self, kind: Kind) -> Track:
        return Track(self.learner, self.home / _WORKING_FILES[kind])

    def _offsets(self, request: messages.Weights) -> dict[str, Floats]:
        """The lab's backbones that the run shares, checked against the digests that all labs were given."""
        workshop, offsets = self.learner.workshop, {}
        for name, backbone in workshop.backbones.items():
            if request.pins.get(name) == workshop.digests[name]:
                sent = request.offsets.get(name)
                if request.digests.get(name) != (None if sent is None else messages.array_digest(sent)):
                    raise LabError(Failure.MALFORMED)
                offsets[name] = np.zeros(backbone.pin.length, updates.OFFSET) if sent is None else sent
                messages.expect(offsets[name], updates.OFFSET, backbone.pin.length)
                if sent is not None and not (sent.any() and np.isfinite(sent).all()):
                    raise LabError(Failure.MALFORMED)
        return offsets

    def _require_fine_scale(self, request: messages.Train, backbones: Iterable[str]) -> None:
        """On too coarse a scale this lab's change would round to zero, and leave a peer's alone in the sum."""
        workshop = self.learner.workshop
        training, pace = workshop.recipe.training, schedule.pace(request.number, workshop.plan.rounds)
        for name in backbones:
            rate = min(workshop.backbones[name].member.learning_rate, training.projection_learning_rate)
            if request.levels * pace * rate * training.min_steps / request.limits[name] < _MIN_LEVELS:
                raise LabError(Failure.POLICY, f"The server's scale for {name} is too coarse for this lab's recipe.")

    def _encoded(self, changes: Mapping[str, Floats], request: messages.Train) -> dict[str, Integers]:
        arrays: dict[str, Integers] = {}
        for name, change in changes.items():
            encoded = updates.encode(change, limit=request.limits[name], levels=request.levels, weight=self.weight)
            for part in self.parts:
                arrays[f"{part}/{name}"] = piece = encoded[self.learner.workshop.backbones[name].pin.parts[part]]
                arrays[f"energy/{part}/{name}"] = np.array([updates.energy(piece, self.weight)], np.int64)
        return arrays

    def _score(self, track: Track, offsets: Mapping[str, Floats], request: messages.Weights) -> None:
        track.validate(offsets, request.after)
        if not request.all_moved:
            track.log.score = 0, 0

    def _health(self, track: Track, offsets: Mapping[str, Floats]) -> dict[str, Integers]:
        """What the server needs to notice a collapse."""
        right, scored = score = track.log.score
        if self.privacy:
            return {"validation": np.array(self.privacy.counts(score, offsets), np.int64)}
        fall = round(100 * (track.log.best - right / scored)) if scored else 0
        return {"validation": np.array(score, np.int64), "fall": np.array([fall], np.int64)}

    def _delivered(self, request: messages.AboutDelivered) -> Track:
        """A working file of format 1 does not say which delivery it holds."""
        track = self._track("federated")
        if not track.offsets or track.log.delivered not in (None, request.delivered):
            raise LabError(Failure.MALFORMED)
        return track

    def _tuning_scores(self, track: Track) -> Scores | None:
        scores, whole = track.validation(), track.offsets.keys() == self.learner.workshop.backbones.keys()
        return scores if whole and len(scores.truth) else None

    def _scores_for_server(self, request: messages.AboutDelivered) -> Scores:
        """A lab with nothing to add refuses: zeros would pass for cover, and leave its peers' counts exposed."""
        scores = None if self.privacy else self._tuning_scores(self._delivered(request))
        if scores is None:
            raise LabError(Failure.POLICY, "The server asked for fusion counts, which this lab does not give.")
        return scores
