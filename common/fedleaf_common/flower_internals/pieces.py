"""How a message crosses a poor link: as one bundle of Flower's objects, in pieces that can resume at any byte.

Flower's own transfers cost a round trip for each object, repeat an object that breaks off, and are dropped after 180 s
without one. So they run only on the server's loopback, between the depot and the SuperLink.
"""

from collections.abc import Iterable
from typing import Annotated, NamedTuple, TypeVar

from flwr.proto import recorddict_pb2
from flwr.supercore.inflatable.inflatable_object import get_object_id
from pydantic import BaseModel, Field

Proto = TypeVar("Proto")

REQUEST_PATH = "/fedleaf/request"
REPLY_PATH = "/fedleaf/reply"
PLACE_HEADER = "fedleaf-place"
MAX_PIECE_BYTES = 2**21
MAX_BUNDLE_BYTES = 2**30
ABSENCE_S = 600
"""How long each side waits for the other to come back, where it could go on alone."""

_Count = Annotated[int, Field(ge=0, le=MAX_BUNDLE_BYTES)]


class Place(BaseModel):
    """A byte of a bundle. `message_id` is that of the server's request, for its reply too."""

    message_id: str
    size: _Count
    offset: _Count


class Download(BaseModel):
    """A node's call for the next piece of this request, or for the first of any other."""

    node_id: int
    message_id: str
    offset: _Count
    length: int = Field(ge=1, le=MAX_PIECE_BYTES)


class Upload(Place):
    """A piece of a node's reply. Pieces with the same `digest` belong together, even across a restart."""

    node_id: int
    digest: str


class BundleError(Exception):
    """The bytes form no message."""


class Bundle(NamedTuple):
    """The Fleet call or response that announces a message, and the message's objects by their ids."""

    announcement: bytes
    objects: dict[str, bytes]

    def announced(self, kind: type[Proto]) -> Proto:
        """The announcement as a protobuf message of this kind."""
        return _parse(kind, self.announcement)


def frame(parts: Iterable[bytes]) -> bytes:
    """A bundle's bytes: the announcement, then the objects. Parts framed one by one may be joined afterwards."""
    framed: bytes = recorddict_pb2.BytesList(vals=parts).SerializeToString()
    return framed


def unframe(content: bytes) -> Bundle:
    """The bundle in these bytes. Raises BundleError if they form none."""
    announcement, *objects = _parse(recorddict_pb2.BytesList, content).vals or [b""]
    return Bundle(announcement, {get_object_id(item): item for item in objects})


def _parse(kind: type[Proto], content: bytes) -> Proto:
    try:
        parsed: Proto = kind.FromString(content)  # type: ignore[attr-defined]
    except Exception as error:  # Protobuf is Flower's dependency, so its DecodeError is not named here.
        raise BundleError from error
    return parsed
