"""Where the server keeps each node's request until it is answered, and each reply until it is whole."""

import math
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2

from fedleaf_common.flower_internals import pieces, transport
from fedleaf_common.flower_internals.link import Link
from fedleaf_common.flower_internals.pieces import Download, Place, Upload
from fedleaf_common.protocol.enrolment import Refusal, RefusedError


@dataclass
class _Request:
    """`frames` holds the framed objects that have come from the link. Requests share those that are alike."""

    announcement: fleet_pb2.PullMessagesResponse
    frames: dict[str, bytes] = field(default_factory=dict)

    @property
    def message_id(self) -> str:
        return str(self.announcement.message_object_trees[0].object_id)


@dataclass
class PartialReply:
    """The bytes of a reply that have arrived, up to the first gap."""

    digest: str
    size: int
    content: bytearray = field(default_factory=bytearray)

    def write(self, offset: int, chunk: bytes) -> None:
        """A piece that was given up may still be arriving beside its repeat, so bytes already here are passed over."""
        have = len(self.content)
        if offset <= have:
            self.content += chunk[have - offset : self.size - offset]


@dataclass
class Box:
    """One node's transfers. `answered` is the last request whose reply went to the link whole."""

    request: _Request | None = None
    reply: PartialReply | None = None
    answered: str = ""
    moved_at: float = -math.inf
    lock: threading.Lock = field(default_factory=threading.Lock)

    def holds(self, message_id: str) -> bool:
        request = self.request
        return request is not None and request.message_id == message_id


class Depot:
    """The link hands a request out once. From here a node can fetch it again, after a cut or a restart.

    `proof` is always the node's own, and the link checks it again.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._boxes: dict[int, Box] = {}

    def box(self, node_id: int) -> Box:
        return self._boxes.setdefault(node_id, Box())

    def hand_out(self, key: str, proof: Mapping[str, str], wish: Download) -> tuple[Place, bytes] | None:
        """A piece of the node's open request, if it has one."""
        box, node = self._box_of(key, wish.node_id), node_pb2.Node(node_id=wish.node_id)
        with box.lock:
            if box.request is None:
                pull = fleet_pb2.PullMessagesRequest(node=node)
                pulled = self._link.fleet("pull-messages", pull, fleet_pb2.PullMessagesResponse, proof)
                box.request = _Request(pulled) if pulled.messages_list else None
            if box.request is None or not self._complete(box.request, node, proof):
                box.request = None
                return None
            parts = [pieces.frame([box.request.announcement.SerializeToString()]), *box.request.frames.values()]
            offset = wish.offset if box.holds(wish.message_id) else 0
            box.moved_at = time.monotonic()
            place = Place(message_id=box.request.message_id, size=sum(map(len, parts)), offset=offset)
        return place, _slice(parts, offset, wish.length)

    def expect(self, key: str, piece: Upload) -> PartialReply | None:
        """The reply to which this piece belongs, unless its request is closed."""
        box = self._box_of(key, piece.node_id)
        with box.lock:
            if not box.holds(piece.message_id):
                return None
            if box.reply is None or (box.reply.digest, box.reply.size) != (piece.digest, piece.size):
                box.reply = PartialReply(piece.digest, piece.size)
            return box.reply

    def take_in(self, key: str, proof: Mapping[str, str], piece: Upload) -> int | None:
        """Pass the reply on once it is whole. Returns the bytes received, or None if its request was withdrawn."""
        box = self._box_of(key, piece.node_id)
        with box.lock:
            if box.answered == piece.message_id:
                return piece.size
            reply = box.reply
            if reply is None or reply.digest != piece.digest or not box.holds(piece.message_id):
                return None
            box.moved_at, received = time.monotonic(), len(reply.content)
            if received == reply.size:
                self._pass_on(pieces.unframe(bytes(reply.content)), node_pb2.Node(node_id=piece.node_id), proof)
                box.request, box.reply, box.answered = None, None, piece.message_id
            return received

    def withdraw(self, node_id: int, message_id: str) -> None:
        box = self.box(node_id)
        with box.lock:
            if box.holds(message_id):
                box.request, box.reply = None, None

    def answered(self, message_ids: Collection[str]) -> list[str]:
        return [box.answered for box in list(self._boxes.values()) if box.answered in message_ids]

    def _box_of(self, key: str, node_id: int) -> Box:
        if self._link.node_with(key) != node_id:  # It went online at an earlier link.
            raise RefusedError(Refusal.NOT_READY)
        return self.box(node_id)

    def _complete(self, request: _Request, node: node_pb2.Node, proof: Mapping[str, str]) -> bool:
        """Take the request's objects from the link. False if it has been withdrawn."""
        run_id = request.announcement.messages_list[0].metadata.run_id
        held = [box.request for box in list(self._boxes.values())]
        for object_id in transport.object_ids(request.announcement.message_object_trees[0]):
            framed = next((other.frames[object_id] for other in held if other and object_id in other.frames), None)
            while framed is None:
                pull = message_pb2.PullObjectRequest(node=node, run_id=run_id, object_id=object_id)
                pulled = self._link.fleet("pull-object", pull, message_pb2.PullObjectResponse, proof)
                if not pulled.object_found:
                    return False
                if pulled.object_available:
                    framed = pieces.frame([pulled.object_content])
                else:
                    time.sleep(0.02)
            request.frames[object_id] = framed
        return True

    def _pass_on(self, bundle: pieces.Bundle, node: node_pb2.Node, proof: Mapping[str, str]) -> None:
        """The heartbeat comes first, since the link drops the reply of a node that it takes for gone."""
        announcement = bundle.announced(fleet_pb2.PushMessagesRequest)
        beat = heartbeat_pb2.SendNodeHeartbeatRequest(node=node, heartbeat_interval=transport.HEARTBEAT_S)
        self._link.fleet("send-node-heartbeat", beat, heartbeat_pb2.SendNodeHeartbeatResponse, proof)
        pushed = self._link.fleet("push-messages", announcement, fleet_pb2.PushMessagesResponse, proof)
        for object_id in bundle.objects.keys() & set(pushed.objects_to_push):
            push = message_pb2.PushObjectRequest(
                node=node,
                run_id=self._link.run_id,
                session_id=pushed.session_id,
                object_id=object_id,
                object_content=bundle.objects[object_id],
            )
            self._link.fleet("push-object", push, message_pb2.PushObjectResponse, proof)


def _slice(parts: list[bytes], offset: int, length: int) -> bytes:
    """Like slicing the joined parts, without joining them."""
    found = bytearray()
    for part in parts:
        found += part[offset : offset + length - len(found)]
        offset = max(0, offset - len(part))
    return bytes(found)
