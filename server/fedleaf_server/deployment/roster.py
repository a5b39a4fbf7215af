"""Who is invited, enrolled and revoked. Commands change the file while the server runs, and the server follows it."""

import hashlib
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.enrolment import Refusal, RefusedError
from fedleaf_common.results import LabState
from fedleaf_common.storage import files
from fedleaf_common.updates import MAX_LABS

_MAX_NAME = 64


class _Ticket(files.Record):
    """An invite as the server keeps it. `used_by` is the key that it enrolled."""

    lab: str
    expires: datetime
    used_by: str | None = None


class Roster(files.Checksummed, frozen=False):
    """The labs of a server.

    `tickets` is keyed by each token's hash. `keys` holds the enrolled labs, and `barred` each key taken away.
    """

    format: int = 2
    tickets: dict[str, _Ticket] = {}
    keys: dict[str, str] = {}
    revoked: list[str] = []
    barred: list[str] = []

    def states(self) -> dict[str, LabState]:
        """Return the state of each lab, in order of name."""
        now = datetime.now(UTC)
        unused = [ticket for ticket in self.tickets.values() if not ticket.used_by]
        states: dict[str, LabState] = dict.fromkeys(self.revoked, "revoked")
        states |= {ticket.lab: "invited" if ticket.expires > now else "invite expired" for ticket in unused}
        states.update(dict.fromkeys(self.keys, "enrolled"))
        return dict(sorted(states.items()))

    def invite(self, lab: str, expires: datetime) -> str:
        """Return a new token, which cancels the lab's unused ones. An enrolled lab keeps its key until it is used."""
        if not (lab.isprintable() and lab == lab.strip() and 0 < len(lab) <= _MAX_NAME):
            raise FedleafError(f"{lab!r} is no name for a lab. Give up to {_MAX_NAME} plain characters.")
        if (known := self.find(lab)) not in (None, lab):
            raise FedleafError(f"There is already a lab {known}. Spell it so to invite it again, or pick another name.")
        if known is None and len(self.states()) >= MAX_LABS:
            raise FedleafError(f"A server takes at most {MAX_LABS} labs. Set up a second one.")
        token = secrets.token_urlsafe(32)
        self._cancel(lab)
        self.tickets[_hash(token)] = _Ticket(lab=lab, expires=expires)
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
        return ticket.lab

    def revoke(self, name: str) -> str:
        """Shut a lab out, and return its name as the roster spells it."""
        lab = self.find(name)
        if lab is None:
            raise FedleafError(f"There is no lab {name}. The labs are: {', '.join(self.states()) or 'none yet'}.")
        self._cancel(lab)
        if lab in self.keys:
            self.barred.append(self.keys.pop(lab))
        self.revoked = sorted({*self.revoked, lab})
        return lab

    def lab_with(self, key: str) -> str:
        """Return the lab that is enrolled under a key. Raises RefusedError if there is none."""
        for lab, held in self.keys.items():
            if held == key:
                return lab
        raise RefusedError(Refusal.REVOKED if key in self.barred else Refusal.UNKNOWN_KEY)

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
