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

from fedleaf_common.config.recipe import FusionRecipe
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.results import NetworkCalibration, PooledGain, RoundSummary, SummedScore, Traffic, Tuning
from fedleaf_common.secure_sum.terms import Offer, Terms
from fedleaf_common.storage.files import Record
from fedleaf_common.updates import MAX_LAB_WEIGHT, MAX_LABS, TRAINED_PARTS
from fedleaf_common.updates import Part as Part

MAX_SURVEYS = 3

Vector = Annotated[NDArray[Any], InstanceOf[np.ndarray]]
Printable = Annotated[str, Field(pattern=r"^\P{Cc}+$")]
Plain = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.]{1,128}$")]


class Failure(IntEnum):
    """Why a lab gave no usable answer. An error's text may hold paths, so only this code travels."""

    INTERNAL = 100
    DIVERGED = 101
    PHOTOS = 102
    STORAGE = 103
    OTHER_BACKBONE = 104
    MALFORMED = 105
    SILENT = 106
    POLICY = 108
    MASKING = 109
    REPEATED = 110
    BUDGET = 111

    @property
    def explanation(self) -> str:
        """The reason in words, to follow "Lab north is left out of round 3:"."""
        return {
            Failure.INTERNAL: "it met an error",
            Failure.DIVERGED: "its training diverged",
            Failure.PHOTOS: "one of its photos changed or could not be read",
            Failure.STORAGE: "it could not read or write its files",
            Failure.OTHER_BACKBONE: "its pretrained backbones are not the ones this run pinned",
            Failure.MALFORMED: "a message had the wrong names, shapes or types",
            Failure.SILENT: "it did not answer in time",
            Failure.POLICY: "the request went against its own policy",
            Failure.MASKING: "it could not go on with the masked sum",
            Failure.REPEATED: "it has already given this answer to another sum",
            Failure.BUDGET: "its privacy budget is spent",
        }[self]


class LabError(Exception):
    """An error that stops one lab's part in one exchange. The detail stays where it was raised."""

    def __init__(self, failure: Failure, detail: str = "") -> None:
        super().__init__(detail or failure.explanation)
        self.failure = failure


class BackboneSpec(Record):
    """What labs must agree on before their changes to a backbone can be averaged."""

    pretrained_sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    tail_stages: int
    size: int
    shapes: dict[str, tuple[Annotated[int, Field(ge=1)], ...]]

    @property
    def length(self) -> int:
        """The number of trained weights. They travel end to end in one vector, in the order of `shapes`."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    @property
    def is_solved(self) -> bool:
        """Whether it is a solved member's. Only those have weights for familiarity."""
        return any(name.startswith("familiarity.") for name in self.shapes)

    @property
    def last_part(self) -> Part:
        """The part that gives the answers, which every lab that adds to this backbone changes."""
        return "solution" if self.is_solved else "projection"

    @property
    def tail(self) -> slice:
        """Where the tail's weights lie in that vector. A frozen or solved member has none."""
        return self.parts.get("tail", slice(0, 0))

    @property
    def moments(self) -> slice:
        """Where a solved member's means and scales lie in that vector. A survey sets them, and no round."""
        return slice(0, self.parts["solution"].start)

    @property
    def parts(self) -> dict[Part, slice]:
        """Where the parts that rounds change lie in that vector.

        A tail and its projection are summed apart, because a lab under differential privacy trains only the latter.
        """
        cut = sum(math.prod(shape) for name, shape in self.shapes.items() if self.part_of(name) != self.last_part)
        if self.is_solved:
            return {"solution": slice(cut, self.length)}
        parts: dict[Part, slice] = {"tail": slice(0, cut), "projection": slice(cut, self.length)}
        return {part: span for part, span in parts.items() if span.stop > span.start}

    def part_of(self, tensor: str) -> Part | None:
        """Return the part that a tensor belongs to, or None for a solved member's moments."""
        if self.is_solved:
            return None if tensor.startswith("tail.") else "solution"
        return "projection" if tensor.startswith("projection.") else "tail"


class Payload(Record, arbitrary_types_allowed=True):
    """The content of one message."""


# From a lab to the server.


class Reply(Payload):
    """Anything that leaves a lab."""


