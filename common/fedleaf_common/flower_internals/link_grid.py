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
_PHASES = 3
"""Fetching, working and replying. Together they may take this many times the timeout."""


@dataclass
class _PendingRequest:
    """One request. `copy_id` names the copy that awaits a reply, and `seen` is when its node was last online."""

    message: Message
    copy_id: str = ""
    tries: int = 0
    seen: float = field(default_factory=time.monotonic)


class LinkGrid(OwnGrid):
    """The Grid of a deployment, which repeats a lost request and waits for a slow node."""

    def __init__(self, link: Link, depot: Depot) -> None:
        super().__init__(link.run_id, link.task_id)
        self._link = link
        self._depot = depot

    def get_node_ids(self) -> list[int]:
        """The nodes that are online."""
        return list(self._link.online())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Hand requests to the link, and return their ids."""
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
        for parcel in parcels:
            self._depot.queue(parcel.header.metadata.dst_node_id)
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
        pending_requests = {message.metadata.dst_node_id: _PendingRequest(message) for message in messages}
        started = watched = time.monotonic()
        timeout = timeout or DEFAULT_TTL
        while pending_requests:
            self._send([pending for pending in pending_requests.values() if not pending.copy_id], _PHASES * timeout)
            time.sleep(_POLL_S)
            yield from self._collect(pending_requests)
            if pending_requests and time.monotonic() - watched > _WATCH_S:
                for node_id in self._hopeless(pending_requests, started, timeout):
                    self._withdraw(pending_requests.pop(node_id))
                watched = time.monotonic()

    def _send(self, pending_requests: list[_PendingRequest], ttl: float) -> None:
        originals = (pending.message for pending in pending_requests)
        copies = [Message(m.content, m.metadata.dst_node_id, m.metadata.message_type, ttl=ttl) for m in originals]
        for pending, copy_id in zip(pending_requests, self.push_messages(copies) if copies else (), strict=True):
            pending.copy_id = copy_id
            pending.tries += 1

    def _collect(self, pending_requests: dict[int, _PendingRequest]) -> Iterator[Message]:
        """End the requests that are answered. One whose reply the link has lost is left to be sent again."""
        owners = {pending.copy_id: node_id for node_id, pending in pending_requests.items()}
        for copy_id in self._depot.answered(owners):
            node_id = owners[copy_id]
            replies = [reply for reply in self.pull_messages([copy_id]) if reply.metadata.src_node_id == node_id]
            self._withdraw(pending_requests[node_id])
            if replies or pending_requests[node_id].tries == _TRIES:
                del pending_requests[node_id]
            yield from replies

    def _hopeless(self, pending_requests: dict[int, _PendingRequest], started: float, timeout: float) -> list[int]:
        """The nodes that are revoked, late or gone. One that has begun on its request may stay away for longer."""
        online = self._link.online()
        admitted = self._link.admitted()
        now = time.monotonic()
        hopeless = []
        for node_id, pending in pending_requests.items():
            box = self._depot.box(node_id)
            pending.seen = now if node_id in online else max(pending.seen, box.moved_at)
            gone = now - pending.seen > (ABSENCE_S if box.holds(pending.copy_id) else _RECONNECT_S)
            late = now > min(max(started, box.moved_at) + timeout, started + _PHASES * timeout)
            if node_id not in admitted or gone or late:
                hopeless.append(node_id)
        return hopeless

    def _pull(self, object_id: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=_SERVER, run_id=self._link.run_id, object_id=object_id)
        return self._link.runtime("pull-object", request, message_pb2.PullObjectResponse).object_content

    def _withdraw(self, pending: _PendingRequest) -> None:
        if pending.copy_id:
            self._discard(pending.copy_id)
            self._depot.withdraw(pending.message.metadata.dst_node_id, pending.copy_id)
            pending.copy_id = ""

    def _discard(self, message_id: str) -> None:
        request = message_pb2.ConfirmMessageReceivedRequest(
            node=_SERVER, run_id=self._link.run_id, message_object_id=message_id
        )
        self._link.runtime("confirm-message-received", request, message_pb2.ConfirmMessageReceivedResponse)
