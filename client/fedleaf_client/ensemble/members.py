"""A lab's members as the final fusion sees them: name anchors on trained backbones, and its recipe's own heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from fedleaf_client.data.dataset import Photo
from fedleaf_client.training.fitted_head import FittedHead
from fedleaf_client.training.state import TrainingState
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.config.recipe import FusionRecipe
from fedleaf_common.fusion import selection, tuning
from fedleaf_common.fusion.rules import Fusion, fuse, with_borrowed
from fedleaf_common.fusion.selection import ScoredFusion
from fedleaf_common.storage import files

_VALIDATION = "validation"


@dataclass(frozen=True)
class Scores:
    """Each member's probabilities for labelled photos, shaped (members, photos, classes)."""

    probabilities: Floats
    truth: Integers


class _Fitted(files.Stored):
    """The record stored with the fitted heads. `fusion` joins the own recipe's members into one."""

    delivered: str | None
    layers: dict[str, tuple[int, ...]]
    fusion: ScoredFusion | None


class Ensemble:
    """A lab's trained members, federated or alone. The heads that it fits are kept in the file at `path`."""

    def __init__(self, trainer: LocalTrainer, state: TrainingState, path: Path) -> None:
        self.trainer = trainer
        self.state = state
        self.spec = trainer.extractor.spec
        self._path = path

    @property
    def predictable(self) -> list[int]:
        """The classes that the ensemble can answer."""
        return self.state.log.predictable if self.spec.anchored else self.trainer.own

    @property
    def borrowed(self) -> Floats:
        """For each class, 1 if only other labs trained it, so that a fitted head cannot know it."""
        unknown = set(self.predictable) - set(self.trainer.own) if self.spec.fits_heads else set()
        return np.array([label in unknown for label in range(len(self.trainer.anchors))], np.float32)

    @property
    def own_fusion(self) -> ScoredFusion | None:
        """The fusion of the lab's own recipe, where that is one member among the common ones."""
        return self._stored[0].fusion if self.spec.common else None

    def fit(self) -> None:
        """Fit the own recipe's heads and choose its fusion, unless that is done for these backbones."""
        spec = self.spec
        trainer = self.trainer
        state = self.state
        done = self._path.exists() and self._stored[0].delivered == state.log.delivered
        if done or not (spec.fits_heads or spec.common):
            return
        members = spec.own_members if spec.fits_heads else []
        self.classifiers = {member.name: FittedHead.fitted(trainer, member, state.offsets) for member in members}
        arrays = {
            f"{name}/{key}": value.cpu().contiguous().numpy()
            for name, classifier in self.classifiers.items()
            for key, value in classifier.state_dict().items()
        }
        arrays[_VALIDATION] = np.array(
            [c.probabilities(trainer.validation) for c in self.classifiers.values()], np.float32
        )
        own = self._own(state.validation(), arrays[_VALIDATION])
        names = [member.name for member in spec.own_members]
        scores = Scores(own, self._truth(own))
        record = _Fitted(
            delivered=state.log.delivered,
            layers={name: classifier.layers for name, classifier in self.classifiers.items()},
            fusion=choose_fusion(names, scores, spec.own.fusion, trainer) if spec.common else None,
        )
        files.save_with_arrays(self._path, record, arrays)
        self._stored = record, arrays[_VALIDATION]

    @cached_property
    def classifiers(self) -> dict[str, FittedHead]:
        """The fitted heads, by member."""
        if not self.spec.fits_heads:
            return {}
        record, arrays = files.load_with_arrays(_Fitted, self._path)
        classifiers = {}
        for member in self.spec.own_members:
            classifier = FittedHead(self.trainer, member, self.state.offsets, record.layers[member.name])
            classifier.load_state_dict({k: torch.tensor(arrays[f"{member.name}/{k}"]) for k in classifier.state_dict()})
            classifiers[member.name] = classifier
        return classifiers

    def validation(self) -> Scores:
        """The validation photos' scores, from weights that had not trained on them. Empty unless all members scored."""
        members = self._members(self.state.validation(), self._stored[1] if self.spec.fits_heads else np.empty(0))
        return Scores(members, self._truth(members))

    def scores(self, photos: Sequence[Photo]) -> Scores:
        """Any photos' scores, as the exported model computes them."""
        fitted = np.array([classifier.probabilities(photos, exact=True) for classifier in self.classifiers.values()])
        return Scores(
            self._members(self.state.probabilities(self.spec.anchored, photos), fitted), self.trainer.truth(photos)
        )

    @cached_property
    def _stored(self) -> tuple[_Fitted, Floats]:
        record, arrays = files.load_with_arrays(_Fitted, self._path, only={_VALIDATION})
        return record, arrays[_VALIDATION]

    def _own(self, anchored: dict[str, Floats], fitted: Floats) -> Floats:
        return (
            fitted.astype(float) if self.spec.fits_heads else np.array([anchored[n] for n in self.spec.own_backbones])
        )

    def _members(self, anchored: dict[str, Floats], fitted: Floats) -> Floats:
        own = self._own(anchored, fitted)
        if self.own_fusion is None:
            return own
        common = np.array([anchored[name] for name in self.spec.common_backbones])
        fused = fuse(self.own_fusion.fusion, own)[: common.shape[1]]
        return np.array([*common, with_borrowed(fused, common, self.borrowed)])

    def _truth(self, probabilities: Floats) -> Integers:
        return self.trainer.truth(self.trainer.validation)[: probabilities.shape[1]]


def choose_fusion(members: Sequence[str], scores: Scores, recipe: FusionRecipe, trainer: LocalTrainer) -> ScoredFusion:
    """The fusion that suits the lab's own validation photos.

    So few photos cannot prove tuned weights better, so only a named rule is tuned.
    """

    def count(candidates: Sequence[Fusion]) -> Integers:
        return selection.count(candidates, scores.probabilities, scores.truth)

    fixed = selection.fixed_candidates(members, selection.member_sums(scores.probabilities, scores.truth))
    trials = selection.trials_of(fixed, count(list(fixed.values())))
    if recipe.rule != "auto":
        trials += tuning.tune_weights(trials, count, recipe, trainer.extractor.plan.seed)
    return selection.choose(trials, recipe.rule)
