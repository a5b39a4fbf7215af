"""A lab's end of Flower's Fleet API, in place of a SuperNode: it listens on no port, and never fetches an app."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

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

_PIECE_S = 8
"""Long beside a round trip, and short beside the time after which a silent connection is given up."""
_FIRST_PIECE_BYTES = 2**14
_MIN_PIECE_BYTES = 2**12
_MAX_GROWTH = 8
_SHOW_AFTER_S = 1
_UNREADABLE = "This lab cannot read the server's request. Install the same fedleaf release as the server."


class Retries(Protocol):
    def pause(self, error: Exception) -> None:
        """A piece has failed. Wait before the next try, or raise to give up."""

    def reset(self) -> None:
        """A piece has crossed."""


class _Pace:
    """The size of the next piece in one direction, learned from the time that the last took."""

    def __init__(self, retries: Retries) -> None:
        self.length, self._retries = _FIRST_PIECE_BYTES, retries

    @contextmanager
    def attempt(self) -> Iterator[Callable[[int], None]]:
        """One try at a piece, which ends quietly if the connection breaks. Yields the function to tell its size to."""
        started = time.monotonic()

        def crossed(length: int) -> None:
            took = time.monotonic() - started
            if length == self.length or took > _PIECE_S:  # A short, quick piece shows only the round trip.
                fitting = int(length * _PIECE_S / max(took, _PIECE_S / _MAX_GROWTH))
                self.length = min(max(fitting, _MIN_PIECE_BYTES), pieces.MAX_PIECE_BYTES)

        try:
            yield crossed
        except httpx.TransportError as error:
            self.length = _MIN_PIECE_BYTES
            self._retries.pause(error)
        else:
            self._retries.reset()


class _Meter(ExitStack):
    """A transfer's progress bar, which appears only if the transfer lasts."""

    def __init__(self, progress: Progress, verb: str) -> None:
        super().__init__()
        self._progress, self._verb = progress, verb
        self._started, self._done = time.monotonic(), 0
        self._advance: Advance | None = None

    def show(self, done: int, size: int) -> None:
        if self._advance:
            self._advance(done - self._done)
        elif done < size and time.monotonic() - self._started > _SHOW_AFTER_S:
            self._advance = self.enter_context(self._progress.bar(f"{self._verb} {decimal(size)}", size, done))
        self._done = done


class Node:
    """A transfer outlasts any broken connection, and goes on from the byte that it had reached."""

    def __init__(self, http: httpx.Client, public_key: str, retries: Retries, progress: Progress) -> None:
        """Go online. A request that this node has not answered is then handed to it again."""
        self._http, self._progress = http, progress
        self._down, self._up = _Pace(retries), _Pace(retries)
        request = fleet_pb2.ActivateNodeRequest(public_key=public_key.encode(), heartbeat_interval=HEARTBEAT_S)
        self._node = node_pb2.Node(node_id=self._call("activate-node", request, fleet_pb2.ActivateNodeResponse).node_id)

    def leave(self) -> None:
        request = fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id)
        self._call("deactivate-node", request, fleet_pb2.DeactivateNodeResponse)

    def beat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_S)
        self._call("send-node-heartbeat", request, heartbeat_pb2.SendNodeHeartbeatResponse)

    def receive(self) -> Message | None:
        """The request that awaits this node's reply, if any. None too if the server cannot be reached between two."""
        try:
            if (downloaded := self._download()) is None:
                return None
            message_id, content = downloaded
            message = transport.unwrap(message_id, pieces.unframe(content).objects)
        except BundleError as error:
            raise FedleafError(_UNREADABLE) from error
        if message is None:
            raise FedleafError(_UNREADABLE)
        return message

    def send(self, request: Message, reply: Message) -> bool:
        """Returns whether the server took the reply. It does not if it has stopped waiting."""
        reply.metadata.created_at, reply.metadata.ttl = request.metadata.created_at, request.metadata.ttl
        parcel = transport.wrap(reply)
        announcement = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[parcel.header], message_object_trees=[parcel.tree]
        )
        objects = (item.deflate() for item in parcel.objects.values())
        content = pieces.frame([announcement.SerializeToString(deterministic=True), *objects])
        if len(content) > pieces.MAX_BUNDLE_BYTES:
            raise FedleafError("This lab's answer exceeds 1 GiB. Ask the coordinator for a recipe that shares less.")
        return self._upload(request.metadata.message_id, content)

    def _download(self) -> tuple[str, bytes] | None:
        place, content = None, bytearray()
        with _Meter(self._progress, "Receiving") as meter:
            while True:
                wish = Download(
                    node_id=self._node.node_id,
                    message_id=place.message_id if place else "",
                    offset=len(content),
                    length=self._down.length,
                )
                with (
                    self._down.attempt() as crossed,
                    self._http.stream("POST", pieces.REQUEST_PATH, params=wish.model_dump()) as response,
                ):
                    if response.raise_for_status().status_code == httpx.codes.NO_CONTENT:
                        response.read()  # Or else the connection is not used again.
                        return None
                    place = _place_in(response)
                    if wish.message_id not in ("", place.message_id):
                        return None
                    for chunk in response.iter_raw():
                        content += chunk
                        if len(content) > place.size:
                            raise BundleError
                        meter.show(len(content), place.size)
                    crossed(len(content) - wish.offset)
                if place is None:
                    return None
                if len(content) == place.size:
                    return place.message_id, bytes(content)

    def _upload(self, message_id: str, content: bytes) -> bool:
        digest, received = hashlib.sha256(content).hexdigest(), 0
        with _Meter(self._progress, "Sending") as meter:
            while received < len(content):
                piece = Upload(
                    node_id=self._node.node_id, message_id=message_id, digest=digest, size=len(content), offset=received
                )
                with self._up.attempt() as crossed:
                    body = content[received : received + self._up.length]
                    response = self._http.post(pieces.REPLY_PATH, params=piece.model_dump(), content=body)
                    if response.status_code == httpx.codes.GONE:
                        return False
                    received = _place_in(response.raise_for_status()).offset
                    crossed(len(body))
                    meter.show(received, len(content))
        return True

    def _call(self, name: str, request: Any, kind: type[Proto]) -> Proto:
        return transport.call(self._http, FLEET_PATH + name, request, kind)


def _place_in(response: httpx.Response) -> Place:
    try:
        return Place.model_validate_json(response.headers.get(pieces.PLACE_HEADER, ""))
    except ValidationError as error:
        raise FedleafError(_UNREADABLE) from error
