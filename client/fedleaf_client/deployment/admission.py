"""Getting in: reaching the server, enrolling if need be, and waiting out the times when it cannot be reached."""

import math
import time
from collections.abc import Callable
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

T = TypeVar("T")

FAULTS = (httpx.HTTPError, RefusedError)
_MAX_INTERVAL_S = 5
_TELL_AFTER_S = 15
"""Longer than the time between two heartbeats, each of which may show that the server is there."""


class UnreachableError(FedleafError):
    """The server has been silent for longer than the lab waits."""


class Backoff:
    """The lab's rule for repeating calls that fail. `limit` is the silence in seconds that it bears, or None for any.

    Calls may be nested, as a transfer's pieces are in a session. Any that succeeds ends the outage for all.
    """

    def __init__(self, connection: Connection, progress: Progress, limit: float | None) -> None:
        self.limit = limit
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
            raise UnreachableError(
                f"Cannot reach the server at {address}. Check the connection, and that the coordinator has run "
                "`fedleaf server start`. Then run the same command again."
            ) from error
        if silence > _TELL_AFTER_S and not self._told:
            self._told = True
            self._progress.note(
                f"The server at {address} does not answer. Trying on; if that lasts, check this machine's connection, "
                "and ask the coordinator whether the server runs."
            )

    def _wait_s(self, attempt: tenacity.RetryCallState) -> float:
        """The interval grows with the outage. It counts from the last try's start, so none follows a timeout."""
        now = time.monotonic()
        outage_s = now - (self._failing_since or now)
        interval_s = min(0.5 + outage_s / 10, _MAX_INTERVAL_S)
        self._tried_at = max(now, self._tried_at + interval_s)
        return self._tried_at - now


def admit(connection: Connection, invite: Invite, home: Home, backoff: Backoff, log: SentLog) -> LabStatus:
    """The lab's status at the server, once it has reached the server and enrolled."""

    def attempt() -> LabStatus:
        connection.greet()
        _enrol(connection, invite, home, log)
        return connection.standing()

    status = backoff.call(attempt)
    if status.lab != invite.lab:
        raise FedleafError(f"This home's key belongs to {status.lab}, not to {invite.lab}. Give a new --home.")
    home.enrolled(invite)
    return status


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
