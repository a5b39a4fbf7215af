"""A lab's end of Flower's Fleet API, in place of a SuperNode: it listens on no port, and never fetches an app."""

import hashlib
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import httpx
from flwr.app import Message
from flwr.proto import fleet_pb2, heartbeat_pb2, node_pb2
from pydantic import ValidationError
from rich.filesize import decimal

from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals import pieces, transport
from fedleaf_common.flower_internals.pieces import BundleError, Download, Place, Upload
from fedleaf_common.flower_internals.transport import FLEET_PATH, HEARTBEAT_S, Proto
from fedleaf_common.progress import Advance, Progress

T = TypeVar("T")

_PIECE_S = 8
"""Long beside a round trip, and short beside the time after which a silent connection is given up."""
_FIRST_PIECE_BYTES = 2**14
_MIN_PIECE_BYTES = 2**12
_MAX_GROWTH = 8
_SHOW_AFTER_S = 1
_UNREADABLE = "This lab cannot read the server's request. Install the same fedleaf release as the server."


class Retries(Protocol):
    """The lab's rule for waiting out a broken connection."""

    def call(self, action: Callable[[], T], faults: tuple[type[Exception], ...]) -> T:
        """The result of `action`, repeated after any of `faults` until it succeeds or the lab gives up."""


class _PieceSize:
    """The size of the next piece in one direction, learned from the time that the last took."""

    def __init__(self, retries: Retries) -> None:
        self.length = _FIRST_PIECE_BYTES
        self._retries = retries
        self._started = 0.0

    def move(self, piece: Callable[[], T]) -> T:
        """The result of moving one piece. If the connection breaks, it is tried again at the smallest size."""

        def attempt() -> T:
            self._started = time.monotonic()
            try:
                return piece()
            except httpx.TransportError:
                self.length = _MIN_PIECE_BYTES
                raise

        return self._retries.call(attempt, (httpx.TransportError,))

    def crossed(self, length: int) -> None:
        """Learn from the piece of this many bytes that has just crossed."""
        took = time.monotonic() - self._started
        if length == self.length or took > _PIECE_S:  # A short, quick piece shows only the round trip.
            fitting = int(length * _PIECE_S / max(took, _PIECE_S / _MAX_GROWTH))
            self.length = min(max(fitting, _MIN_PIECE_BYTES), pieces.MAX_PIECE_BYTES)


@dataclass
class _Incoming:
    """The bytes of a request that have arrived. `size` is unknown until its first piece."""

    message_id: str = ""
    size: int | None = None
    content: bytearray = field(default_factory=bytearray)

    @property
    def whole(self) -> bool:
        return len(self.content) == self.size


class _Meter(ExitStack):
    """A transfer's progress bar, which appears only if the transfer lasts."""

    def __init__(self, progress: Progress, verb: str) -> None:
        super().__init__()
        self._progress = progress
        self._verb = verb
        self._started = time.monotonic()
        self._done = 0
        self._advance: Advance | None = None

    def show(self, done: int, size: int) -> None:
        """Show that `done` of `size` bytes have crossed."""
        if self._advance:
            self._advance(done - self._done)
        elif done < size and time.monotonic() - self._started > _SHOW_AFTER_S:
            self._advance = self.enter_context(self._progress.bar(f"{self._verb} {decimal(size)}", size, done))
        self._done = done


