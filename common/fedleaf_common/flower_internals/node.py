"""A lab's end of Flower's Fleet API, in place of a SuperNode: it listens on no port, and never fetches an app."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from flwr.app import Message
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2

from fedleaf_common import CHUNK_BYTES
from fedleaf_common.flower_internals import transport
from fedleaf_common.flower_internals.transport import FLEET_PATH, Proto

_HEARTBEAT_S = 45
"""The link takes a node for gone after twice this, which outlasts a break of a minute."""
_TRANSFERS = 3
_MAX_OBJECTS = 2**31 // CHUNK_BYTES


class Node:
    """A transfer survives a broken connection: `pause` is called with each error, and may raise to give up.

    Set `closed` when done with the node, to end the transfers that are still being retried.
    """

    def __init__(self, http: httpx.Client, public_key: str, pause: Callable[[httpx.TransportError], None]) -> None:
        """Go online. The server then sends again whatever this node has not answered."""
        self._http, self._pause, self.closed = http, pause, False
        request = fleet_pb2.ActivateNodeRequest(public_key=public_key.encode(), heartbeat_interval=_HEARTBEAT_S)
        self._node = node_pb2.Node(node_id=self._call("activate-node", request, fleet_pb2.ActivateNodeResponse).node_id)

    def leave(self) -> None:
        request = fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id)
        self._call("deactivate-node", request, fleet_pb2.DeactivateNodeResponse)

    def beat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=_HEARTBEAT_S)
        self._call("send-node-heartbeat", request, heartbeat_pb2.SendNodeHeartbeatResponse)

    def receive(self) -> Message | None:
        """The next request, if any. The link hands each out once, so after an error here, go online anew."""
        request = fleet_pb2.PullMessagesRequest(node=self._node)
        pulled = self._call("pull-messages", request, fleet_pb2.PullMessagesResponse)
        if not pulled.messages_list:
            return None
        run_id, tree = pulled.messages_list[0].metadata.run_id, pulled.message_object_trees[0]
        ids = transport.object_ids(tree)[:_MAX_OBJECTS]
        contents = dict(zip(ids, _each(lambda object_id: self._pull(run_id, object_id), ids), strict=True))
        return transport.unwrap(tree.object_id, contents) if all(contents.values()) else None

    def send(self, request: Message, reply: Message) -> None:
        reply.metadata.created_at, reply.metadata.ttl = request.metadata.created_at, request.metadata.ttl
        parcel = transport.wrap(reply)
        header = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[parcel.header], message_object_trees=[parcel.tree]
        )
        pushed, retried = self._insist("push-messages", header, fleet_pb2.PushMessagesResponse)

        def push(object_id: str) -> None:
            content = parcel.objects[object_id].deflate()
            upload = message_pb2.PushObjectRequest(
                node=self._node, run_id=reply.metadata.run_id, object_id=object_id, object_content=content
            )
            self._insist("push-object", upload, message_pb2.PushObjectResponse)

        # If the header arrived and only the answer was lost, the link no longer says which objects it wants.
        _each(push, list(pushed.objects_to_push or (parcel.objects if retried else ())))

    def _pull(self, run_id: int, object_id: str) -> bytes:
        """Empty if the server has withdrawn the message."""
        request = message_pb2.PullObjectRequest(node=self._node, run_id=run_id, object_id=object_id)
        while True:
            pulled, _ = self._insist("pull-object", request, message_pb2.PullObjectResponse)
            if pulled.object_available or not pulled.object_found:
                return pulled.object_content
            time.sleep(0.1)

    def _insist(self, name: str, request: Any, kind: type[Proto]) -> tuple[Proto, bool]:
        """The response, and whether it took more than one try."""
        retried = False
        while True:
            try:
                return self._call(name, request, kind), retried
            except httpx.TransportError as error:
                if self.closed:
                    raise
                self._pause(error)
                retried = True

    def _call(self, name: str, request: Any, kind: type[Proto]) -> Proto:
        return transport.call(self._http, FLEET_PATH + name, request, kind)


def _each(transfer: Callable[[str], Proto], object_ids: list[str]) -> list[Proto]:
    pool = ThreadPoolExecutor(_TRANSFERS)
    try:
        return list(pool.map(transfer, object_ids))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
