"""Everything that a lab under differential privacy lets depend on its photos: its size, its rounds and its counts."""

import hashlib
import math
import secrets
from collections import Counter
from pathlib import Path

import numpy as np

from fedleaf_client.privacy import dp_sgd, noise
from fedleaf_client.privacy.accounting import Cost, least_noise
from fedleaf_client.privacy.ledger import Entry, Ledger
from fedleaf_client.training.trainer import Heads, LocalTrainer, Offsets, RoundResult
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.messages import array_digest
from fedleaf_common.results import Spend
from fedleaf_common.storage import files

_WORKING_FILE = "private-round.safetensors"
_USELESS_NOISE = 40
"""A budget that needs this much noise for a single release is as good as spent."""
_SIZE_NOISE = 6
"""In units of that single release's noise, so the lab's size takes a 36th of the budget."""
_ROUND_PHOTOS = 1024
_REVIEWS = 2
_COUNT_SENSITIVITY = math.sqrt(2)


class _Round(files.Stored):
    """The last round's noisy result, as an answer to `question`. `release` is its key in the ledger."""

    question: str
    release: str
    loss: float


class DpTrainer:
    """A lab's training and counts under differential privacy. A run plans to use all that is left of the budget."""

    def __init__(self, trainer: LocalTrainer, ledger: Ledger, run: str, folder: Path) -> None:
        self._trainer = trainer
        self._ledger = ledger
        self._run = run
        self._path = folder / _WORKING_FILE
        self._photos = list({photo.original: photo for photo in trainer.dataset.on("train")}.values())
        _require_no_lone_photo(trainer)
        dp_sgd.require_photos_apart(trainer.extractor)
        rounds = trainer.extractor.plan.rounds
        epsilon = ledger.epsilon
        delta = ledger.delta
        earlier = [cost for cost in ledger.costs if cost.run != run]
        single = least_noise(lambda s: [*earlier, Cost(run, "train", s)], epsilon, delta, ledger.order)
        if single > _USELESS_NOISE:
            raise FedleafError(ledger.spent_message())
        size = self._noisy("size", Cost(run, "train", _SIZE_NOISE * single), (len(self._photos),), sensitivity=1)
        self.photos = size.values[0]
        rate = _ROUND_PHOTOS / max(self.photos, _ROUND_PHOTOS)
        self._counts = Cost(run, "validation", 1.001 * single * math.sqrt(rounds + _REVIEWS))
        paid = [e.cost for e in ledger.entries.values() if e.cost.run == run and e.what.startswith("round ")]
        planned = [*earlier, size.cost, *paid, *[self._counts] * (rounds + _REVIEWS)]
        left = max(rounds - len(paid), 1)
        least = least_noise(lambda s: planned + [Cost(run, "train", s, rate)] * left, epsilon, delta, ledger.order)
        self._round = Cost(run, "train", least, rate)

    @property
    def count_noise(self) -> float:
        """The standard deviation of the noise on each validation count."""
        return self._counts.noise * _COUNT_SENSITIVITY

    def spend(self) -> Spend:
        """What the lab has spent of its budget."""
        return self._ledger.spend()

    def train(self, offsets: Offsets, round_number: int, heads: Heads) -> RoundResult:
        """Run a private round, as `LocalTrainer.train`. One that is asked for again gets the same answer, for free."""
        question = f"round {round_number} from {_digest(offsets)}"
        if not self._has_paid_answer(question):
            self._ledger.require(self._round)
            drawn = noise.uniform(len(self._photos)) < self._round.rate
            sample = [photo for photo, taken in zip(self._photos, drawn, strict=True) if taken]
            steps, loss = dp_sgd.step(self._trainer, offsets, heads, sample, round_number, self._round.noise)
            release = secrets.token_hex(8)
            files.save_with_arrays(self._path, _Round(question=question, release=release, loss=loss), steps)
            self._ledger.charge(release, Entry(what=f"round {round_number}", cost=self._round))
        stored, steps = files.load_with_arrays(_Round, self._path)
        changes = {name: np.pad(steps[name], (len(offsets[name]) - len(steps[name]), 0)) for name in offsets}
        return RoundResult(changes, stored.loss, heads)

    def counts(self, score: tuple[int, int], offsets: Offsets) -> tuple[int, ...]:
        """The validation counts of some weights with noise, which is drawn and paid for once."""
        if not any(offset.any() for offset in offsets.values()):
            return 0, 0
        what = f"validation counts of {_digest(offsets)}"
        return self._noisy(what, self._counts, score, sensitivity=_COUNT_SENSITIVITY).values

    def close(self) -> None:
        """Delete the last round's stored answer."""
        files.remove(self._path)

    def _has_paid_answer(self, question: str) -> bool:
        """Whether the stored round answers this question and is in the ledger.

        One that a crash left unpaid has never left the lab. It is drawn again, so that its noise is what is charged.
        """
        if not self._path.exists():
            return False
        stored = files.load_with_arrays(_Round, self._path)[0]
        return stored.question == question and stored.release in self._ledger.entries

    def _noisy(self, what: str, cost: Cost, values: tuple[int, ...], sensitivity: float) -> Entry:
        noisy = np.rint(np.array(values) + noise.gaussian(cost.noise * sensitivity, len(values))).astype(int)
        return self._ledger.charge(f"{self._run} {what}", Entry(what=what, cost=cost, values=noisy.tolist()))


def _require_no_lone_photo(trainer: LocalTrainer) -> None:
    """Refuse a class of one photo. Which classes a lab has is not hidden, so it must not rest on one photo."""
    dataset = trainer.dataset
    labels = Counter(label for label, _ in {(photo.label, photo.original) for photo in dataset.on("train")})
    if lone := [dataset.classes[label].label for label, photos in sorted(labels.items()) if photos == 1]:
        raise FedleafError(
            f"{dataset.name} has one training photo of {', '.join(lone)}, and --epsilon cannot hide a class. "
            "Add photos of it, or move it away."
        )


def _digest(offsets: Offsets) -> str:
    return hashlib.sha256(str([(name, array_digest(o)) for name, o in offsets.items()]).encode()).hexdigest()[:32]
