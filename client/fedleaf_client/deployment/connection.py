"""The lab's one connection: outward, to the invite's address, trusting the invite's certificate alone."""

import math
import ssl
import time
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TypeVar

import httpx
from pydantic import ValidationError

from fedleaf_common import identity
from fedleaf_common.classes.class_list import ClassList
from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals import transport
from fedleaf_common.protocol import enrolment
from fedleaf_common.protocol.enrolment import Application, Hello, Invite, LabStatus, Refusal, RefusedError
from fedleaf_common.storage.files import Record

R = TypeVar("R", bound=Record)

_SILENCE_S = 30
_CONNECT_S = 10
_NOT_YET_VALID = 9
_EXPIRED = 10
_NEW_INVITE = "Ask the coordinator for a new invite."
_UPGRADE = "Install the same fedleaf release as the server."
_REFUSALS = {
    Refusal.VERSION: f"The server runs another version of fedleaf. {_UPGRADE}",
    Refusal.UNKNOWN_KEY: f"The server does not know this lab's key. {_NEW_INVITE}",
    Refusal.REVOKED: f"This lab's key is revoked. {_NEW_INVITE}",
    Refusal.WITHDRAWN: "This lab has been withdrawn from the federation. To come back, it needs a new invite.",
    Refusal.INVITE_UNKNOWN: f"The server does not know this invite: it was revoked or replaced. {_NEW_INVITE}",
    Refusal.INVITE_USED: f"This invite was already used, with another key. Give the --home that used it. {_NEW_INVITE}",
    Refusal.INVITE_EXPIRED: f"This invite has expired. {_NEW_INVITE}",
    Refusal.KEY_TAKEN: "Another lab has this home's key. Give a new --home.",
    Refusal.TOO_LARGE: f"The server refused a message as too large. {_UPGRADE}",
}


class Connection:
    """A lab's HTTPS client for its server, which signs each request with the lab's key.

    Calls raise httpx.HTTPError or RefusedError. `require_curable` tells those that may pass from the rest.

    `heard_at` is the monotonic time of the server's last answer to any thread.
    """

    def __init__(self, invite: Invite, key: identity.PrivateKey) -> None:
        try:
            trust = ssl.create_default_context(cadata=invite.certificate or "none")
        except (ssl.SSLError, ValueError, TypeError) as error:
            raise FedleafError(f"The certificate in the invite is damaged. {_NEW_INVITE}") from error
        self.address = invite.address
        self.key = key
        self._token = invite.token
        self._clock_error = 0.0
        self.heard_at = -math.inf
        try:
            self.http = httpx.Client(
                base_url=f"https://{invite.address}",
                verify=trust,
                auth=self._prove,
                headers={enrolment.PROTOCOL_HEADER: str(enrolment.PROTOCOL), "user-agent": "fedleaf"},
                timeout=httpx.Timeout(_SILENCE_S, connect=_CONNECT_S),
                limits=httpx.Limits(keepalive_expiry=30),
                event_hooks={"response": [self._hear, _raise_refusal]},
            )
        except (httpx.InvalidURL, ImportError, ValueError) as error:
            raise FedleafError(
                f"Cannot dial {invite.address}. Check the invite's host, and that HTTPS_PROXY and ALL_PROXY, if they "
                "are set, name an http:// proxy."
            ) from error

    def greet(self) -> None:
        """Check the version and the clock. A clock that is only a little out is allowed for."""
        hello = self._parse(Hello, self.http.get(enrolment.HELLO_PATH, auth=httpx.Auth()))
        if hello.protocol != enrolment.PROTOCOL:
            raise FedleafError(
                f"Version mismatch: the server runs fedleaf {hello.version} (protocol {hello.protocol}), and this lab "
                f"{version('fedleaf')} (protocol {enrolment.PROTOCOL}). {_UPGRADE}"
            )
        self._clock_error = time.time() - hello.time
        if abs(self._clock_error) > enrolment.MAX_CLOCK_ERROR_S:
            raise FedleafError(
                f"This machine's clock is {abs(self._clock_error) / 60:.0f} minutes "
                f"{'ahead of' if self._clock_error > 0 else 'behind'} the server's. "
                "Set the date, time and time zone, or tell the coordinator if the server's is the wrong one."
            )

    def enrol(self) -> None:
        """Register the lab's key with the invite's token."""
        self.http.post(
            enrolment.ENROL_PATH, content=Application(token=self._token).model_dump_json()
        ).raise_for_status()

    def standing(self) -> LabStatus:
        """The server's run, and how far this lab has come in it."""
        return self._parse(LabStatus, self.http.post(enrolment.STANDING_PATH))

    def class_list(self) -> ClassList:
        """The class names that the coordinator has published."""
        return self._parse(ClassList, self.http.post(enrolment.CLASSES_PATH))

    def withdraw(self) -> None:
        """Have the server shut this lab out and delete its work."""
        self.http.post(enrolment.WITHDRAW_PATH).raise_for_status()

    def require_curable(self, error: BaseException | None) -> None:
        """Raise FedleafError if trying again cannot help."""
        if isinstance(error, RefusedError) and error.refusal in _REFUSALS:
            raise FedleafError(_REFUSALS[error.refusal]) from error
        cause = _certificate_error(error)
        if cause and cause.verify_code in (_NOT_YET_VALID, _EXPIRED):
            raise FedleafError(
                f"By this machine's clock ({datetime.now(UTC):%Y-%m-%d}), the server's certificate is out of date. Set "
                "the clock, or if it is right, ask the coordinator to run `fedleaf server renew`."
            ) from error
        if cause:
            raise FedleafError(
                f"The certificate at {self.address} is not the one that the invite pins ({cause.verify_message}). "
                f"Nothing was sent. {_NEW_INVITE}"
            ) from error

    def _hear(self, response: httpx.Response) -> None:
        self.heard_at = time.monotonic()

    def _prove(self, request: httpx.Request) -> httpx.Request:
        request.headers.update(transport.prove(self.key, time.time() - self._clock_error))
        return request

    def _parse(self, kind: type[R], response: httpx.Response) -> R:
        try:
            return kind.model_validate_json(response.raise_for_status().content)
        except ValidationError as error:
            raise FedleafError(f"This lab cannot read what the server at {self.address} says. {_UPGRADE}") from error


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    if error is None or isinstance(error, ssl.SSLCertVerificationError):
        return error
    return _certificate_error(error.__cause__ or error.__context__)


def _raise_refusal(response: httpx.Response) -> None:
    if response.is_error and (text := response.read().decode(errors="replace")) in list(Refusal):
        raise RefusedError(Refusal(text))
