"""A lab's rules for masked sums, and the memory that enforces them across restarts and runs."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedleaf_client.privacy.key import lab_key
from fedleaf_common import identity, updates
from fedleaf_common.arrays import Integers
from fedleaf_common.config.ensemble_spec import SOLVED
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.enrolment import PROTOCOL
from fedleaf_common.protocol.messages import Contribution, Failure, LabError, Question
from fedleaf_common.secure_sum.participant import Participant, ProtocolError
from fedleaf_common.secure_sum.terms import Terms
from fedleaf_common.storage import files
from fedleaf_common.updates import UpdateKey

MAX_CANDIDATES = 500
"""The fusion candidates that a lab scores in a run. The server's search asks for about 200."""

Accept = Callable[[Mapping[str, str]], dict[str, str]]
"""Picks, from the peers' keys that the server gives, those that the lab trusts."""

_STATE_FILE = "masking.json"
_ANSWER_FILE = "masked-answer.safetensors"
_COUNTS = {updates.TRAINED, updates.VALIDATION, updates.COUNTS}


class _State(files.Checksummed, frozen=False):
    """What a lab remembers of its sums. `participant` is its side of the current one, opened under `protocol`.

    `spent` marks the answers that the lab agreed to have unmasked, and `pending` those in the current sum.
    `circle` is the fixed group of labs whose validation counts are only ever summed together. The lab keeps it
    for as long as the photos that it counts keep the digest `basis`.
    """

    format: int = 2
    protocol: int = 1
    participant: Participant | None = None
    pending: list[str] = []
    spent: list[str] = []
    candidates: dict[str, int] = {}
    circle: tuple[str, ...] = ()
    basis: str = ""

    def switch_to(self, participant: Participant | None) -> None:
        """Drop the current sum with its secrets, for a new one or for none."""
        self.participant = participant
        self.pending = []


class _Answer(files.Stored):
    """The digests of the last contribution's terms and question, stored with its masked arrays."""

    terms: str
    subject: str


