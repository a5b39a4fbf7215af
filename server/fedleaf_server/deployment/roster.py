"""Who is invited, enrolled, revoked and withdrawn. Commands change the file, and a running server follows it."""

import hashlib
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock

from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.enrolment import Refusal, RefusedError
from fedleaf_common.results import LabState, Withdrawal
from fedleaf_common.storage import files
from fedleaf_common.updates import MAX_LABS

_MAX_NAME = 64


class _Ticket(files.Record):
    """An invite as the server keeps it. `used_by` is the key that it enrolled.

    `carries` is the id of the run whose model is in it.
    """

    lab: str
    expires: datetime
    used_by: str | None = None
    carries: str | None = None


class Roster(files.Checksummed, frozen=False):
    """The labs of a server.

    `tickets` is keyed by each token's hash. `keys` holds the enrolled labs, and `barred` each key taken away.
    `withdrawn` names the revoked labs whose work is to be gone too. `withdrawals` only grows.
    """

    format: int = 3
    tickets: dict[str, _Ticket] = {}
    keys: dict[str, str] = {}
    revoked: list[str] = []
    barred: list[str] = []
    withdrawn: list[str] = []
    withdrawals: list[Withdrawal] = []

    @property
    def unsettled(self) -> bool:
        """Whether the server may still hold the work of a lab that has withdrawn."""
        return any(withdrawal.erased is None for withdrawal in self.withdrawals)

    def states(self) -> dict[str, LabState]:
        """Return the state of each lab, in order of name."""
        now = datetime.now(UTC)
        unused = [ticket for ticket in self.tickets.values() if not ticket.used_by]
        states: dict[str, LabState] = dict.fromkeys(self.revoked, "revoked")
        states.update(dict.fromkeys(self.withdrawn, "withdrawn"))
        states |= {ticket.lab: "invited" if ticket.expires > now else "invite expired" for ticket in unused}
        states.update(dict.fromkeys(self.keys, "enrolled"))
        return dict(sorted(states.items()))

    def invite(self, lab: str, expires: datetime, carries: str | None = None) -> str:
        """Return a new token, which cancels the lab's unused ones. An enrolled lab keeps its key until it is used."""
        if not (lab.isprintable() and lab == lab.strip() and 0 < len(lab) <= _MAX_NAME):
            raise FedleafError(f"{lab!r} is no name for a lab. Give up to {_MAX_NAME} plain characters.")
        if (known := self.find(lab)) not in (None, lab):
            raise FedleafError(f"There is already a lab {known}. Spell it so to invite it again, or pick another name.")
        if known is None and len(self.states()) >= MAX_LABS:
            raise FedleafError(f"A server takes at most {MAX_LABS} labs. Set up a second one.")
        token = secrets.token_urlsafe(32)
        self._cancel(lab)
        self.tickets[_hash(token)] = _Ticket(lab=lab, expires=expires, carries=carries)
        return token

    def enrol(self, token: str, key: str) -> str:
        """Trade a token for a key. The same key may ask again, since the first answer may have been lost."""
        ticket = self.tickets.get(_hash(token))
        if ticket is None:
            raise RefusedError(Refusal.INVITE_UNKNOWN)
        if key in self.barred:
            raise RefusedError(Refusal.REVOKED)
        if ticket.used_by not in (None, key):
            raise RefusedError(Refusal.INVITE_USED)
        if ticket.used_by is None and ticket.expires < datetime.now(UTC):
            raise RefusedError(Refusal.INVITE_EXPIRED)
        if any(held == key and lab != ticket.lab for lab, held in self.keys.items()):
            raise RefusedError(Refusal.KEY_TAKEN)
        if self.keys.get(ticket.lab, key) != key:
            self.barred.append(self.keys[ticket.lab])
        self.keys[ticket.lab] = key
        self.tickets[_hash(token)] = ticket.model_copy(update={"used_by": key})
        self.revoked = [lab for lab in self.revoked if lab != ticket.lab]
        self.withdrawn = [lab for lab in self.withdrawn if lab != ticket.lab]
        return ticket.lab

    def revoke(self, name: str) -> str:
        """Shut a lab out, and return its name as the roster spells it."""
        lab = self.named(name)
        self._cancel(lab)
        if lab in self.keys:
            self.barred.append(self.keys.pop(lab))
        self.revoked = sorted({*self.revoked, lab})
        return lab

    def withdraw(self, name: str, *, by: Literal["lab", "coordinator"]) -> int:
        """Shut a lab out, and note that its work must go. Returns the place of that note in `withdrawals`."""
        lab = self.revoke(name)
        if lab not in self.withdrawn:
            self.withdrawn.append(lab)
            self.withdrawals.append(Withdrawal(lab=lab, time=datetime.now(UTC), by=by))
        return max(place for place, withdrawal in enumerate(self.withdrawals) if withdrawal.lab == lab)

    def handed(self, run_id: str) -> set[str]:
        """Return the labs that can reach the server only by an invite that carries a run's model."""
        tickets = [ticket for ticket in self.tickets.values() if ticket.carries == run_id]
        return {ticket.lab for ticket in tickets if ticket.used_by == self.keys.get(ticket.lab)}

    def sent_model(self, run_id: str) -> set[str]:
        """Return the labs with an invite that carries a run's model. Some may still come with an earlier one."""
        return {ticket.lab for ticket in self.tickets.values() if ticket.carries == run_id}

    def lab_with(self, key: str) -> str:
        """Return the lab that is enrolled under a key. Raises RefusedError if there is none."""
        for lab, held in self.keys.items():
            if held == key:
                return lab
        if any(ticket.used_by == key and ticket.lab in self.withdrawn for ticket in self.tickets.values()):
            raise RefusedError(Refusal.WITHDRAWN)
        raise RefusedError(Refusal.REVOKED if key in self.barred else Refusal.UNKNOWN_KEY)

    def named(self, name: str) -> str:
        """Return the lab of this name as the roster spells it. Raises FedleafError if there is none."""
        lab = self.find(name)
        if lab is None:
            raise FedleafError(f"There is no lab {name}. The labs are: {', '.join(self.states()) or 'none yet'}.")
        return lab

    def find(self, name: str) -> str | None:
        """Return the lab of this name, in whatever letter case, or None."""
        return next((lab for lab in self.states() if _folded(lab) == _folded(name)), None)

    def _cancel(self, lab: str) -> None:
        self.tickets = {key: ticket for key, ticket in self.tickets.items() if ticket.used_by or ticket.lab != lab}


class RosterFile:
    """The stored roster, which several processes read and change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read: tuple[bytes, Roster] = b"", Roster()

    def read(self) -> Roster:
        """Return the roster as it is now."""
        text = files.read(self._path) if self._path.exists() else b'{"format": 1}'
        if text != self._read[0]:
            self._read = text, files.parse(Roster, text, self._path)
        return self._read[1]

    @contextmanager
    def edit(self) -> Iterator[Roster]:
        """Yield the roster to change. The change is saved unless the block raises."""
        with FileLock(self._path.with_name(".roster.lock")):
            roster = self.read().model_copy(deep=True)
            yield roster
            files.save(self._path, roster, secret=True)


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
