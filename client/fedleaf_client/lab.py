"""A lab's answer to each request about its photos, before any masking."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedleaf_client import transfer
from fedleaf_client.ensemble.members import Ensemble, Scores
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.finalisation import OUTCOME_FILE, conclude
from fedleaf_client.privacy.masking import Masker
from fedleaf_client.training.local_baseline import train_alone
from fedleaf_client.training.state import Track, require_whole
from fedleaf_client.training.trainer import Learner
from fedleaf_common import updates
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names
from fedleaf_common.fusion import selection
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Contribution, Done, Failure, LabError, Part
from fedleaf_common.results import Kind
from fedleaf_common.storage import files

if TYPE_CHECKING:
    from fedleaf_client.privacy.dp_trainer import Releases

_KINDS: tuple[Kind, ...] = ("federated", "alone")
_UNTRAINED_FILE = "untrained.json"


class _Untrained(files.Stored):
    """The delivered backbones that do not know this lab's classes. Its model gets those that it trained alone."""

    backbones: list[str]


@dataclass(frozen=True)
class Lab:
    """All that a lab must remember between messages is on disk, so it survives a restart at any point.

    Without an `exporter` it writes no model. With a `masker`, no sum gets its values unmasked.
    With `privacy`, all that its photos affect is noisy.
    """

    learner: Learner
    home: Path
    exporter: Exporter | None
    progress: Progress
    generated: bool = False
    min_labs: int = 1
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

    def within_memory(self, work: Callable[[], Any]) -> Any:
        """Every answer starts from what is on disk, so one that a full GPU cut short can be worked out again."""
        return self.learner.workshop.within_memory(work)

    def require_whole_tracks(self) -> None:
        """Name a damaged track before the run goes on. Later, the others would train and finish without this lab."""
        if not (self.home / OUTCOME_FILE).exists():
            for kind in _KINDS:
                require_whole(self._files(kind)[0])

    def describe(self, request: messages.Describe) -> messages.Profile:
        workshop = self.learner.workshop
        return messages.Profile(
            weight=self.weight,
            pins={name: backbone.pin for name, backbone in workshop.backbones.items()},
            reach={
                name: updates.reach(b.member, workshop.design.recipe_of(name).training)
                for name, b in workshop.backbones.items()
            },
            members=workshop.design.members,
            parts=self.parts,
            min_labs=self.min_labs,
            noise=self.privacy.count_noise if self.privacy else 0,
        )

    def train(self, request: messages.Train) -> Contribution:
        learner, track = self.learner, self._track("federated")
        offsets = transfer.offsets_in(learner.workshop, request)
        if not offsets:
            raise LabError(Failure.OTHER_BACKBONE)
        if not request.limits.keys() >= offsets.keys():
            raise LabError(Failure.MALFORMED)
        if not request.after < request.number <= learner.workshop.plan.rounds:
            raise LabError(Failure.POLICY, "The server asked for a round beyond those that it announced.")
        if self.masker:
            transfer.require_fine_scale(learner.workshop, request, offsets)
        heads = track.heads_for(request.number)
        self._score(track, offsets, request)
        changes, loss = (self.privacy or learner).train(offsets, request.number, heads)
        arrays = transfer.encoded(learner.workshop, changes, request, weight=self.weight, parts=self.parts)
        track.trained(request.number, loss)
        track.save()
        # The filter speaks for the naming backbones, so only a lab that trains them all can add to it.
        named = offsets.keys() >= set(request.naming) and self.names_classes
        trained = names.sketch(learner.collection.classes[label].key for label in learner.own if named)
        return Contribution(arrays=arrays | {"trained": names.blinded(trained)} | self._health(track, offsets))

    def deliver(self, request: messages.Deliver) -> messages.Receipt:
        """Take the final backbones.

        Which of them know the lab's classes matters only in `finish`. If it showed in this reply or in a later count,
        the server could test one lab's class names, or set that lab's counts apart from its circle's.
        """
        messages.expect(request.trained, np.int16, names.SKETCH_SLOTS)
        learner, track = self.learner, self._track("federated")
        shared = transfer.offsets_in(learner.workshop, request)
        track.offsets = shared
        by_name = self.names_classes and shared.keys() & {*request.naming} & {*learner.workshop.design.anchored}
        keys = [leaf_class.key for leaf_class in learner.collection.classes] if by_name else []
        known = {label for label, key in enumerate(keys) if names.in_sketch(key, request.trained)}
        untrained = [name for name in shared if name not in request.contributed]
        if len(untrained) == len(shared) and known.issuperset(learner.own):
            untrained = []  # The lab came too late to train, but others trained all its classes.
        files.save(self.home / _UNTRAINED_FILE, _Untrained(backbones=untrained))
        track.log.predictable = sorted(known.union(learner.own))
        track.log.delivered = request.identity
        self._score(track, track.offsets, request)
        track.log.local = [name for name in learner.workshop.backbones if name not in track.offsets]
        if track.log.local:
            track.complete_from(self._train_alone(track.log.local))
        ensemble = self._ensemble("federated", track)
        ensemble.fit()
        track.save()
        tunes = not self.privacy and self._may_count(track) and len(ensemble.validation().truth) > 0
        return messages.Receipt(tunes=tunes, members=ensemble.design.members, fusion=ensemble.design.fusion)

    def review(self, request: messages.Review) -> Contribution:
        track = self._delivered(request)
        if request.after > self.learner.workshop.plan.rounds:
            raise LabError(Failure.MALFORMED)
        return Contribution(arrays=self._health(track, _shared_offsets(track)))

    def score_members(self, request: messages.ScoreMembers) -> Contribution:
        scores = self._scores_for_server(request)
        return Contribution(arrays={"counts": selection.member_sums(scores.probabilities, scores.truth)})

    def score_fusions(self, request: messages.ScoreFusions) -> Contribution:
        scores = self._scores_for_server(request)
        if any(len(candidate.weights) != len(scores.probabilities) for candidate in request.candidates):
            raise LabError(Failure.MALFORMED)
        counts = selection.count(request.candidates, scores.probabilities, scores.truth)
        return Contribution(arrays={"counts": counts})

    def finish(self, request: messages.Finish) -> Done:
        if not (self.home / OUTCOME_FILE).exists():
            ensembles: dict[Kind, Ensemble] = {"federated": self._final_ensemble()}
            if self.learner.workshop.plan.alone:
                ensembles["alone"] = self._ensemble("alone", self._train_alone([]))
                ensembles["alone"].fit()
            conclude(
                ensembles,
                request.tuning,
                home=self.home,
                exporter=self.exporter,
                generated=self.generated,
                privacy=self.privacy.spend() if self.privacy else None,
                rounds=request.rounds,
            )
        self.on_finish(request)
        for kind in _KINDS:
            for path in self._files(kind):
                files.remove(path)
        (self.home / _UNTRAINED_FILE).unlink(missing_ok=True)
        if self.masker:
            self.masker.close()
        if self.privacy:
            self.privacy.close()
        return Done()

    def _track(self, kind: Kind) -> Track:
        return Track(self.learner, self._files(kind)[0])

    def _ensemble(self, kind: Kind, track: Track) -> Ensemble:
        return Ensemble(self.learner, track, self._files(kind)[1])

    def _final_ensemble(self) -> Ensemble:
        """The delivered backbones, with the lab's own in place of any that do not know its classes."""
        track, path = self._track("federated"), self.home / _UNTRAINED_FILE
        untrained = files.load(_Untrained, path).backbones if path.exists() else []
        if set(untrained) <= set(track.log.local):
            return self._ensemble("federated", track)
        self.progress.note(f"{self.name} completed no round of {', '.join(untrained)}, and uses its own training.")
        track.offsets = {name: offset for name, offset in track.offsets.items() if name not in untrained}
        track.log.local = [name for name in self.learner.workshop.backbones if name in (*track.log.local, *untrained)]
        if not _shared_offsets(track):
            track.log.predictable = self.learner.own
        track.complete_from(self._train_alone(track.log.local))
        track.log.delivered = f"{track.log.delivered} with local backbones"  # So that the heads are fitted anew.
        ensemble = self._ensemble("federated", track)
        ensemble.fit()
        track.save()
        return ensemble

    def _files(self, kind: Kind) -> tuple[Path, Path]:
        return self.home / f"{kind}.safetensors", self.home / f"{kind}-heads.safetensors"

    def _train_alone(self, at_least: list[str]) -> Track:
        workshop, track = self.learner.workshop, self._track("alone")
        with self.progress.bar(f"{self.name} alone", workshop.plan.rounds, len(track.log.curve)) as advance:
            train_alone(self.learner, track, list(workshop.backbones) if workshop.plan.alone else at_least, advance)
        return track

    def _score(self, track: Track, offsets: Mapping[str, Floats], request: messages.Weights) -> None:
        track.validate(offsets, request.after)
        if not request.all_moved:
            track.log.score = 0, 0

    def _health(self, track: Track, offsets: Mapping[str, Floats]) -> dict[str, Integers]:
        """What the server needs to notice a collapse."""
        right, scored = score = track.log.score
        if self.privacy:
            return {"validation": np.array(self.privacy.counts(score, offsets), np.int64)}
        if self.masker:
            return {"validation": np.array(score, np.int64)}
        fall = round(100 * (track.log.best - right / scored)) if scored else 0
        return {"validation": np.array(score, np.int64), "fall": np.array([fall], np.int64)}

    def _delivered(self, request: messages.AboutDelivered) -> Track:
        """The track with the delivery that a question names. A working file of format 1 does not say which it holds."""
        track = self._track("federated")
        if not track.offsets or track.log.delivered not in (None, request.delivered):
            raise LabError(Failure.MALFORMED)
        if not self._may_count(track):
            raise LabError(Failure.OTHER_BACKBONE, "The server asked for counts of backbones that it did not deliver.")
        return track

    def _may_count(self, track: Track) -> bool:
        """Whether the lab's counts are those of the delivered weights. Any others would be no cover for its circle."""
        return self.masker is None or any(offset.any() for offset in _shared_offsets(track).values())

    def _scores_for_server(self, request: messages.AboutDelivered) -> Scores:
        """A lab with nothing to add refuses: zeros would pass for cover, and leave its peers' counts exposed."""
        scores = self._ensemble("federated", self._delivered(request)).validation()
        if self.privacy or not len(scores.truth):
            raise LabError(Failure.POLICY, "The server asked for fusion counts, which this lab does not give.")
        return scores


def _shared_offsets(track: Track) -> dict[str, Floats]:
    return {name: offset for name, offset in track.offsets.items() if name not in track.log.local}
