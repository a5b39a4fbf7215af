"""A lab's answer to each request about its photos, before any masking."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedleaf_client import transfer
from fedleaf_client.ensemble import evidence
from fedleaf_client.ensemble.finishing import Finishing, finish_solved, finish_trained
from fedleaf_client.ensemble.members import Ensemble, Scores
from fedleaf_client.ensemble.selection import select
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.finalisation import OUTCOME_FILE, finalise
from fedleaf_client.privacy.masking import Masker
from fedleaf_client.training.local_baseline import train_alone
from fedleaf_client.training.state import TrainingState, require_whole
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import moments, updates
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes import names
from fedleaf_common.fusion import selection
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Contribution, Done, Failure, LabError, Part
from fedleaf_common.results import CurvePoint, TrainingMode
from fedleaf_common.storage import files

if TYPE_CHECKING:
    from fedleaf_client.privacy.dp_trainer import DpTrainer

_MODES: tuple[TrainingMode, ...] = ("federated", "alone")
_UNTRAINED_FILE = "untrained.json"


class _Untrained(files.Stored):
    """The delivered backbones that do not know this lab's classes. It finishes those, or trains its own."""

    backbones: list[str]


@dataclass(frozen=True)
class Lab:
    """One lab in one run. All that it must remember between messages is on disk, so it survives any restart.

    Without an `exporter` it writes no model. With a `masker`, no sum gets its values unmasked.
    With `privacy`, all that its photos affect is noisy. Its yardstick is the model that it trains alone for comparison,
    if the plan asks for one and the lab `has_yardstick`.
    """

    trainer: LocalTrainer
    home: Path
    exporter: Exporter | None
    progress: Progress
    generated: bool = False
    min_labs: int = 1
    masker: Masker | None = None
    privacy: "DpTrainer | None" = None
    has_yardstick: bool = True
    on_finish: Callable[[messages.Finish], None] = lambda request: None

    @property
    def name(self) -> str:
        """What the server and the other labs call it."""
        return self.trainer.dataset.name

    @property
    def weight(self) -> int:
        """Its weight in the mean over labs."""
        return updates.lab_weight(self.privacy.photos if self.privacy else len(self.trainer.dataset.on("train")))

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts of each backbone that it trains."""
        return ("projection",) if self.privacy else updates.PARTS

    @property
    def names_classes(self) -> bool:
        """Whether it trains towards name anchors, and not with a head of its own."""
        return not self.trainer.extractor.plan.local_heads

    @property
    def adds_classes(self) -> bool:
        """Whether its classes reach the shared members by name. Under a privacy budget none reaches a solved one."""
        return self.names_classes and not (self.privacy and self.trainer.extractor.spec.solved)

    @property
    def finished(self) -> bool:
        """Whether it has stored its outcome. It then deletes its working files."""
        return (self.home / OUTCOME_FILE).exists()

    @property
    def state_file(self) -> Path:
        """The file that holds its federated training between rounds."""
        return self._state_file("federated")

    def curve(self) -> dict[int, CurvePoint]:
        """Its loss and validation accuracy in the federated rounds so far."""
        return self._state("federated").log.curve

    def within_memory(self, work: Callable[[], Any]) -> Any:
        """Do `work`, and again if a full GPU cut it short. That is safe, since every answer starts from the disk."""
        return self.trainer.extractor.within_memory(work)

    def require_whole_states(self) -> None:
        """Name a damaged training state before the run goes on, or the others would finish without this lab."""
        for mode in _MODES:
            require_whole(self._state_file(mode))

    def describe(self, request: messages.Describe) -> messages.Profile:
        """Say which backbones the lab holds, and how it takes part."""
        extractor = self.trainer.extractor
        offered = {name: extractor.backbones[name] for name in extractor.offered}
        return messages.Profile(
            weight=self.weight,
            pins={name: backbone.pin for name, backbone in offered.items()},
            reach={
                name: updates.reach(backbone.member, extractor.spec.recipe_of(name).training)
                for name, backbone in offered.items()
            },
            members=extractor.spec.members,
            parts=self.parts,
            min_labs=self.min_labs,
            noise=self.privacy.count_noise if self.privacy else 0,
            compares=self._trains_yardstick,
        )

    def survey(self, request: messages.Survey) -> Contribution:
        """Give the moments of the solved members' features."""
        extractor = self.trainer.extractor
        solved = [name for name in extractor.spec.solved if request.pins.get(name) == extractor.digests[name]]
        if self.privacy or not self.names_classes or not solved:
            raise LabError(Failure.POLICY, "The server asked for moments, which this lab does not give.")
        terms = {name: self.trainer.solver(name, {}).survey(request.number, self.weight) for name in solved}
        return Contribution(arrays={moments.array_name(name): term for name, term in terms.items()})

    def train(self, request: messages.Train) -> Contribution:
        """Score the shared weights, train one round from them, and give the change."""
        trainer = self.trainer
        state = self._state("federated")
        offsets = transfer.offsets_in(trainer.extractor, request)
        if not offsets:
            raise LabError(Failure.OTHER_BACKBONE)
        if not request.limits.keys() >= offsets.keys():
            raise LabError(Failure.MALFORMED)
        if not request.after < request.number <= trainer.extractor.plan.rounds:
            raise LabError(Failure.POLICY, "The server asked for a round beyond those that it announced.")
        if self.masker:
            transfer.require_fine_scale(trainer.extractor, request, offsets)
        state.begin_round(request.number)
        self._score(state, offsets, request)
        if request.number == 1:
            self._warn_of_unshared(offsets)
        noisy = {name: offset for name, offset in offsets.items() if name not in trainer.extractor.spec.solved}
        shares = {name: self.weight / max(total, self.weight) for name, total in request.solving.items()}
        if self.privacy and noisy:
            result = self.privacy.train(noisy, request.number, state.heads)
        else:
            result = trainer.train({} if self.privacy else offsets, request.number, state.heads, shares=shares)
        arrays = transfer.encoded(trainer.extractor, result.changes, request, weight=self.weight, parts=self.parts)
        state.trained(request.number, result)
        state.save()
        # The Bloom filter lists the classes that all the anchored backbones know, so a lab must train them all to add.
        adds_classes = self.adds_classes and offsets.keys() >= set(request.naming)
        labels = trainer.own if adds_classes else []
        trained = names.sketch(trainer.dataset.classes[label].key for label in labels)
        return Contribution(arrays=arrays | {updates.TRAINED: names.blinded(trained)} | self._health(state, offsets))

    def deliver(self, request: messages.Deliver) -> messages.Receipt:
        """Take the final backbones.

        Which of them know the lab's classes matters only in `finish`. If it showed in this reply or in a later count,
        the server could test one lab's class names, or set that lab's counts apart from its circle's.
        """
        messages.expect(request.trained, np.int16, names.SKETCH_SLOTS)
        trainer = self.trainer
        state = self._state("federated")
        shared = transfer.offsets_in(trainer.extractor, request)
        state.offsets = shared
        by_name = self.names_classes and shared.keys() & {*request.naming} & {*trainer.extractor.spec.anchored}
        keys = [leaf_class.key for leaf_class in trainer.dataset.classes] if by_name else []
        known = {label for label, key in enumerate(keys) if names.in_sketch(key, request.trained)}
        untrained = [name for name in shared if name not in request.contributed]
        if len(untrained) == len(shared) and known.issuperset(trainer.own):
            # The lab came too late to train, but others trained all its classes. Finishing a solved member is cheap.
            is_pooled = trainer.extractor.plan.method == "pooled"
            untrained = [name for name in untrained if name in trainer.extractor.spec.solved and not is_pooled]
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
        calibrates = tunes and self.names_classes and bool(trainer.extractor.spec.anchored)
        return messages.Receipt(
            tunes=tunes, calibrates=calibrates, members=ensemble.spec.members, fusion=ensemble.spec.fusion
        )

    def review(self, request: messages.Review) -> Contribution:
        """Give the validation counts of the delivered weights, by which the server checks the last round."""
        state = self._delivered(request)
        if request.after > self.trainer.extractor.plan.rounds:
            raise LabError(Failure.MALFORMED)
        return Contribution(arrays=self._health(state, _shared_offsets(state)))

    def score_members(self, request: messages.ScoreMembers) -> Contribution:
        """Give the validation counts of each member of the ensemble."""
        scores = self._scores_for_server(request)
        return Contribution(arrays={updates.COUNTS: selection.member_sums(scores.probabilities, scores.truth)})

    def score_fusions(self, request: messages.ScoreFusions) -> Contribution:
        """Give the validation counts of each fusion that the server proposes."""
        scores = self._scores_for_server(request)
        if any(len(candidate.weights) != len(scores.probabilities) for candidate in request.candidates):
            raise LabError(Failure.MALFORMED)
        counts = selection.count(request.candidates, scores.probabilities, scores.truth)
        return Contribution(arrays={updates.COUNTS: counts})

    def calibrate(self, request: messages.Calibrate) -> Contribution:
        """Give what calibrates the shared members, and sets the limits of familiarity."""
        self._scores_for_server(request)
        state = self._delivered(request)
        shared = _shared_offsets(state).keys() & {*self.trainer.extractor.spec.anchored}
        if not (self.names_classes and shared >= {*request.members}):
            raise LabError(Failure.POLICY, "The server asked to calibrate members that this lab does not share.")
        if len(request.members) != len(request.fusion.weights):
            raise LabError(Failure.MALFORMED)
        return Contribution(arrays=evidence.calibration_terms(self.trainer, state, request, self.weight))

    def compare(self, request: messages.Compare) -> Contribution:
        """Train alone, and give the validation counts of the delivered model against that."""
        self._scores_for_server(request)
        if not self._trains_yardstick:
            raise LabError(Failure.POLICY, "The server asked for a comparison, and this lab does not train alone.")
        ensembles = self._with_yardstick(self._ensemble("federated", self._delivered(request)))
        return Contribution(arrays=evidence.comparison_terms(select(ensembles, request.tuning, None)))

    def finish(self, request: messages.Finish) -> Done:
        """Choose, test and export the lab's model, and delete the working files."""
        if not self.finished:
            federated = self._final_ensemble()
            finalise(
                self._with_yardstick(federated),
                request,
                self._finish_locally(federated.state),
                home=self.home,
                exporter=self.exporter,
                generated=self.generated,
                privacy=self.privacy.spend() if self.privacy else None,
            )
        self.on_finish(request)
        for mode in _MODES:
            files.remove(self._state_file(mode))
            files.remove(self._heads_file(mode))
        (self.home / _UNTRAINED_FILE).unlink(missing_ok=True)
        if self.masker:
            self.masker.close()
        if self.privacy:
            self.privacy.close()
        return Done()

    def _state(self, mode: TrainingMode) -> TrainingState:
        return TrainingState(self.trainer, self._state_file(mode))

    def _ensemble(self, mode: TrainingMode, state: TrainingState) -> Ensemble:
        return Ensemble(self.trainer, state, self._heads_file(mode))

    def _with_yardstick(self, federated: Ensemble) -> dict[TrainingMode, Ensemble]:
        if not self._trains_yardstick:
            return {"federated": federated}
        alone = self._ensemble("alone", self._train_alone([]))
        alone.fit()
        return {"federated": federated, "alone": alone}

    def _untrained(self) -> list[str]:
        path = self.home / _UNTRAINED_FILE
        return files.load(_Untrained, path).backbones if path.exists() else []

    def _finish_locally(self, state: TrainingState) -> Finishing:
        finishing = finish_solved(self.trainer, state, self._untrained())
        if not self.privacy:
            return finishing
        with self.progress.bar(f"{self.name} finishing", self.trainer.extractor.plan.rounds) as advance:
            return Finishing([*finishing.backbones, *finish_trained(self.trainer, state, advance)], finishing.unseen)

    def _warn_of_unshared(self, shared: Mapping[str, Floats]) -> None:
        extractor = self.trainer.extractor
        if not self.privacy and (
            local := [n for n in extractor.spec.solved if n in extractor.offered and n not in shared]
        ):
            self.progress.warn(
                f"{self.name} solves {', '.join(local)} by itself, and gains little from this run. Too few labs share "
                "it: those with a privacy budget or local heads do not."
            )

    def _final_ensemble(self) -> Ensemble:
        """The delivered backbones, with the lab's own tails in place of any that do not know its classes."""
        state = self._state("federated")
        untrained = [name for name in self._untrained() if name not in self.trainer.extractor.spec.solved]
        if set(untrained) <= set(state.log.local):
            return self._ensemble("federated", state)
        self.progress.warn(f"{self.name} completed no round of {', '.join(untrained)}, and uses its own training.")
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

    def _state_file(self, mode: TrainingMode) -> Path:
        return self.home / f"{mode}.safetensors"

    def _heads_file(self, mode: TrainingMode) -> Path:
        return self.home / f"{mode}-heads.safetensors"

    @property
    def _trains_yardstick(self) -> bool:
        return self.has_yardstick and self.trainer.extractor.plan.alone

    def _train_alone(self, at_least: list[str]) -> TrainingState:
        """The lab's own training of all its backbones if it has a yardstick, and otherwise of those `at_least`."""
        extractor = self.trainer.extractor
        state = self._state("alone")
        backbones = list(extractor.backbones) if self._trains_yardstick else at_least
        with self.progress.bar(f"{self.name} alone", extractor.plan.rounds, len(state.log.curve)) as advance:
            train_alone(self.trainer, state, backbones, advance)
        return state

    def _score(self, state: TrainingState, offsets: Mapping[str, Floats], request: messages.Weights) -> None:
        state.validate(offsets, request.after)
        if not request.all_moved:
            state.log.score = 0, 0

    def _health(self, state: TrainingState, offsets: Mapping[str, Floats]) -> dict[str, Integers]:
        """What the server needs to notice a collapse."""
        right, scored = score = state.log.score
        if self.privacy:
            return {
                updates.VALIDATION: np.array(
                    self.privacy.counts(score, offsets if self.trainer.has_learned(offsets) else {}), np.int64
                )
            }
        if self.masker:
            return {updates.VALIDATION: np.array(score, np.int64)}
        fall = round(100 * (state.log.best - right / scored)) if scored else 0
        return {updates.VALIDATION: np.array(score, np.int64), updates.FALL: np.array([fall], np.int64)}

    def _delivered(self, request: messages.AboutDelivered) -> TrainingState:
        """The state with the delivery that a question names. A file of format 1 does not say which it holds."""
        state = self._state("federated")
        if not state.offsets or state.log.delivered not in (None, request.delivered):
            raise LabError(Failure.MALFORMED)
        if not self._may_count(state):
            raise LabError(Failure.OTHER_BACKBONE, "The server asked for counts of backbones that it did not deliver.")
        return state

    def _may_count(self, state: TrainingState) -> bool:
        """Whether the lab's counts are of the delivered weights. Others would not hide its peers' counts in a sum."""
        return self.masker is None or self.trainer.has_learned(_shared_offsets(state))

    def _scores_for_server(self, request: messages.AboutDelivered) -> Scores:
        """The validation scores to count. A lab with none refuses, since zeros would not hide its peers' counts."""
        scores = self._ensemble("federated", self._delivered(request)).validation()
        if self.privacy or not len(scores.truth):
            raise LabError(Failure.POLICY, "The server asked for fusion counts, which this lab does not give.")
        return scores


def _shared_offsets(state: TrainingState) -> dict[str, Floats]:
    return {name: offset for name, offset in state.offsets.items() if name not in state.log.local}
