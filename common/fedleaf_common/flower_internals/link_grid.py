"""A Grid over a SuperLink, for nodes on poor links.

Flower's own Grid blocks on one slow upload whatever the timeout, polls every three seconds, and loses a request when
its node restarts.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from flwr.app import DEFAULT_TTL, Message
from flwr.proto import message_pb2, node_pb2, runtime_pb2

from fedleaf_common.flower_internals import SERVER_NODE_ID, OwnGrid, transport
from fedleaf_common.flower_internals.link import Link

_SERVER = node_pb2.Node(node_id=SERVER_NODE_ID)
_RECONNECT_S = 5
_WATCH_S = 0.5


@dataclass
class _Reply:
    """A reply whose header has come, and whose objects are on their way."""

    message_id: str
    missing: list[str]
    contents: dict[str, bytes] = field(default_factory=dict)


@dataclass
class _Errand:
    """One request, sent anew as another of `copies` each time that its node comes online."""

    message: Message
    since: str | None = None
    seen: float = field(default_factory=time.monotonic)
    copies: list[str] = field(default_factory=list)


class LinkGrid(OwnGrid):
    def __init__(self, link: Link) -> None:
        super().__init__(link.run_id, link.task_id)
        self._link = link
        self._replies: dict[str, _Reply | None] = {}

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
        """The replies that are whole by now. It never waits."""
        wanted = list(message_ids)
        if unheard := [message_id for message_id in wanted if message_id not in self._replies]:
            request = runtime_pb2.PullAppMessagesRequest(message_ids=unheard)
            pulled = self._link.runtime("pull-messages", request, runtime_pb2.PullAppMessagesResponse)
            for header, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
                self._replies[header.metadata.reply_to_message_id] = _Reply(tree.object_id, transport.object_ids(tree))
        for message_id in wanted:
            reply = self._replies.get(message_id)
            if reply and self._fetch(reply):
                self._replies[message_id] = None
                self._discard(reply.message_id)
                message = transport.unwrap(reply.message_id, reply.contents)
                if message and message.metadata.reply_to_message_id == message_id:
                    yield message

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """Yields each reply as it comes. A node that is too late or stays offline gives none."""
        errands = {message.metadata.dst_node_id: _Errand(message) for message in messages}
        started, watched, timeout = time.monotonic(), 0.0, timeout or DEFAULT_TTL
        while errands and (waited := time.monotonic() - started) < timeout:
            if time.monotonic() - watched > _WATCH_S:
                self._watch(errands, timeout - waited)
                watched = time.monotonic()
            owners = {copy: node for node, errand in errands.items() for copy in errand.copies}
            for reply in self.pull_messages(owners):
                node = owners[reply.metadata.reply_to_message_id]
                if reply.metadata.src_node_id == node and node in errands:
                    self._withdraw(errands.pop(node))
                    yield reply
            time.sleep(min(1, 0.02 + waited / 20) if errands else 0)
        for errand in errands.values():
            self._withdraw(errand)

    def _watch(self, errands: dict[int, _Errand], time_left: float) -> None:
        """Send to each node that has come online since it was last sent to, and give up on those that have gone."""
        online, due = self._link.online(), []
        for node, errand in list(errands.items()):
            if node in online:
                due += [errand] if errand.since != online[node] else []
                errand.since, errand.seen = online[node], time.monotonic()
            elif time.monotonic() - errand.seen > _RECONNECT_S:
                self._withdraw(errands.pop(node))
        copies = [
            Message(e.message.content, e.message.metadata.dst_node_id, e.message.metadata.message_type, ttl=time_left)
            for e in due
        ]
        for errand, copy in zip(due, self.push_messages(copies) if copies else (), strict=True):
            errand.copies.append(copy)

    def _fetch(self, reply: _Reply) -> bool:
        """Take the objects that have arrived. Returns whether no more will."""
        while reply.missing:
            request = message_pb2.PullObjectRequest(node=_SERVER, run_id=self._link.run_id, object_id=reply.missing[0])
            pulled = self._link.runtime("pull-object", request, message_pb2.PullObjectResponse)
            if not pulled.object_available:
                return not pulled.object_found
            reply.contents[reply.missing.pop(0)] = pulled.object_content
        return True

    def _withdraw(self, errand: _Errand) -> None:
        for copy in errand.copies:
            self._discard(copy)
            if reply := self._replies.pop(copy, None):
                self._discard(reply.message_id)

    def _discard(self, message_id: str) -> None:
        request = message_pb2.ConfirmMessageReceivedRequest(
            node=_SERVER, run_id=self._link.run_id, message_object_id=message_id
        )
        self._link.runtime("confirm-message-received", request, message_pb2.ConfirmMessageReceivedResponse)
