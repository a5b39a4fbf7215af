"""The server's part in a masked sum, kept on disk from the moment at which labs are asked to confirm it."""

import secrets
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from fedleaf_common import identity
from fedleaf_common.arrays import Integers
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.enrolment import PROTOCOL
from fedleaf_common.protocol.messages import Contribution, Failure, LabError, Offered, Reply, Request, Shares, Signature
from fedleaf_common.secure_sum import recovery
from fedleaf_common.secure_sum.terms import Terms, with_unsound_keys
from fedleaf_common.storage import files
from fedleaf_server.aggregation import cohort
from fedleaf_server.aggregation.plain import Adder, Aggregate, LostError, Query, TooFewError, aggregate_of
from fedleaf_server.labs.exchange import Exchange, Excluded, Failures, LeftOut, explained
from fedleaf_server.labs.presence import Presence

R = TypeVar("R", bound=Reply)


class _Collected(files.Stored):
    """A sum whose labs are settled. It is stored with its totals, `unmasked` or not yet.

    `protocol` is the one whose masks are on the totals.
    """

    format: int = 2
    protocol: int = 1
    terms: Terms
    keys: dict[str, str]
    subject: str
    survivors: tuple[str, ...]
    left_out: dict[str, str]
    unmasked: bool = False

    @property
    def reasons(self) -> LeftOut:
        """Why each lab that is not in the sum was left out."""
        return {lab: Excluded(explanation) for lab, explanation in self.left_out.items()}


class MaskedAggregator:
    """Sums under masks, so that the server sees only the total.

    Labs agree to unmask a query only once, so a restarted server finishes the same sum instead of asking again.
    """

    def __init__(self, exchange: Exchange, presence: Presence, folder: Path) -> None:
        self._exchange = exchange
        self._presence = presence
        self._folder = folder

    def sum(self, query: Query) -> Aggregate:
        path = self._path(query.label)
        if stored := self._stored(query.label):
            state, arrays = stored
            if any(question.subject != state.subject for question in query.questions.values()):
                raise LostError({})
        else:
            state, arrays = _Attempt(self._exchange, self._presence, query).run()
            files.save_with_arrays(path, state, arrays)
        if not state.unmasked:
            recovery.unmask(arrays, state.terms, state.subject, state.survivors, self._reveal(state, query))
            files.save_with_arrays(path, state.model_copy(update={"unmasked": True}), arrays)
        counted = state.terms.counted(state.survivors)
        return aggregate_of(arrays, state.terms.groups, state.survivors, counted, state.reasons)

    def begun(self, label: str) -> bool:
        return self._stored(label) is not None

    def forget(self, label: str) -> None:
        files.remove(self._path(label))

    def _stored(self, label: str) -> tuple[_Collected, dict[str, Integers]] | None:
        """The sum to go on with. One that is still under another protocol's masks would unmask to noise."""
        path = self._path(label)
        if not path.exists():
            return None
        state, arrays = files.load_with_arrays(_Collected, path)
        return (state, arrays) if state.unmasked or state.protocol == PROTOCOL else None

    def _reveal(self, state: _Collected, query: Query) -> dict[str, dict[str, bytes]]:
        """Have the labs sign who is in the sum, then return the shares that each gives to unmask it."""
        terms = state.terms
        survivors = state.survivors
        statement = terms.statement(state.subject, survivors)
        confirmed = self._insist(
            state,
            query,
            messages.Confirm(survivors=survivors),
            Signature,
            valid=lambda lab, reply: identity.verifies(state.keys[lab], statement, reply.signature),
            enough=lambda labs: terms.confirmed(survivors, labs),
        )
        revealed = self._insist(
            state,
            query,
            messages.Unmask(survivors=survivors, signatures={lab: reply.signature for lab, reply in confirmed.items()}),
            Shares,
            valid=lambda _, reply: reply.shares.keys() == terms.offers.keys(),
            enough=lambda labs: len(labs) >= terms.threshold,
        )
        return {lab: reply.shares for lab, reply in revealed.items()}

    def _insist(
        self,
        state: _Collected,
        query: Query,
        request: Request,
        kind: type[R],
        *,
        valid: Callable[[str, R], bool],
        enough: Callable[[Collection[str]], bool],
    ) -> dict[str, R]:
        """Wait for enough answers: up to the deadline, and beyond it while there are too few labs to go on anyway."""
        presence = self._presence
        started = time.monotonic()
        replies: dict[str, R] = {}
        refused: Failures = {}

        def accept(lab: str, reply: R) -> None:
            _require(valid(lab, reply))
            replies[lab] = reply

        while True:
            keys = presence.public_keys()
            waiting = [
                lab for lab in state.survivors if lab not in (*replies, *refused) and keys.get(lab) == state.keys[lab]
            ]
            failures = self._exchange.ask(dict.fromkeys(waiting, request), kind, accept, brief=True)
            if enough(replies):
                return replies
            refused |= {lab: why for lab, why in failures.items() if why in (Failure.MASKING, Failure.MALFORMED)}
            silent = sorted(failures.keys() - refused.keys())
            overdue = time.monotonic() - started > (presence.deadline or 0)
            can_go_on = len(presence.present()) >= query.quorum
            if not enough([*replies, *silent]) or (overdue and can_go_on):
                raise LostError(state.reasons | refused | failures)
            presence.wait(f"Unmasking {query.label} needs {', '.join(silent)}.")

    def _path(self, label: str) -> Path:
        return self._folder / f"{label.replace(' ', '-')}.safetensors"


