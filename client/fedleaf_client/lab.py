"""A lab's answer to each request about its photos, before any masking."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedleaf_client import transfer
from fedleaf_client.ensemble.members import Ensemble, Scores
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.finalisation import OUTCOME_FILE, finalise
from fedleaf_client.privacy.masking import Masker
from fedleaf_client.training.local_baseline import train_alone
from fedleaf_client.training.state import TrainingState, require_whole
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import updates
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names
from fedleaf_common.fusion import selection
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Contribution, Done, Failure, LabError, Part
from fedleaf_common.results import TrainingMode
from fedleaf_common.storage import files

if TYPE_CHECKING:
    from fedleaf_client.privacy.dp_trainer import DpTrainer

_KINDS: tuple[TrainingMode, ...] = ("federated", "alone")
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

    trainer: LocalTrainer
    home: Path
    exporter: Exporter | None
    progress: Progress
    generated: bool = False
    min_labs: int = 1
    masker: Masker | None = None
    privacy: "DpTrainer | None" = None
    on_finish: Callable[[messages.Finish], None] = lambda request: None

    @property
    def name(self) -> str:
        return self.trainer.dataset.name

    @property
    def weight(self) -> int:
        return updates.lab_weight(self.privacy.photos if self.privacy else len(self.trainer.dataset.on("train")))

    @property
    def parts(self) -> tuple[Part, ...]:
        return ("projection",) if self.privacy else ("tail", "projection")

    @property
    def names_classes(self) -> bool:
        return not self.trainer.extractor.plan.local_heads

    def within_memory(self, work: Callable[[], Any]) -> Any:
        """Every answer starts from what is on disk, so one that a full GPU cut short can be worked out again."""
        return self.trainer.extractor.within_memory(work)

    def require_whole_tracks(self) -> None:
        """Name a damaged training state before the run goes on, as the others would else finish without this lab."""
        if not (self.home / OUTCOME_FILE).exists():
            for kind in _KINDS:
                require_whole(self._files(kind)[0])

    def describe(self, request: messages.Describe) -> messages.Profile:
        extractor = self.trainer.extractor
        return messages.Profile(
            weight=self.weight,
            pins={name: backbone.pin for name, backbone in extractor.backbones.items()},
            reach={
                name: updates.reach(b.member, extractor.spec.recipe_of(name).training)
                for name, b in extractor.backbones.items()
            },
            members=extractor.spec.members,
            parts=self.parts,
            min_labs=self.min_labs,
            noise=self.privacy.count_noise if self.privacy else 0,
        )

    def train(self, request: messages.Train) -> Contribution:
        trainer, state = self.trainer, self._state("federated")
        offsets = transfer.offsets_in(trainer.extractor, request)
        if not offsets:
            raise LabError(Failure.OTHER_BACKBONE)
        if not request.limits.keys() >= offsets.keys():
            raise LabError(Failure.MALFORMED)
        if not request.after < request.number <= trainer.extractor.plan.rounds:
            raise LabError(Failure.POLICY, "The server asked for a round beyond those that it announced.")
        if self.masker:
            transfer.require_fine_scale(trainer.extractor, request, offsets)
        heads = state.heads_for(request.number)
        self._score(state, offsets, request)
        changes, loss = (self.privacy or trainer).train(offsets, request.number, heads)
        arrays = transfer.encoded(trainer.extractor, changes, request, weight=self.weight, parts=self.parts)
        state.trained(request.number, loss)
        state.save()
        # The filter speaks for the naming backbones, so only a lab that trains them all can add to it.
        named = offsets.keys() >= set(request.naming) and self.names_classes
        trained = names.sketch(trainer.dataset.classes[label].key for label in trainer.own if named)
        return Contribution(arrays=arrays | {"trained": names.blinded(trained)} | self._health(state, offsets))

    def deliver(self, request: messages.Deliver) -> messages.Receipt:
        """Take the final backbones.

        Which of them know the lab's classes matters only in `finish`. If it showed in this reply or in a later count,
        the server could test one lab's class names, or set that lab's counts apart from its circle's.
        """
        messages.expect(request.trained, np.int16, names.SKETCH_SLOTS)
        trainer, state = self.trainer, self._state("federated")
        shared = transfer.offsets_in(trainer.extractor, request)
        state.offsets = shared
        by_name = self.names_classes and shared.keys() & {*request.naming} & {*trainer.extractor.spec.anchored}
        keys = [leaf_class.key for leaf_class in trainer.dataset.classes] if by_name else []
        known = {label for label, key in enumerate(keys) if names.in_sketch(key, request.trained)}
        untrained = [name for name in shared if name not in request.contributed]
        if len(untrained) == len(shared) and known.issuperset(trainer.own):
            untrained = []  # The lab came too late to train, but others trained all its classes.
        files.save(self.home / _UNTRAINED_FILE, _Untrained(backbones=untrained))
        state.log.predictable = sorted(known.union(trainer.own))
        state.log.delivered = request.identity
        self._score(state, state.offsets, request)
        state.log.local = [name for name in trainer.extractor.backbones if name not in state.offsets]
        if state.log.local:
            state.complete_from(self._train_alone(state.log.local))
        ensemble = self._ensemble("federated", state)
        ensemble.fit()
        state.save()
        tunes = not self.privacy and self._may_count(state) and len(ensemble.validation().truth) > 0
        return messages.Receipt(tunes=tunes, members=ensemble.spec.members, fusion=ensemble.spec.fusion)

    def review(self, request: messages.Review) -> Contribution:
        state = self._delivered(request)
        if request.after > self.trainer.extractor.plan.rounds:
            raise LabError(Failure.MALFORMED)
        return Contribution(arrays=self._health(state, _shared_offsets(state)))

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
            ensembles: dict[TrainingMode, Ensemble] = {"federated": self._final_ensemble()}
            if self.trainer.extractor.plan.alone:
                ensembles["alone"] = self._ensemble("alone", self._train_alone([]))
                ensembles["alone"].fit()
            finalise(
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

    def _state(self, kind: TrainingMode) -> TrainingState:
        return TrainingState(self.trainer, self._files(kind)[0])

    def _ensemble(self, kind: TrainingMode, state: TrainingState) -> Ensemble:
        return Ensemble(self.trainer, state, self._files(kind)[1])

    def _final_ensemble(self) -> Ensemble:
        """The delivered backbones, with the lab's own in place of any that do not know its classes."""
        state, path = self._state("federated"), self.home / _UNTRAINED_FILE
        untrained = files.load(_Untrained, path).backbones if path.exists() else []
        if set(untrained) <= set(state.log.local):
            return self._ensemble("federated", state)
        self.progress.note(f"{self.name} completed no round of {', '.join(untrained)}, and uses its own training.")
        state.offsets = {name: offset for name, offset in state.offsets.items() if name not in untrained}
        state.log.local = [name for name in self.trainer.extractor.backbones if name in (*state.log.local, *untrained)]
        if not _shared_offsets(state):
            state.log.predictable = self.trainer.own
        state.complete_from(self._train_alone(state.log.local))
        state.log.delivered = f"{state.log.delivered} with local backbones"  # So that the heads are fitted anew.
        ensemble = self._ensemble("federated", state)
        ensemble.fit()
        state.save()
        return ensemble

    def _files(self, kind: TrainingMode) -> tuple[Path, Path]:
        return self.home / f"{kind}.safetensors", self.home / f"{kind}-heads.safetensors"

    def _train_alone(self, at_least: list[str]) -> TrainingState:
        extractor, state = self.trainer.extractor, self._state("alone")
        with self.progress.bar(f"{self.name} alone", extractor.plan.rounds, len(state.log.curve)) as advance:
            train_alone(self.trainer, state, list(extractor.backbones) if extractor.plan.alone else at_least, advance)
        return state

    def _score(self, state: TrainingState, offsets: Mapping[str, Floats], request: messages.Weights) -> None:
        state.validate(offsets, request.after)
        if not request.all_moved:
            state.log.score = 0, 0

    def _health(self, state: TrainingState, offsets: Mapping[str, Floats]) -> dict[str, Integers]:
        """What the server needs to notice a collapse."""
        right, scored = score = state.log.score
        if self.privacy:
            return {"validation": np.array(self.privacy.counts(score, offsets), np.int64)}
        if self.masker:
            return {"validation": np.array(score, np.int64)}
        fall = round(100 * (state.log.best - right / scored)) if scored else 0
        return {"validation": np.array(score, np.int64), "fall": np.array([fall], np.int64)}

    def _delivered(self, request: messages.AboutDelivered) -> TrainingState:
        """The state with the delivery that a question names. A file of format 1 does not say which it holds."""
        state = self._state("federated")
        if not state.offsets or state.log.delivered not in (None, request.delivered):
            raise LabError(Failure.MALFORMED)
        if not self._may_count(state):
            raise LabError(Failure.OTHER_BACKBONE, "The server asked for counts of backbones that it did not deliver.")
        return state

    def _may_count(self, state: TrainingState) -> bool:
        """Whether the lab's counts are those of the delivered weights. Any others would be no cover for its circle."""
        return self.masker is None or any(offset.any() for offset in _shared_offsets(state).values())

    def _scores_for_server(self, request: messages.AboutDelivered) -> Scores:
        """A lab with nothing to add refuses: zeros would pass for cover, and leave its peers' counts exposed."""
        scores = self._ensemble("federated", self._delivered(request)).validation()
        if self.privacy or not len(scores.truth):
            raise LabError(Failure.POLICY, "The server asked for fusion counts, which this lab does not give.")
        return scores


def _shared_offsets(state: TrainingState) -> dict[str, Floats]:
    return {name: offset for name, offset in state.offsets.items() if name not in state.log.local}
