"""Getting in: reaching the server, enrolling if need be, and waiting out the times when it cannot be reached."""

import time

import httpx

from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_client.key import lab_key
from fedleaf_common import identity
from fedleaf_common.enrolment import Invite, Refusal, RefusedError, Standing
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

FAULTS = (httpx.HTTPError, RefusedError)


class UnreachableError(FedleafError):
    pass


class Patience:
    """Paces the tries while the server cannot be reached. `limit` is in seconds, and None for no limit."""

    def __init__(self, connection: Connection, progress: Progress, limit: float | None) -> None:
        self.limit, self._connection, self._progress = limit, connection, progress
        self._since: float | None = None
        self._told = False

    def pause(self, error: Exception) -> None:
        self._connection.require_curable(error)
        self._since, address = self._since or time.monotonic(), self._connection.address
        waited = time.monotonic() - self._since
        if self.limit is not None and waited >= self.limit:
            raise UnreachableError(
                f"Cannot reach the server at {address}. Check the connection, and that the coordinator has run "
                "`fedleaf server start`. Then run the same command again."
            ) from error
        if waited > 3 and not self._told:
            self._told = True
            self._progress.note(
                f"The server at {address} does not answer. Trying on; if that lasts, ask the coordinator to start it."
            )
        time.sleep(min(0.5 + waited / 10, 20))

    def reset(self) -> None:
        if self._told:
            self._progress.note("The server answers again.")
        self._since, self._told = None, False


def admit(connection: Connection, invite: Invite, home: Home, patience: Patience, log: SentLog) -> Standing:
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


def _standing(connection: Connection, invite: Invite, home: Home, log: SentLog) -> Standing:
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
