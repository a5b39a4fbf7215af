"""What a lab keeps of one way of training, federated or alone, so that it can go on after a crash."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.special import softmax

from fedleaf_client.data.dataset import Photo
from fedleaf_client.training.trainer import LocalTrainer, Offsets, RoundResult
from fedleaf_common.arrays import Floats
from fedleaf_common.fusion.rules import fuse, soft_vote
from fedleaf_common.results import CurvePoint
from fedleaf_common.storage import files

_LOGITS = "validation_logits"
_HEADS = "heads"
_OFFSETS = "offsets/"


class _Log(files.Stored, frozen=False):
    """The record in a training state's file.

    `scored` names the members in the stored logits (None: all), and `delivered` identifies the final weights.
    `score` is that of the last weights scored, and `best` the highest accuracy of any. `local` ones were not shared.

    With local heads, the file holds them as they were before and after the round `heads_round`. `trained_rounds` lacks
    those of formats 1 and 2, whose batches left photos out.
    """

    format: int = 3
    curve: dict[int, CurvePoint]
    predictable: list[int]
    scored: list[str] | None = None
    delivered: str | None = None
    score: tuple[int, int] = (0, 0)
    best: float = 0
    local: list[str] = []
    heads_round: int = 0
    trained_rounds: list[int] = []


class TrainingState:
    """A lab's log, heads, validation logits and offsets. All is keyed by round, so repeating a round is harmless.

    `log.predictable` lists the classes that these backbones were trained on; the others always get probability 0.
    """

    def __init__(self, trainer: LocalTrainer, path: Path) -> None:
        self._trainer = trainer
        self._path = path
        self._backbones = list(trainer.extractor.backbones)
        self.log = _Log(curve={}, predictable=trainer.own)
        self._logits: dict[str, Floats] = {}
        self.heads = trainer.new_heads()
        self._heads_before = dict(self.heads)
        if not path.exists():
            return
        small = {_LOGITS, _HEADS} if self.heads else {_LOGITS}
        self.log, arrays = files.load_with_arrays(_Log, path, only=small)
        scored = self._backbones if self.log.scored is None else self.log.scored
        self._logits = dict(zip(scored, arrays[_LOGITS], strict=True))
        if _HEADS in arrays:
            self._heads_before, self.heads = (dict(zip(self._backbones, a, strict=True)) for a in arrays[_HEADS])

    @cached_property
    def offsets(self) -> dict[str, Floats]:
        """The tails, read only when needed. A federated training state has none until the final ones are delivered."""
        arrays = files.load_with_arrays(_Log, self._path)[1] if self._path.exists() else {}
        return {name: arrays[_OFFSETS + name] for name in self._backbones if _OFFSETS + name in arrays}

    def restart(self, offsets: dict[str, Floats]) -> None:
        """Forget all rounds, and begin again from `offsets`."""
        self.log = _Log(curve={}, predictable=self._trainer.own)
        self.offsets = offsets
        self._logits = {}
        self.heads = self._trainer.new_heads()

    def begin_round(self, round_number: int) -> None:
        """Make `heads` those that a round starts from. A round that is repeated starts where it did before."""
        if round_number == self.log.heads_round:
            self.heads = dict(self._heads_before)
        self._heads_before = dict(self.heads)
        self.log.heads_round = round_number

    def trained(self, round_number: int, result: RoundResult) -> None:
        """Record a round's loss, and take its heads."""
        self.heads = result.heads
        self.log.curve[round_number] = CurvePoint(loss=result.loss)
        self.log.trained_rounds = sorted({*self.log.trained_rounds, round_number})

    def validate(self, offsets: Offsets, after: int) -> None:
        """Score the weights that round `after` gave: the photos that the soft vote gets right, and all.

        Only scores of unseen photos are kept for choices. Those of trained ones still show a collapse, so a lab with
        no validation photos scores some training photos.
        """
        trainer = self._trainer
        log = self.log
        photos = trainer.validation or trainer.stand_ins
        log.score = 0, 0
        if not photos or not trainer.has_learned(offsets):
            return
        logits = trainer.logits(offsets, self.heads, photos)
        right = fuse(soft_vote(len(logits)), _probabilities(logits, trainer.own)).argmax(-1) == trainer.truth(photos)
        if trainer.validation and trainer.holds_out(after):
            self._logits = dict(zip(offsets, logits, strict=True))
            if after:
                log.curve[after] = log.curve.get(after, CurvePoint()).model_copy(
                    update={"accuracy": float(right.mean())}
                )
        log.score = int(right.sum()), len(right)
        log.best = max(log.best, float(right.mean()))

    def rescore(self, names: Sequence[str]) -> None:
        """Score the validation photos again, with some backbones that the lab has changed since the rounds."""
        trainer = self._trainer
        if trainer.validation and not trainer.dataset.trains_on_validation:
            logits = trainer.logits({name: self.offsets[name] for name in names}, self.heads, trainer.validation)
            self._logits |= dict(zip(names, logits, strict=True))

    def complete_from(self, alone: "TrainingState") -> None:
        """Take from the lab's own training the backbones that no other labs shared."""
        for name in self.log.local:
            if alone.heads:
                self.heads[name] = alone.heads[name]
            if alone._logits:
                self._logits[name] = alone._logits[name]
        self.offsets = {name: (alone.offsets | self.offsets)[name] for name in self._backbones}

    def validation(self) -> dict[str, Floats]:
        """Each backbone's probabilities by name anchors, from the last weights that had not trained on these photos.

        They have no rows unless every backbone scored them.
        """
        nothing = dict.fromkeys(self._backbones, np.zeros((0, len(self._trainer.anchors)), np.float32))
        logits = self._logits if self._logits.keys() == nothing.keys() else nothing
        return {name: _probabilities(values, self.log.predictable) for name, values in logits.items()}

    def probabilities(self, backbones: Sequence[str], photos: Sequence[Photo]) -> dict[str, Floats]:
        """Some backbones' probabilities by name anchors, as the exported model computes them."""
        offsets = {name: self.offsets[name] for name in backbones}
        logits = self._trainer.logits(offsets, self.heads, photos, exact=True)
        return dict(zip(backbones, _probabilities(logits, self.log.predictable), strict=True))

    def save(self) -> None:
        """Write the state to its file."""
        arrays = {_OFFSETS + name: offset for name, offset in self.offsets.items()}
        arrays[_LOGITS] = np.array(list(self._logits.values()), np.float32)
        self.log.scored = list(self._logits)
        if self.heads:
            arrays[_HEADS] = np.array([list(heads.values()) for heads in (self._heads_before, self.heads)])
        files.save_with_arrays(self._path, self.log, arrays)


def require_whole(path: Path) -> None:
    """Refuse a stored training state in which anything fails its checksum."""
    if path.exists():
        files.load_with_arrays(_Log, path)


def _probabilities(logits: Floats, predictable: list[int]) -> Floats:
    probabilities = np.zeros(logits.shape)
    probabilities[..., predictable] = softmax(logits[..., predictable].astype(float), axis=-1)
    return probabilities
