"""A Grid over a SuperLink, for nodes on poor links.

Flower's own Grid blocks on one slow upload whatever the timeout, polls every three seconds, and loses a request when
its node restarts or falls silent.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from flwr.app import DEFAULT_TTL, Message
from flwr.proto import message_pb2, node_pb2, runtime_pb2

from fedleaf_common.flower_internals import SERVER_NODE_ID, OwnGrid, transport
from fedleaf_common.flower_internals.depot import Depot
from fedleaf_common.flower_internals.link import Link
from fedleaf_common.flower_internals.pieces import ABSENCE_S

_SERVER = node_pb2.Node(node_id=SERVER_NODE_ID)
_RECONNECT_S = 5
_WATCH_S = 0.5
_POLL_S = 0.02
_TRIES = 3
_STAGES = 3
"""Fetching, working and replying. Together they may take this many times the timeout."""


@dataclass
class _Errand:
    """One request. `copy_id` names the copy that awaits a reply, and `seen` is when its node was last online."""

    message: Message
    copy_id: str = ""
    tries: int = 0
    seen: float = field(default_factory=time.monotonic)


class LinkGrid(OwnGrid):
    def __init__(self, link: Link, depot: Depot) -> None:
        super().__init__(link.run_id, link.task_id)
        self._link, self._depot = link, depot

    def get_node_ids(self) -> list[int]:
        return list(self._link.online())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        parcels = [transport.wrap(message) for message in messages]
        request = runtime_pb2.PushAppMessagesRequest(
            messages_list=[parcel.header for parcel in parcels],
            message_object_trees=[parcel.tree for parcel in parcels],
        )
        pushed = self._link.runtime("push-messages", request, runtime_pb2.PushAppMessagesResponse)
        objects = {object_id: item for parcel in parcels for object_id, item in parcel.objects.items()}
        for object_id in pushed.objects_to_push:
            upload = message_pb2.PushObjectRequest(
                node=_SERVER,
                run_id=self._link.run_id,
                session_id=pushed.session_id,
                object_id=object_id,
                object_content=objects[object_id].deflate(),
            )
            self._link.runtime("push-object", upload, message_pb2.PushObjectResponse)
        return [parcel.tree.object_id for parcel in parcels]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """The replies that are whole by now. Asked about any other, the link would drop it if its node is offline."""
        answered = self._depot.answered(set(message_ids))
        if not answered:
            return
        request = runtime_pb2.PullAppMessagesRequest(message_ids=answered)
        pulled = self._link.runtime("pull-messages", request, runtime_pb2.PullAppMessagesResponse)
        for header, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
            contents = {object_id: self._pull(object_id) for object_id in transport.object_ids(tree)}
            self._discard(tree.object_id)
            message = transport.unwrap(tree.object_id, contents)
            if message and message.metadata.reply_to_message_id == header.metadata.reply_to_message_id:
                yield message

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """Yields each reply as it comes. A node that is too late or stays away gives none.

        `timeout` counts from the last piece that a node fetched or sent, so a slow link costs it no time for its work.
        """
        errands = {message.metadata.dst_node_id: _Errand(message) for message in messages}
        started = watched = time.monotonic()
        timeout = timeout or DEFAULT_TTL
        while errands:
            self._send([errand for errand in errands.values() if not errand.copy_id], _STAGES * timeout)
            time.sleep(_POLL_S)
            yield from self._collect(errands)
            if errands and time.monotonic() - watched > _WATCH_S:
                for node_id in self._hopeless(errands, started, timeout):
                    self._withdraw(errands.pop(node_id))
                watched = time.monotonic()

    def _send(self, errands: list[_Errand], ttl: float) -> None:
        originals = (errand.message for errand in errands)
        copies = [Message(m.content, m.metadata.dst_node_id, m.metadata.message_type, ttl=ttl) for m in originals]
        for errand, copy_id in zip(errands, self.push_messages(copies) if copies else (), strict=True):
            errand.copy_id = copy_id
            errand.tries += 1

    def _collect(self, errands: dict[int, _Errand]) -> Iterator[Message]:
        """End the errands that are answered. One whose reply the link has lost is left to be sent again."""
        owners = {errand.copy_id: node_id for node_id, errand in errands.items()}
        for copy_id in self._depot.answered(owners):
            node_id = owners[copy_id]
            replies = [reply for reply in self.pull_messages([copy_id]) if reply.metadata.src_node_id == node_id]
            self._withdraw(errands[node_id])
            if replies or errands[node_id].tries == _TRIES:
                del errands[node_id]
            yield from replies

    def _hopeless(self, errands: dict[int, _Errand], started: float, timeout: float) -> list[int]:
        """The nodes that are revoked, late or gone. One that has begun on its request may stay away for longer."""
        online, admitted, now = self._link.online(), self._link.admitted(), time.monotonic()
        hopeless = []
        for node_id, errand in errands.items():
            box = self._depot.box(node_id)
            errand.seen = now if node_id in online else max(errand.seen, box.moved_at)
            gone = now - errand.seen > (ABSENCE_S if box.holds(errand.copy_id) else _RECONNECT_S)
            late = now > min(max(started, box.moved_at) + timeout, started + _STAGES * timeout)
            if node_id not in admitted or gone or late:
                hopeless.append(node_id)
        return hopeless

    def _pull(self, object_id: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=_SERVER, run_id=self._link.run_id, object_id=object_id)
        return self._link.runtime("pull-object", request, message_pb2.PullObjectResponse).object_content

    def _withdraw(self, errand: _Errand) -> None:
        if errand.copy_id:
            self._discard(errand.copy_id)
            self._depot.withdraw(errand.message.metadata.dst_node_id, errand.copy_id)
            errand.copy_id = ""

    def _discard(self, message_id: str) -> None:
        request = message_pb2.ConfirmMessageReceivedRequest(
            node=_SERVER, run_id=self._link.run_id, message_object_id=message_id
        )
        self._link.runtime("confirm-message-received", request, message_pb2.ConfirmMessageReceivedResponse)
