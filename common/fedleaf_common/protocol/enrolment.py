"""What passes between a lab and the server's gateway outside Flower: the invite, admission, and the run's settings."""

from enum import StrEnum

from pydantic import AwareDatetime, Field

from fedleaf_common.classes.class_list import ClassList
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.lineage import Lineage
from fedleaf_common.protocol.messages import Printable
from fedleaf_common.storage.files import Record, Stored

PROTOCOL = 3
"""Raised with any change to a message, to a mask, or to a record whose digest both sides compute."""
PROTOCOL_HEADER = "fedleaf-protocol"
HELLO_PATH = "/fedleaf/hello"
ENROL_PATH = "/fedleaf/enrol"
STANDING_PATH = "/fedleaf/standing"
CLASSES_PATH = "/fedleaf/classes"
WITHDRAW_PATH = "/fedleaf/withdraw"
MAX_CLOCK_ERROR_S = 300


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


class Announcement(Record):
    """What all labs are told of a run. `number` is its place among the server's runs.

    `ancestry` is the lineage of the weights that it starts from. `erased` holds the id of each run whose weights were
    deleted, because they held the work of a lab that has withdrawn.
    """

    briefing: RunConfig
    number: int = Field(1, ge=1)
    ancestry: Lineage = Lineage()
    erased: tuple[str, ...] = ()


class LabStatus(Announcement):
    """Where a lab stands in the current run. `begun` means that the run counts on the profile which this lab gave.

    `gone` holds the keys that the server has shut out for good.
    """

    lab: Printable
    begun: bool
    finished: bool
    gone: tuple[str, ...] = ()


class Packed(Record):
    """A request outside a message: its fields as JSON, and its arrays as safetensors."""

    fields: str
    arrays: bytes


class Handover(Announcement):
    """The last two requests of a complete run, from which a lab makes its model without the server."""

    protocol: int
    class_list: ClassList
    delivery: Packed
    finish: Packed


class Invite(Stored):
    """The file that lets one lab enrol, once.

    `certificate` is that of the server's own authority, and the only one that the lab will trust.
    An invite that is made between runs carries the current model, as its `handover`.
    """

    format: int = 2
    lab: Printable
    host: str = Field(pattern=r"^[A-Za-z0-9.:_-]+$")
    port: int = Field(ge=1, le=65535)
    certificate: str
    token: str
    expires: AwareDatetime
    handover: Handover | None = None

    @property
    def address(self) -> str:
        """The server's HOST:PORT."""
        return address_of(self.host, self.port)


class Refusal(StrEnum):
    """Why the gateway turned a request away. It is the whole body of the response."""

    VERSION = "version"
    CLOCK = "clock"
    UNKNOWN_KEY = "unknown-key"
    REVOKED = "revoked"
    WITHDRAWN = "withdrawn"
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
