"""Every message between the server and a lab. Nothing leaves a lab but a `Reply` defined here, or a `Failure` code.

No field can hold a pixel, a file name, a class name, a head or a per-photo score, and no field's size depends on a
lab's photos or classes. Every array in a reply is made of integers and is only ever used in a sum over labs.
`docs/privacy.md` says what can be inferred from them.
"""

import hashlib
import math
from enum import IntEnum
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, InstanceOf

from fedleaf_common.files import Record
from fedleaf_common.fusion import Fusion
from fedleaf_common.updates import MAX_LAB_WEIGHT

Vector = Annotated[NDArray[Any], InstanceOf[np.ndarray]]


class Failure(IntEnum):
    """Why a lab gave no usable answer. An error's text may hold paths, so only this code travels."""

    INTERNAL = 100
    DIVERGED = 101
    PHOTOS = 102
    STORAGE = 103
    OTHER_BACKBONE = 104
    MALFORMED = 105
    SILENT = 106
    NOT_TRAINED = 107

    @property
    def explanation(self) -> str:
        return {
            Failure.INTERNAL: "it met an error",
            Failure.DIVERGED: "its training diverged",
            Failure.PHOTOS: "one of its photos changed or could not be read",
            Failure.STORAGE: "it could not read or write its files",
            Failure.OTHER_BACKBONE: "its pretrained backbones are not the ones this run pinned",
            Failure.MALFORMED: "a message had the wrong names, shapes or types",
            Failure.SILENT: "it did not answer",
            Failure.NOT_TRAINED: "it completed no round, so the backbones do not know its classes",
        }[self]


class LabError(Exception):
    """Stops one lab's part in one exchange. The detail stays where it was raised."""

    def __init__(self, failure: Failure, detail: str = "") -> None:
        super().__init__(detail or failure.explanation)
        self.failure = failure


class Pin(Record):
    """What labs must agree on before their changes to a backbone can be averaged."""

    pretrained_sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    tail_stages: int
    size: int
    shapes: dict[str, tuple[int, ...]]

    @property
    def length(self) -> int:
        """The tail's tensors travel end to end in one vector, in the order of `shapes`."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class Payload(Record, arbitrary_types_allowed=True):
    """The content of one message."""


# From a lab to the server.


class Reply(Payload):
    """Anything that leaves a lab."""


class Profile(Reply):
    """A lab's coarse weight, and the public pretrained backbones that it holds."""

    weight: int = Field(ge=1, le=MAX_LAB_WEIGHT)
    pins: dict[str, Pin]


class Update(Reply):
    """One round's work.

    pins: the digest of each backbone's pin.
    changes: per backbone, the clipped change to its tail (int16; see `updates`).
    energies: per backbone, the squared length of that change (int64).
    trained: the Bloom filter of the classes trained (int16; see `names.sketch`).
    validation: for the weights received, the photos that the soft vote got right, and the photos scored (int64).
    """

    pins: dict[str, str]
    changes: dict[str, Vector]
    energies: Vector
    trained: Vector
    validation: Vector


class Counts(Reply):
    """Validation counts pooled over classes: a row for each member or candidate (int64; see `fusion_choice`)."""

    counts: Vector


class Done(Reply):
    """An acknowledgement."""


# From the server to a lab.


class Request(Payload):
    message_type: ClassVar[str]


class Describe(Request):
    """Answered with a Profile."""

    message_type = "query.describe"


class Weights(Request):
    """`offsets` holds each tail's distance from its pretrained weights (float16)."""

    pins: dict[str, str]
    offsets: dict[str, Vector]


class Train(Weights):
    """Answered with an Update. `limits` and `levels` set its integer scale."""

    message_type = "train.round"

    number: int = Field(ge=1)
    limits: dict[str, Annotated[float, Field(gt=0)]]
    levels: int = Field(ge=1)


class Deliver(Weights):
    """The final backbones, with the Bloom filter of all classes ever trained into them. Answered with Done."""

    message_type = "evaluate.deliver"

    trained: Vector


class ScoreMembers(Request):
    """Answered with Counts."""

    message_type = "query.members"


class ScoreFusions(Request):
    """Answered with Counts."""

    message_type = "query.fusions"

    candidates: tuple[Fusion, ...] = Field(min_length=1)


class Finish(Request):
    """The fusions compared, by name, and the one to export. Answered with Done: test figures stay at the lab."""

    message_type = "evaluate.finish"

    fusions: dict[str, Fusion]
    chosen: str


def expect(array: NDArray[Any], dtype: type[np.generic], *shape: int) -> None:
    """Check an array on arrival."""
    if array.dtype != dtype or array.shape != shape:
        raise LabError(Failure.MALFORMED)