class Masker:
    """A lab's side of every masked sum. Each step is on disk before its answer leaves."""

    def __init__(
        self, home: Path, *, lab: str, run_id: str, seed: int, basis: str, min_labs: int, accept: Accept
    ) -> None:
        self.min_labs = min_labs
        self.key = lab_key(home)
        self._lab = lab
        self._run_id = run_id
        self._seed = seed
        self._accept = accept
        self._path = home / _STATE_FILE
        self._answer_path = home / _ANSWER_FILE
        self._state = files.load(_State, self._path) if self._path.exists() else _State()
        if basis != self._state.basis:
            self._state.circle = ()
            self._state.basis = basis
        if not self._may_resume_sum():
            self._state.switch_to(None)
        self._state.protocol = PROTOCOL

    def open(self, request: messages.Open, weight: int, *, names_classes: bool = True) -> messages.Offered:
        """Return the lab's offer for a new sum. The last sum's secrets are destroyed, so it can never be unmasked."""
        state = self._state
        peers = {lab: key for lab, key in request.keys.items() if lab != self._lab}
        keys = self._accept(peers) | {self._lab: identity.public_pem(self.key)}
        with self._step():
            state.switch_to(Participant(lab=self._lab, run=self._run_id, sum_id=request.sum_id, keys=keys))
            offer = self._participant.open(
                self.key, weight=weight, min_labs=self.min_labs, circle=state.circle, names_classes=names_classes
            )
        return messages.Offered(offer=offer, distrusted=sorted(peers.keys() - keys.keys()))

    def share(self, request: messages.Share) -> messages.Shares:
        """Return the shares of the lab's secrets, each sealed for one peer."""
        with self._step():
            return messages.Shares(shares=self._participant.share(request.terms))

    def contribute(self, question: Question, answer: Callable[[], Contribution]) -> Contribution:
        """Return the masked answer. Asked again in the same sum, the lab sends the same bytes, computing nothing."""
        with self._step():
            if self._participant.subject is not None:
                return Contribution(arrays=self._stored_answer(question))
            terms = self._participant.receive(question.packets)
        state = self._state
        marks = self._marks(question, terms)
        self._admit(question, terms, marks)
        arrays = answer().arrays
        if set(terms.counts) != arrays.keys() & _COUNTS:
            raise LabError(Failure.POLICY, "The server asked for counts without the mask that guards them.")
        exposed = isinstance(question, messages.Train) and not self._filter_has_cover(question, terms)
        if exposed and updates.TRAINED in arrays:
            arrays = arrays | {updates.TRAINED: np.zeros_like(arrays[updates.TRAINED])}
        with self._step():
            masked = dict(sorted(self._participant.contribute(arrays, question.subject).items()))
            state.pending = marks
            state.circle = terms.circle_of(self._lab) or state.circle
            if isinstance(question, messages.ScoreFusions):
                state.candidates[f"{marks[0]} {question.subject}"] = len(question.candidates)
            # Before the state: until that says that the masks are used, nothing has left and the lab may answer afresh.
            files.save_with_arrays(self._answer_path, _Answer(terms=terms.digest, subject=question.subject), masked)
        return Contribution(arrays=masked)

    def confirm(self, request: messages.Confirm) -> messages.Signature:
        """Return the lab's signature on the labs in the sum. From here on, its answer counts as spent."""
        with self._step():
            signature = self._participant.confirm(self.key, request.survivors)
            self._spend()
        return messages.Signature(signature=signature)

    def unmask(self, request: messages.Unmask) -> messages.Shares:
        """Return the shares with which the server takes the masks off the total."""
        state = self._state
        with self._step():
            participant = self._participant
            shares = participant.unmask(request.survivors, request.signatures)
            self._spend()
            newly_bound = participant.offer is not None and not participant.offer.circle
            if newly_bound and not set(state.circle) <= set(request.survivors):
                state.circle = ()  # Its first sum stays masked for ever, so nothing binds the lab to it.
        return messages.Shares(shares=shares)

    def close(self) -> None:
        """Destroy the secrets and the stored answer of the last sum."""
        with self._step():
            self._state.switch_to(None)
        self._answer_path.unlink(missing_ok=True)

    def _may_resume_sum(self) -> bool:
        """Whether the stored sum was opened under the protocol, the run and the floor that hold now."""
        participant = self._state.participant
        if participant is None or participant.offer is None or self._state.protocol != PROTOCOL:
            return False
        return participant.run == self._run_id and participant.offer.min_labs >= self.min_labs

    def _stored_answer(self, question: Question) -> dict[str, Integers]:
        terms = self._participant.terms
        if terms is not None and self._answer_path.exists():
            stored, arrays = files.load_with_arrays(_Answer, self._answer_path)
            if stored == _Answer(terms=terms.digest, subject=question.subject):
                return dict(sorted(arrays.items()))
        raise ProtocolError("a second value was asked for under the same masks")

    def _admit(self, question: Question, terms: Terms, marks: list[str]) -> None:
        state = self._state
        if any(mark in state.spent for mark in marks):
            raise LabError(Failure.REPEATED, f"Refused to answer {question.label} in a second sum.")
        if isinstance(question, messages.Train):
            weight = sum(offer.weight for offer in terms.offers.values())
            if question.levels * weight > updates.TOP:
                raise LabError(Failure.MASKING, f"Refused {question.label}: its sum could overflow.")
        if isinstance(question, messages.ScoreFusions):
            asked = state.candidates | {f"{marks[0]} {question.subject}": len(question.candidates)}
            if sum(count for mark, count in asked.items() if mark.startswith(f"{self._run_id} ")) > MAX_CANDIDATES:
                raise LabError(Failure.POLICY, f"The server asked for more than {MAX_CANDIDATES} fusion candidates.")

    def _marks(self, question: Question, terms: Terms) -> list[str]:
        """The names under which an answer is remembered. Any one of them, once spent, bars it from a further sum.

        Training is repeatable, so a round from the same weights and seed is the same answer even in another run,
        whichever of a backbone's arrays is asked for. A review is the same answer whichever round it names.
        """
        marks = [f"{self._run_id} {question.label}"]
        if isinstance(question, messages.Train):
            keys = (UpdateKey.of(array) for array, labs in terms.groups.items() if self._lab in labs)
            asked = {key.backbone for key in keys if key}
            own = [name for name in question.pins if name in asked]
            starts = (ascii((self._seed, question.number, question.pins[n], question.digests.get(n))) for n in own)
            marks += [hashlib.sha256(start.encode()).hexdigest() for start in starts]
        if isinstance(question, messages.Survey):
            starts = (ascii((self._seed, question.label, pin)) for pin in question.pins.values())
            marks += [hashlib.sha256(start.encode()).hexdigest() for start in starts]
        if isinstance(question, messages.Calibrate):
            marks.append(f"calibration of {question.delivered}")
        if isinstance(question, messages.Review):
            marks.append(f"{self._run_id} review of {question.delivered}")
        return marks

    def _filter_has_cover(self, question: messages.Train, terms: Terms) -> bool:
        """Whether all of this lab's circle who have a filter add it, and are enough for none to stand out.

        If one could be made to leave its filter out, two totals would differ by that lab's classes.
        """
        keys = [UpdateKey("solution" if name.endswith(SOLVED) else "projection", name) for name in question.naming]
        groups = [terms.groups.get(key.change, ()) for key in keys]
        naming = [lab for lab in terms.circle_of(self._lab) if terms.offers[lab].names_classes]
        return len(naming) >= terms.floor and all(lab in group for group in groups for lab in naming)

    def _spend(self) -> None:
        self._state.spent += [mark for mark in self._state.pending if mark not in self._state.spent]

    @property
    def _participant(self) -> Participant:
        if self._state.participant is None:
            raise ProtocolError("no masked sum is open")
        return self._state.participant

    @contextmanager
    def _step(self) -> Iterator[None]:
        try:
            yield
        except ProtocolError as error:
            raise LabError(Failure.MASKING, f"Refused a step of a masked sum: {error}.") from error
        files.save(self._path, self._state, secret=True)