class _Attempt:
    """The three steps up to the labs' contributions. Giving up during them reveals nothing."""

    def __init__(self, exchange: Exchange, presence: Presence, query: Query) -> None:
        self._exchange = exchange
        self._query = query
        self._keys = {lab: key for lab, key in presence.public_keys().items() if lab in query.questions}
        self._left_out: LeftOut = {}

    def run(self) -> tuple[_Collected, dict[str, Integers]]:
        """Return the settled sum, and its totals, which are still masked."""
        packets = None
        while packets is None:  # Masks need every lab's shares, so a lab lost here means fresh keys for the rest.
            terms = self._open()
            packets = self._share(terms)
        adder = self._collect(terms, packets)
        subject = self._query.questions[adder.labs[0]].subject
        state = _Collected(
            protocol=PROTOCOL,
            terms=terms,
            keys=self._keys,
            subject=subject,
            survivors=adder.labs,
            left_out=explained(self._left_out),
        )
        return state, adder.arrays

    def _open(self) -> Terms:
        labs = [lab for lab in self._query.questions if lab in self._keys and lab not in self._left_out]
        request = messages.Open(sum_id=secrets.token_hex(16), keys=self._keys)
        replies: dict[str, Offered] = {}

        def accept(lab: str, reply: Offered) -> None:
            offer = reply.offer
            _require((offer.lab, offer.sum_id) == (lab, request.sum_id))
            _require(identity.verifies(self._keys[lab], offer.statement, offer.signature))
            replies[lab] = reply

        self._note(self._exchange.ask(dict.fromkeys(labs, request), Offered, accept, brief=True))
        for lab in with_unsound_keys({lab: reply.offer for lab, reply in replies.items()}):
            self._left_out[lab] = Excluded("it offered a key that is repeated or unusable")
            del replies[lab]
        distrusted = cohort.without_distrust({lab: reply.distrusted for lab, reply in sorted(replies.items())})
        self._left_out |= {lab: Excluded(explanation) for lab, explanation in distrusted.items()}
        terms = cohort.draw_up({lab: replies[lab].offer for lab in labs if lab not in self._left_out}, self._query)
        if terms is None:
            raise self._too_few()
        return terms

    def _share(self, terms: Terms) -> dict[str, dict[str, bytes]] | None:
        """Each lab's packets from all the others."""
        dealt: dict[str, dict[str, bytes]] = {}

        def accept(lab: str, reply: Shares) -> None:
            _require(reply.shares.keys() == terms.offers.keys())
            dealt[lab] = reply.shares

        request = messages.Share(terms=terms)
        failures = self._exchange.ask(dict.fromkeys(terms.offers, request), Shares, accept, brief=True)
        self._note(failures)
        return None if failures else {lab: {peer: dealt[peer][lab] for peer in dealt} for lab in dealt}

    def _collect(self, terms: Terms, packets: dict[str, dict[str, bytes]]) -> Adder:
        query = self._query
        adder = Adder({name: query.layout[name] for name in (*terms.groups, *terms.counts)})

        def add(lab: str, contribution: Contribution) -> None:
            query.advance()
            adder.add(lab, contribution, [name for name in adder.arrays if lab in terms.adding_to(name)])

        questions = {lab: query.questions[lab].model_copy(update={"packets": packets[lab]}) for lab in terms.offers}
        self._note(self._exchange.ask(questions, Contribution, add))
        if not cohort.worthwhile(terms, query, adder.labs):
            raise self._too_few()
        return adder

    def _note(self, failures: Failures) -> None:
        self._left_out |= failures

    def _too_few(self) -> TooFewError:
        if Failure.REPEATED in self._left_out.values():
            return LostError(self._left_out)
        return TooFewError(self._left_out)


def _require(well_formed: bool) -> None:
    if not well_formed:
        raise LabError(Failure.MALFORMED)
