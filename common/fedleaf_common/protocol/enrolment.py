"""What passes between a lab and the server's gateway outside Flower: the invite, admission, and the run's settings."""

from enum import StrEnum

from pydantic import AwareDatetime, Field

from fedleaf_common.config.recipe import Recipe
from fedleaf_common.protocol.messages import Printable
from fedleaf_common.storage.files import Record, Stored

PROTOCOL = 2
"""Raised with any change to a message, to a mask, or to a record whose digest both sides compute."""
PROTOCOL_HEADER = "fedleaf-protocol"
HELLO_PATH = "/fedleaf/hello"
ENROL_PATH = "/fedleaf/enrol"
STANDING_PATH = "/fedleaf/standing"
CLASSES_PATH = "/fedleaf/classes"
MAX_CLOCK_ERROR_S = 300


class Invite(Stored):
    """The file that lets one lab enrol, once.

    `certificate` is that of the server's own authority, and the only one that the lab will trust.
    """

    lab: Printable
    host: str = Field(pattern=r"^[A-Za-z0-9.:_-]+$")
    port: int = Field(ge=1, le=65535)
    certificate: str
    token: str
    expires: AwareDatetime

    @property
    def address(self) -> str:
        """The server's HOST:PORT."""
        return address_of(self.host, self.port)


class Hello(Record, extra="ignore"):
    """The server's protocol, release and clock: the one answer that every release must be able to read."""

    protocol: int
    version: Printable
    time: float


class Application(Record):
    """A lab's request to enrol. Its public key is in the request's signed headers."""

    token: str


class RunConfig(Record):
    """A run's settings. `recipe` is for labs that have none of their own."""

    run_id: str = Field(pattern=r"^[0-9a-f]{32}$")
    rounds: int = Field(ge=1)
    seed: int = Field(ge=0)
    recipe: Recipe
    continued: bool


class LabStatus(Record):
    """Where a lab stands in the current run. `begun` means that the run counts on the profile which this lab gave."""

    lab: Printable
    briefing: RunConfig
    begun: bool
    finished: bool


class Refusal(StrEnum):
    """Why the gateway turned a request away. It is the whole body of the response."""

    VERSION = "version"
    CLOCK = "clock"
    UNKNOWN_KEY = "unknown-key"
    REVOKED = "revoked"
    INVITE_UNKNOWN = "invite-unknown"
    INVITE_USED = "invite-used"
    INVITE_EXPIRED = "invite-expired"
    KEY_TAKEN = "key-taken"
    TOO_LARGE = "too-large"
    NOT_READY = "not-ready"


class RefusedError(Exception):
    """The gateway turned a request away."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.value)
        self.refusal = refusal


def address_of(host: str, port: int) -> str:
    """Return HOST:PORT, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
