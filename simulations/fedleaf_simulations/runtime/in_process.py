"""A Flower Grid whose nodes are calls to one ClientApp in this process."""

import itertools
from collections.abc import Iterable, Iterator

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedleaf_common.flower_internals import OwnGrid, set_message_id

PARTITION = "partition-id"
"""As in Flower's own simulation, the key in a node's config that numbers it from 0."""

_RUN_ID = 1


class InProcessGrid(OwnGrid):
    """The Grid of a simulation. A node works when its reply is pulled, so one update is in memory at a time."""

    def __init__(self, app: ClientApp, node_ids: Iterable[int]) -> None:
        super().__init__(_RUN_ID, _RUN_ID)
        self._app = app
        self._contexts = {
            node: Context(_RUN_ID, node, {PARTITION: i}, RecordDict(), {}) for i, node in enumerate(node_ids)
        }
        self._waiting: dict[str, Message] = {}
        self._ids = map(str, itertools.count())

    def get_node_ids(self) -> list[int]:
        """All nodes, since none is ever offline."""
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue the messages, and return their ids."""
        pushed = dict(zip(self._ids, messages, strict=False))
        for message_id, message in pushed.items():
            set_message_id(message, message_id)
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Let each message's node answer it, and yield the reply."""
        for message_id in message_ids:
            message = self._waiting.pop(message_id)
            yield self._app(message, self._contexts[message.metadata.dst_node_id])

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        """The replies to the messages. No `timeout` applies."""
        return self.pull_messages(self.push_messages(messages))
