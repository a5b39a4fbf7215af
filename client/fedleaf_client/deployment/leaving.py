"""`client leave`: a lab's own withdrawal from its federation."""

from pathlib import Path

from fedleaf_client.deployment.admission import Backoff, UnreachableError, read_invite
from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_client.privacy.key import lab_key
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import Invite, Refusal, RefusedError

_PATIENCE_S = 10


def contact_of(home: Home, invite_file: Path | None) -> Invite:
    """Return the lab's name and its server's address: from the invite if one is given, or else from the home."""
    if invite_file:
        invite = read_invite(invite_file)
        home.require_fits(invite)
        return invite
    if (contact := home.membership.contact) is None:
        raise FedleafError(f"{home.path} does not hold its server's address. Add --invite with this lab's invite.")
    return contact


def leave(home: Home, contact: Invite, progress: Progress, *, wait: bool) -> None:
    """Tell the server to shut this lab out and to delete its work. With `wait`, try until the server runs."""
    connection = Connection(contact, lab_key(home.path))
    by_hand = f"ask the coordinator to run `fedleaf server withdraw` for {contact.lab}"
    backoff = Backoff(connection, progress, None if wait else _PATIENCE_S)
    backoff.advice = f"Waiting for it to start. To be done sooner, {by_hand}."

    def attempt() -> None:
        connection.greet()
        SentLog(home.path).write("withdraw", "the request to shut this lab out and to delete its work")
        try:
            connection.withdraw()
        except RefusedError as error:
            if error.refusal in (Refusal.REVOKED, Refusal.UNKNOWN_KEY):
                raise FedleafError(f"The server does not accept this lab's key. To withdraw, {by_hand}.") from error
            if error.refusal != Refusal.WITHDRAWN:
                raise

    try:
        with connection.http:
            backoff.call(attempt)
    except UnreachableError as error:
        raise FedleafError(
            f"This lab has not withdrawn yet: the server at {connection.address} cannot be reached, and between runs "
            f"it is off. Either {by_hand}, which works at any time, or add --wait to keep trying."
        ) from error