class Profile(Reply):
    """A lab's coarse weight, its public pretrained backbones, and how it takes part.

    reach: per backbone, how far a round may move a weight, which follows from the recipe.
    members: what its final fusion fuses: backbones, or its own recipe as a whole.
    parts: the parts of each backbone that it trains.
    noise: the standard deviation of the noise on its validation counts.
    compares: whether it also trains alone, and has validation photos on which to compare.
    """

    weight: int = Field(ge=1, le=MAX_LAB_WEIGHT)
    pins: dict[Plain, BackboneSpec] = Field(min_length=1, max_length=32)
    reach: dict[Plain, Annotated[float, Field(gt=0, le=30)]]
    members: tuple[Printable, ...] = Field((), max_length=32)
    parts: tuple[Part, ...] = TRAINED_PARTS
    min_labs: int = Field(1, ge=1, le=MAX_LABS)
    noise: float = Field(0, ge=0, le=1000)
    compares: bool = False


class Contribution(Reply):
    """A lab's terms in a sum, masked in a deployment. `updates` holds the arrays' names.

    moments/<backbone>: the mean and the spread of each of a solved member's features (int64; see `moments`).
    tail/, projection/ or solution/<backbone>: the clipped change to that part (int16; see `updates`).
    energy/<any of those>: the squared length of that change (int64).
    trained: the Bloom filter of the classes trained (int16; see `names.sketch`).
    validation: for the weights received, the photos that the soft vote got right, and the photos scored (int64).
    fall: the points by which that accuracy lies under the lab's best in this run (int64). Only in a simulation without
        masks: a server decides which weights each lab has scored, so no sum could hide one lab's fall.
    counts: validation counts pooled over classes, a row for each member or candidate (int64; see `selection`).
    costs: the mean log-loss of the validation photos at each temperature (int64; see `calibration`).
    remoteness: for each crop, how remote its validation photos are on average (int64; see `remoteness`).
    """

    arrays: dict[str, Vector]


class Receipt(Reply):
    """Whether the lab has validation counts to give for tuning the fusion, of which members, and by which rule.

    One that `calibrates` also answers by name anchors, as the network's model does.
    """

    tunes: bool
    calibrates: bool = False
    members: tuple[Printable, ...] = Field(min_length=1, max_length=32)
    fusion: FusionRecipe = FusionRecipe()


class Done(Reply):
    """An acknowledgement."""


class Offered(Reply):
    """A lab's keys for one masked sum. `distrusted` names the peers whose keys this lab has not accepted."""

    offer: Offer
    distrusted: tuple[str, ...]


class Shares(Reply):
    """Secret shares, by peer: sealed packets in answer to Share, and bare shares in answer to Unmask."""

    shares: dict[str, bytes]


class Signature(Reply):
    """A lab's signature on the list of labs in a masked sum."""

    signature: bytes


# From the server to a lab.


class Request(Payload):
    """Anything that the server asks of a lab."""

    message_type: ClassVar[str]


class Describe(Request):
    """A request that the lab describe itself. Answered with a Profile."""

    message_type = "query.describe"


class Question(Request):
    """A request for a lab's terms in a sum. Answered with a Contribution.

    In a masked sum, `packets` holds the shares that peers sealed for this lab.
    """

    packets: dict[str, bytes] = {}

    @property
    def label(self) -> str:
        """The question's name within a run. A lab lets its answer to each label be unmasked only once."""
        raise NotImplementedError

    @property
    def subject(self) -> str:
        """The digest of the part of this question that is the same for all labs."""
        alike = self.model_dump_json(exclude={"packets", "offsets", "score"})
        return hashlib.sha256(f"{self.message_type} {alike}".encode()).hexdigest()


class Survey(Question):
    """A request for the moments of some solved members' features. `number` counts the attempts from 1."""

    message_type = "query.survey"

    number: int = Field(ge=1, le=MAX_SURVEYS)
    pins: dict[str, str]

    @property
    def label(self) -> str:
        return f"survey {self.number}"


class Weights(Request):
    """The shared backbones as they stood `after` a round, or at the start of the run if that is 0.

    offsets: the distance from the pretrained weights (float16), for each backbone of this lab's that has moved.
    digests: the SHA-256 of the offsets of every shared backbone that has moved.
    naming: the shared backbones that most labs have as members. The Bloom filter lists the classes trained in these.
    """

    after: int = Field(ge=0)
    naming: tuple[str, ...] = ()
    pins: dict[str, str]
    digests: dict[str, str]
    offsets: dict[str, Vector]

    @property
    def all_moved(self) -> bool:
        """Whether every shared backbone has been trained at least once.

        Until then no lab gives a score. Some labs could give none, and the sum would then show the scores of the rest.
        """
        return self.digests.keys() == self.pins.keys()


