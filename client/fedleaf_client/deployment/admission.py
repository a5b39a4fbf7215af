"""Getting in: reaching the server, enrolling if need be, and waiting out the times when it cannot be reached."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import httpx
import tenacity

from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_client.privacy.key import lab_key
from fedleaf_common import identity
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import Invite, LabStatus, Refusal, RefusedError
from fedleaf_common.storage import files

T = TypeVar("T")

FAULTS = (httpx.HTTPError, RefusedError)
_MAX_INTERVAL_S = 5
_TELL_AFTER_S = 15
"""Longer than the time between two heartbeats, each of which may show that the server is there."""
_CALL_IN_S = 30
_MAX_INVITE_BYTES = 2**29
"""An invite may carry the shared weights."""
_WHY_SILENT = (
    "Check this machine's connection, and ask the coordinator whether `fedleaf server start` is running. "
    "If the run has ended, ask for a new invite: it carries the model."
)


class UnreachableError(FedleafError):
    """The server has been silent for longer than the lab waits."""


class Backoff:
    """The lab's rule for repeating calls that fail. `limit` is the silence in seconds that it bears, or None for any.

    Calls may be nested, as a transfer's pieces are in a session. Any that succeeds ends the outage for all.
    `advice` is what the user is told once the silence lasts.
    """

    def __init__(self, connection: Connection, progress: Progress, limit: float | None) -> None:
        self.limit = limit
        self.advice = f"Trying on. {_WHY_SILENT}"
        self._connection = connection
        self._progress = progress
        self._failing_since: float | None = None
        self._tried_at = -math.inf
        self._told = False

    def call(self, action: Callable[[], T], faults: tuple[type[Exception], ...] = FAULTS) -> T:
        """The result of `action`, repeated after any of `faults`. Raises FedleafError where that cannot help."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(faults), after=self._note_failure, wait=self._wait_s
        )
        result = retrying(action)
        if self._told:
            self._progress.note("The server answers again.")
        self._failing_since = None
        self._told = False
        return result

    def _note_failure(self, attempt: tenacity.RetryCallState) -> None:
        error = attempt.outcome.exception() if attempt.outcome else None
        self._connection.require_curable(error)
        now = time.monotonic()
        address = self._connection.address
        if self._failing_since is None:
            self._failing_since = now
        silence = now - max(self._failing_since, self._connection.heard_at)
        if self.limit is not None and silence >= self.limit:
            raise UnreachableError(f"Cannot reach the server at {address}. {_WHY_SILENT}") from error
        if silence > _TELL_AFTER_S and not self._told:
            self._told = True
            self._progress.note(f"The server at {address} does not answer. {self.advice}")

    def _wait_s(self, attempt: tenacity.RetryCallState) -> float:
        """The interval grows with the outage. It counts from the last try's start, so none follows a timeout."""
        now = time.monotonic()
        outage_s = now - (self._failing_since or now)
        interval_s = min(0.5 + outage_s / 10, _MAX_INTERVAL_S)
        self._tried_at = max(now, self._tried_at + interval_s)
        return self._tried_at - now


def read_invite(path: Path) -> Invite:
    """The invite in the file that the coordinator sent."""
    if not path.is_file():
        raise FedleafError(f"There is no invite at {path}. Check the path of the file that the coordinator sent.")
    if path.stat().st_size > _MAX_INVITE_BYTES:
        raise FedleafError(f"{path} is too large to be an invite. Give the file that the coordinator sent.")
    return files.parse(Invite, path.read_bytes(), path, remedy="Ask the coordinator for the invite again, as a file.")


def admit(connection: Connection, invite: Invite, home: Home, backoff: Backoff, log: SentLog) -> LabStatus:
    """The lab's status at the server, once it has reached the server and enrolled."""

    def attempt() -> LabStatus:
        connection.greet()
        _enrol(connection, invite, home, log)
        return connection.standing()

    status = backoff.call(attempt)
    if status.lab != invite.lab:
        raise FedleafError(f"This home's key belongs to {status.lab}, not to {invite.lab}. Give a new --home.")
    home.enrolled(invite, run=status.number)
    return status


@contextmanager
def calling_in(connection: Connection) -> Iterator[None]:
    """Show the server that this lab is on its way, for the block. Getting ready may outlast the server's patience."""
    stop = threading.Event()

    def call() -> None:
        while not stop.wait(_CALL_IN_S):
            with suppress(*FAULTS, FedleafError):  # The lab meets the same fault when it is ready.
                connection.standing()

    threading.Thread(target=call, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _enrol(connection: Connection, invite: Invite, home: Home, log: SentLog) -> None:
    """Use up the invite even if the key is enrolled, so that no copy of it stays valid. Replace a revoked key."""
    if home.has_used(invite):
        return
    fingerprint = identity.fingerprint(identity.public_pem(connection.key))
    log.write("enrol", f"the invite's token, and the public key {fingerprint}")
    try:
        connection.enrol()
    except RefusedError as error:
        if error.refusal != Refusal.REVOKED:
            raise
        connection.key = lab_key(home.path, replace=True)
        _enrol(connection, invite, home, log)
