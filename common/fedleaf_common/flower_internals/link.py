"""The server's end of a SuperLink: its Control API for the nodes, and its Runtime API for one run.

The link runs without a SuperExec, so it can execute nothing. This process claims the run's task in its place.
"""

import hashlib
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, runtime_pb2
from flwr.supercore.auth.superexec import create_superexec_auth_metadata, derive_auth_secret
from flwr.supercore.constant import TASK_TOKEN_HEADER, TaskType

from fedleaf_common.flower_internals import transport
from fedleaf_common.flower_internals.transport import Proto

_BUNDLE = b"""
[project]
name = "fedleaf"
version = "1.0.0"
description = "Holds no code: both apps are installed with fedleaf"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedleaf"

[tool.flwr.app.components]
serverapp = "fedleaf_server.app:server_app"
clientapp = "fedleaf_client.app:client_app"
"""


class Link:
    """A client of one SuperLink. Any call may raise httpx.HTTPError, after which the link is of no more use."""

    def __init__(self, http: httpx.Client, secret: bytes) -> None:
        """Start a run. `secret` is the one that the link was started with."""
        self._http = http
        self._lock = threading.Lock()
        self._node_ids: dict[str, int] = {}
        bundle, _ = build_fab_from_files({"pyproject.toml": _BUNDLE})
        start = control_pb2.StartRunRequest(
            fab=fab_pb2.Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        )
        self.run_id = self._control("start-run", start, control_pb2.StartRunResponse).run_id
        claim = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        signed = create_superexec_auth_metadata(
            auth_secret=derive_auth_secret(secret), method="/flwr.proto.Runtime/AcquireTask", request=claim
        )
        task = transport.call(http, "/v1/runtime/acquire-task", claim, runtime_pb2.AcquireTaskResponse, signed)
        self.task_id = task.task.task_id
        self._token = task.token
        self.runtime("pull-task-input", runtime_pb2.PullTaskInputRequest(), runtime_pb2.PullTaskInputResponse)

    def beat(self) -> None:
        """Keep the run alive, which needs this at least once a minute."""
        request = runtime_pb2.SendTaskHeartbeatRequest()
        self.runtime("send-task-heartbeat", request, runtime_pb2.SendTaskHeartbeatResponse)

    def admit(self, keys: Callable[[], Collection[str]]) -> dict[str, int]:
        """Make these public keys the link's only nodes, and return each one's id.

        A key once dropped cannot return, so the list is read only when no other thread is changing the nodes.
        """
        with self._lock:
            wanted = set(keys())
            for key in self._node_ids.keys() - wanted:
                drop = control_pb2.UnregisterNodeRequest(node_id=self._node_ids.pop(key))
                self._control("unregister-node", drop, control_pb2.UnregisterNodeResponse)
            for key in wanted:
                self._register(key)
            return dict(self._node_ids)

    def prepare(self, key: str, proof: dict[str, str]) -> None:
        """Let a node go online, which the link refuses while it takes it for online. `proof` is the node's own."""
        with self._lock:
            request = fleet_pb2.DeactivateNodeRequest(node_id=self._register(key))
        with suppress(httpx.HTTPStatusError):
            self.fleet("deactivate-node", request, fleet_pb2.DeactivateNodeResponse, proof)

    def node_with(self, key: str) -> int | None:
        """The id of the node that has this public key, if any."""
        with self._lock:
            return self._node_ids.get(key)

    def admitted(self) -> set[int]:
        """The ids of all registered nodes."""
        with self._lock:
            return set(self._node_ids.values())

    def online(self) -> dict[int, str]:
        """When each node that is online last came online."""
        nodes = self.runtime("get-nodes", runtime_pb2.GetNodesRequest(), runtime_pb2.GetNodesResponse).nodes
        return {node.node_id: node.last_activated_at for node in nodes}

    def fleet(self, name: str, request: Any, kind: type[Proto], proof: Mapping[str, str]) -> Proto:
        """Call on behalf of the node whose `proof` this is."""
        return transport.call(self._http, transport.FLEET_PATH + name, request, kind, proof)

    def forward(self, path: str, body: bytes, proof: dict[str, str]) -> httpx.Response:
        """Pass on a node's own Fleet call."""
        return self._http.post(path, content=body, headers=transport.PROTOBUF_HEADERS | proof)

    def runtime(self, name: str, request: Any, kind: type[Proto]) -> Proto:
        """Call the Runtime API as the run's ServerApp."""
        return transport.call(self._http, f"/v1/runtime/{name}", request, kind, {TASK_TOKEN_HEADER: self._token})

    def _register(self, key: str) -> int:
        if key not in self._node_ids:
            request = control_pb2.RegisterNodeRequest(public_key=key.encode())
            self._node_ids[key] = self._control("register-node", request, control_pb2.RegisterNodeResponse).node_id
        return self._node_ids[key]

    def _control(self, name: str, request: Any, kind: type[Proto]) -> Proto:
        return transport.call(self._http, f"/v1/control/{name}", request, kind)