class Train(Weights, Question):
    """A request to train for one round. `limits` and `levels` set the integer scale of the changes.

    `solving` has, for each solved member, the weight of all the labs that are asked to add to it. `score` is the run's
    latest, which the lab only shows.
    """

    message_type = "train.round"

    number: int = Field(ge=1)
    limits: dict[str, Annotated[float, Field(gt=0)]]
    levels: int = Field(ge=1)
    solving: dict[str, Annotated[int, Field(ge=0, le=MAX_LABS * MAX_LAB_WEIGHT)]] = {}
    score: SummedScore | None = None

    @property
    def label(self) -> str:
        return f"round {self.number}"


class Deliver(Weights):
    """The final backbones, with the Bloom filter of classes trained into them. Answered with a Receipt.

    `contributed` names the backbones that hold at least one round of this lab's work. It differs between labs, so no
    reply may depend on it.
    """

    message_type = "evaluate.deliver"

    trained: Vector
    contributed: tuple[str, ...]

    @property
    def identity(self) -> str:
        """The digest of the part of this delivery that is the same for all labs."""
        alike = self.model_dump_json(include={"after", "naming", "pins", "digests"}) + array_digest(self.trained)
        return hashlib.sha256(alike.encode()).hexdigest()


class AboutDelivered(Question):
    """A question about the final backbones. `delivered` is their delivery's `identity`, the same for all labs."""

    delivered: str


class Review(AboutDelivered):
    """A request for the validation count of the delivered backbones, which no further round will check."""

    message_type = "query.review"

    after: int = Field(ge=0)

    @property
    def label(self) -> str:
        return f"review {self.after}"


class ScoreMembers(AboutDelivered):
    """A request for the validation counts of each member of the ensemble."""

    message_type = "query.members"

    @property
    def label(self) -> str:
        return "members"


class ScoreFusions(AboutDelivered):
    """A request for the validation counts of some candidate fusions. `number` counts these requests from 1."""

    message_type = "query.fusions"

    number: int = Field(ge=1)
    candidates: tuple[Fusion, ...] = Field(min_length=1)

    @property
    def label(self) -> str:
        return f"fusions {self.number}"


class Calibrate(AboutDelivered):
    """A request for what calibrates the `fusion` of some shared `members`, and sets each crop's limit."""

    message_type = "query.calibrate"

    members: tuple[str, ...] = Field(min_length=1)
    fusion: Fusion

    @property
    def label(self) -> str:
        return "calibration"


class Compare(AboutDelivered):
    """A request for the validation counts of the delivered model, under the chosen fusion, against training alone."""

    message_type = "query.compare"

    tuning: Tuning

    @property
    def label(self) -> str:
        return "comparison"


class Finish(Request):
    """The fusion to export, and the run's story for the lab's report. Answered with Done: test figures stay.

    `work` is this run's part of the lineage, and `score` its last summed score.
    """

    message_type = "evaluate.finish"

    tuning: Tuning
    rounds: tuple[RoundSummary, ...]
    traffic: Traffic
    calibration: NetworkCalibration | None = None
    gain: PooledGain | None = None
    work: dict[str, int] = {}
    score: SummedScore | None = None


class Open(Request):
    """The start of a masked sum (see `secure_sum`), among labs with these public keys. Answered with Offered."""

    message_type = "query.open"

    sum_id: str
    keys: dict[Printable, str] = Field(max_length=MAX_LABS)


class Share(Request):
    """The terms of a masked sum, under which labs share out their secrets. Answered with Shares."""

    message_type = "query.share"

    terms: Terms


class Confirm(Request):
    """The labs whose answers arrived, for each of them to sign. Answered with a Signature."""

    message_type = "query.confirm"

    survivors: tuple[str, ...]


class Unmask(Request):
    """A request for the shares that take the masks off a confirmed sum. Answered with Shares."""

    message_type = "query.unmask"

    survivors: tuple[str, ...]
    signatures: dict[str, bytes]


def expect(array: NDArray[Any], dtype: type[np.generic], *shape: int) -> None:
    """Check an array on arrival."""
    if array.dtype != dtype or array.shape != shape:
        raise LabError(Failure.MALFORMED)


def array_digest(array: NDArray[Any]) -> str:
    """Return the SHA-256 of an array's bytes."""
    return hashlib.sha256(array.data).hexdigest()
