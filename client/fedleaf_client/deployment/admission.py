"""Getting in: reaching the server, enrolling if need be, and waiting out the times when it cannot be reached."""

import math
import time

import httpx

from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_client.privacy.key import lab_key
from fedleaf_common import identity
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import Invite, LabStatus, Refusal, RefusedError

FAULTS = (httpx.HTTPError, RefusedError)
_MAX_INTERVAL_S = 5
_TELL_AFTER_S = 15
"""Longer than the time between two heartbeats, each of which may show that the server is there."""


class UnreachableError(FedleafError):
    pass


class Backoff:
    """Paces the tries while calls fail. `limit` is the silence in seconds that it bears, and None for no limit."""

    def __init__(self, connection: Connection, progress: Progress, limit: float | None) -> None:
        self.limit, self._connection, self._progress = limit, connection, progress
        self._failing_since: float | None = None
        self._tried_at = -math.inf
        self._told = False

    def pause(self, error: Exception) -> None:
        self._connection.require_curable(error)
        now, address = time.monotonic(), self._connection.address
        self._failing_since = self._failing_since or now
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
        interval = min(0.5 + (now - self._failing_since) / 10, _MAX_INTERVAL_S)
        time.sleep(max(0, self._tried_at + interval - now))
        self._tried_at = time.monotonic()

    def reset(self) -> None:
        if self._told:
            self._progress.note("The server answers again.")
        self._failing_since, self._told = None, False


def admit(connection: Connection, invite: Invite, home: Home, patience: Backoff, log: SentLog) -> LabStatus:
    while True:
        try:
            connection.greet()
            standing = _standing(connection, invite, home, log)
            break
        except FAULTS as error:
            patience.pause(error)
    patience.reset()
    if standing.lab != invite.lab:
        raise FedleafError(f"This home's key belongs to {standing.lab}, not to {invite.lab}. Give a new --home.")
    home.enrolled(invite)
    return standing


def _standing(connection: Connection, invite: Invite, home: Home, log: SentLog) -> LabStatus:
    """The invite is used up even if the key is already enrolled, so that no copy of it stays valid."""
    if not home.has_used(invite):
        log.write(
            "enrol",
            f"the invite's token, and the public key {identity.fingerprint(identity.public_pem(connection.key))}",
        )
        try:
            connection.enrol()
        except RefusedError as error:
            if error.refusal != Refusal.REVOKED:
                raise
            connection.key = lab_key(home.path, replace=True)
            return _standing(connection, invite, home, log)
    return connection.standing()
