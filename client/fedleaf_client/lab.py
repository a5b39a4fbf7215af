"""A lab's answer to each request."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedleaf_client.conclusion import OUTCOME_FILE, conclude
from fedleaf_client.track import Track
from fedleaf_client.training.export import Exporter
from fedleaf_client.training.learner import Learner
from fedleaf_common import fusion_choice, messages, names, updates
from fedleaf_common.messages import Counts, Done, Failure, LabError
from fedleaf_common.progress import Progress
from fedleaf_common.results import Kind

_WORKING_FILES: dict[Kind, str] = {"federated": "federated.safetensors", "alone": "alone.safetensors"}


@dataclass(frozen=True)
class Lab:
    """All that a lab must remember between messages is in `home`, so it survives a restart at any point."""

    learner: Learner
    home: Path
    exporter: Exporter
    progress: Progress
    generated: bool

    @property
    def name(self) -> str:
        return self.learner.collection.name

    @property
    def weight(self) -> int:
        return updates.lab_weight(len(self.learner.collection.on("train")))

    def describe(self, request: messages.Describe) -> messages.Profile:
        return messages.Profile(weight=self.weight, pins={n: b.pin for n, b in self.learner.workshop.backbones.items()})

    def train(self, request: messages.Train) -> messages.Update:
        self._check(request)
        learner, track, weight = self.learner, self._track("federated"), self.weight
        validation = track.validate(request.offsets, request.number - 1)
        changes, loss = learner.train(request.offsets, request.number)
        encoded = {
            name: updates.encode(change, limit=request.limits[name], levels=request.levels, weight=weight)
            for name, change in changes.items()
        }
        track.trained(request.number, loss)
        track.save()
        return messages.Update(
            pins=learner.workshop.digests,
            changes=encoded,
            energies=np.array([updates.energy(change, weight) for change in encoded.values()], np.int64),
            trained=names.sketch(learner.collection.classes[label].key for label in learner.own),
            validation=np.array(validation, np.int64),
        )

    def deliver(self, request: messages.Deliver) -> Done:
        self._check(request)
        messages.expect(request.trained, np.int16, names.SKETCH_SLOTS)
        learner, track = self.learner, self._track("federated")
        track.offsets = {name: request.offsets[name] for name in learner.workshop.backbones}
        track.predictable = [
            i for i, c in enumerate(learner.collection.classes) if names.in_sketch(c.key, request.trained)
        ]
        if not set(learner.own) <= set(track.predictable):
            raise LabError(Failure.NOT_TRAINED)
        track.validate(track.offsets, learner.workshop.plan.rounds)
        track.save()
        return Done()

    def score_members(self, request: messages.ScoreMembers) -> Counts:
        scores = self._track("federated").validation()
        return Counts(counts=fusion_choice.member_sums(scores.probabilities, scores.truth))

    def score_fusions(self, request: messages.ScoreFusions) -> Counts:
        scores = self._track("federated").validation()
        return Counts(counts=fusion_choice.count(request.candidates, scores.probabilities, scores.truth))

    def finish(self, request: messages.Finish) -> Done:
        if not (self.home / OUTCOME_FILE).exists():
            tracks = {k: self._track(k) for k in _WORKING_FILES if k == "federated" or self.learner.workshop.plan.alone}
            conclude(
                self.learner,
                tracks,
                request,
                home=self.home,
                exporter=self.exporter,
                progress=self.progress,
                generated=self.generated,
            )
        for name in _WORKING_FILES.values():
            (self.home / name).unlink(missing_ok=True)
        return Done()

    def _track(self, kind: Kind) -> Track:
        return Track(self.learner, self.home / _WORKING_FILES[kind])

    def _check(self, request: messages.Weights) -> None:
        workshop = self.learner.workshop
        if request.pins != workshop.digests:
            raise LabError(Failure.OTHER_BACKBONE)
        if request.offsets.keys() != workshop.backbones.keys():
            raise LabError(Failure.MALFORMED)
        for name, backbone in workshop.backbones.items():
            messages.expect(request.offsets[name], np.float16, backbone.pin.length)