class Node:
    """A lab as Flower's link sees it. A transfer outlasts a broken connection, and goes on from its last byte."""

    def __init__(self, http: httpx.Client, public_key: str, retries: Retries, progress: Progress) -> None:
        """Go online. A request that this node has not answered is then handed to it again."""
        self._http = http
        self._progress = progress
        self._down = _PieceSize(retries)
        self._up = _PieceSize(retries)
        request = fleet_pb2.ActivateNodeRequest(public_key=public_key.encode(), heartbeat_interval=HEARTBEAT_S)
        self._node = node_pb2.Node(node_id=self._call("activate-node", request, fleet_pb2.ActivateNodeResponse).node_id)

    def leave(self) -> None:
        """Go offline."""
        request = fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id)
        self._call("deactivate-node", request, fleet_pb2.DeactivateNodeResponse)

    def beat(self) -> None:
        """Tell the link that this node is still there."""
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_S)
        self._call("send-node-heartbeat", request, heartbeat_pb2.SendNodeHeartbeatResponse)

    def receive(self) -> Message | None:
        """The request that awaits this node's reply, if any."""
        try:
            incoming = self._download()
            if incoming is None:
                return None
            message = transport.unwrap(incoming.message_id, pieces.unframe(bytes(incoming.content)).objects)
        except BundleError as error:
            raise FedleafError(_UNREADABLE) from error
        if message is None:
            raise FedleafError(_UNREADABLE)
        return message

    def send(self, request: Message, reply: Message) -> bool:
        """Send a reply. Returns whether the server took it, which it does not once it has stopped waiting."""
        reply.metadata.created_at = request.metadata.created_at
        reply.metadata.ttl = request.metadata.ttl
        parcel = transport.wrap(reply)
        announcement = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[parcel.header], message_object_trees=[parcel.tree]
        )
        objects = (item.deflate() for item in parcel.objects.values())
        content = pieces.frame([announcement.SerializeToString(deterministic=True), *objects])
        if len(content) > pieces.MAX_BUNDLE_BYTES:
            raise FedleafError("This lab's answer exceeds 1 GiB. Ask the coordinator for a recipe that shares less.")
        return self._upload(request.metadata.message_id, content)

    def _download(self) -> _Incoming | None:
        incoming = _Incoming()
        with _Meter(self._progress, "Receiving") as meter:
            while not incoming.whole:
                if not self._down.move(partial(self._download_piece, incoming, meter)):
                    return None
        return incoming

    def _download_piece(self, incoming: _Incoming, meter: _Meter) -> bool:
        """Add the next piece to `incoming`. False if the server has no request for this node, or has withdrawn it."""
        wanted = Download(
            node_id=self._node.node_id,
            message_id=incoming.message_id,
            offset=len(incoming.content),
            length=self._down.length,
        )
        with self._http.stream("POST", pieces.REQUEST_PATH, params=wanted.model_dump()) as response:
            if response.raise_for_status().status_code == httpx.codes.NO_CONTENT:
                response.read()  # Or else the connection is not used again.
                return False
            place = _place_in(response)
            if incoming.message_id not in ("", place.message_id):
                return False
            incoming.message_id = place.message_id
            incoming.size = place.size
            for chunk in response.iter_raw():
                incoming.content += chunk
                if len(incoming.content) > place.size:
                    raise BundleError
                meter.show(len(incoming.content), place.size)
        self._down.crossed(len(incoming.content) - wanted.offset)
        return True

    def _upload(self, message_id: str, content: bytes) -> bool:
        digest = hashlib.sha256(content).hexdigest()
        offset = 0
        with _Meter(self._progress, "Sending") as meter:
            while offset < len(content):
                piece = Upload(
                    node_id=self._node.node_id, message_id=message_id, digest=digest, size=len(content), offset=offset
                )
                received = self._up.move(partial(self._upload_piece, piece, content))
                if received is None:
                    return False
                offset = received
                meter.show(offset, len(content))
        return True

    def _upload_piece(self, piece: Upload, content: bytes) -> int | None:
        """Send one piece. Returns the bytes that the server now has, or None if it has stopped waiting."""
        body = content[piece.offset : piece.offset + self._up.length]
        response = self._http.post(pieces.REPLY_PATH, params=piece.model_dump(), content=body)
        if response.status_code == httpx.codes.GONE:
            return None
        received = _place_in(response.raise_for_status()).offset
        self._up.crossed(len(body))
        return received

    def _call(self, name: str, request: Any, kind: type[Proto]) -> Proto:
        return transport.call(self._http, FLEET_PATH + name, request, kind)


def _place_in(response: httpx.Response) -> Place:
    try:
        return Place.model_validate_json(response.headers.get(pieces.PLACE_HEADER, ""))
    except ValidationError as error:
        raise FedleafError(_UNREADABLE) from error
