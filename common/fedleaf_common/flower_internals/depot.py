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
    """A request that awaits its reply. `frames` holds its objects from the link, shared with those that are alike."""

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
        """Add a piece. One that was given up may still arrive beside its repeat, so known bytes are passed over."""
        have = len(self.content)
        if offset <= have:
            self.content += chunk[have - offset : self.size - offset]


@dataclass
class Box:
    """One node's transfers. `answered` is the last request whose reply went to the link whole.

    `queued` counts the requests that the link may still hold for the node.
    """

    queued: int = 0
    request: _Request | None = None
    reply: PartialReply | None = None
    answered: str = ""
    moved_at: float = -math.inf
    lock: threading.Lock = field(default_factory=threading.Lock)

    def holds(self, message_id: str) -> bool:
        """Whether this request is the node's open one."""
        request = self.request
        return request is not None and request.message_id == message_id


class Depot:
    """The server's store of transfers in progress.

    The link hands a request out once. From here a node can fetch it again, after a cut or a restart.

    `proof` is always the node's own, and the link checks it again.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._boxes: dict[int, Box] = {}

    def box(self, node_id: int) -> Box:
        """A node's transfers."""
        return self._boxes.setdefault(node_id, Box())

    def queue(self, node_id: int) -> None:
        """Note that the link has a request for this node. Until then, the node's polls cost the link nothing."""
        box = self.box(node_id)
        with box.lock:
            box.queued += 1

    def hand_out(self, key: str, proof: Mapping[str, str], wanted: Download) -> tuple[Place, bytes] | None:
        """A piece of the node's open request, if it has one."""
        box = self._box_of(key, wanted.node_id)
        node = node_pb2.Node(node_id=wanted.node_id)
        with box.lock:
            if box.request is None and box.queued:
                pull = fleet_pb2.PullMessagesRequest(node=node)
                pulled = self._link.fleet("pull-messages", pull, fleet_pb2.PullMessagesResponse, proof)
                box.request = _Request(pulled) if pulled.messages_list else None
                box.queued -= 1
            if box.request is None or not self._complete(box.request, node, proof):
                box.request = None
                return None
            parts = [pieces.frame([box.request.announcement.SerializeToString()]), *box.request.frames.values()]
            offset = wanted.offset if box.holds(wanted.message_id) else 0
            box.moved_at = time.monotonic()
            place = Place(message_id=box.request.message_id, size=sum(map(len, parts)), offset=offset)
        return place, _slice(parts, offset, wanted.length)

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
            box.moved_at = time.monotonic()
            received = len(reply.content)
            if received == reply.size:
                self._pass_on(pieces.unframe(bytes(reply.content)), node_pb2.Node(node_id=piece.node_id), proof)
                box.request = None
                box.reply = None
                box.answered = piece.message_id
            return received

    def withdraw(self, node_id: int, message_id: str) -> None:
        """Forget a request, and any part of its reply."""
        box = self.box(node_id)
        with box.lock:
            if box.holds(message_id):
                box.request = None
                box.reply = None

    def answered(self, message_ids: Collection[str]) -> list[str]:
        """Those of these requests whose replies have gone to the link."""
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
