"""The lab agent: one warm process that fetches the server's requests and answers them with the installed ClientApp."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedleaf_client.app import MESSAGE_TYPES
from fedleaf_client.deployment.admission import FAULTS, Backoff, UnreachableError
from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_common import identity
from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals.node import Node
from fedleaf_common.flower_internals.pieces import ABSENCE_S
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import RunConfig
from fedleaf_common.protocol.messages import Failure, Finish

_HEARTBEAT_S = 10
_MAX_POLL_S = 3
_PASSING = {Failure.DIVERGED, Failure.MALFORMED, Failure.MASKING, Failure.OTHER_BACKBONE, Failure.REPEATED}
"""After these, a later request may still succeed. Any other failure needs a person."""


class RunErasedError(FedleafError):
    """The server has deleted the run's weights because a lab withdrew, and serves another run."""


class Agent:
    """The loop in which a deployed lab answers one run's requests.

    `concluded` tells whether the lab has its model, after which the server only needs to hear so.
    """

    def __init__(
        self,
        connection: Connection,
        backoff: Backoff,
        config: RunConfig,
        app: ClientApp,
        log: SentLog,
        progress: Progress,
        concluded: Callable[[], bool],
    ) -> None:
        self._connection = connection
        self._backoff = backoff
        self._config = config
        self._app = app
        self._log = log
        self._progress = progress
        self._concluded = concluded
        self._reported = False

    def run(self) -> None:
        """Answer until the lab's part is over, connecting again as often as it takes."""
        with suppress(UnreachableError):
            self._backoff.call(self._session)

    def _session(self) -> None:
        self._set_patience()
        self._connection.greet()
        if not self._finished():
            with self._online() as node:
                self._serve(node)

    def _serve(self, node: Node) -> None:
        idle_since = time.monotonic()
        while not (self._reported and self._finished()):
            request = node.receive()
            if request is None:
                time.sleep(min(0.02 + (time.monotonic() - idle_since) / 15, _MAX_POLL_S))
                continue
            reply = self._answer(request)
            is_last = request.metadata.message_type == Finish.message_type
            self._log.reply(reply)
            self._set_patience()
            delivered = node.send(request, reply)
            if not delivered:
                self._progress.note("The server went on without this lab's answer. Waiting for its next request.")
            if reply.has_error() and (is_last or reply.error.code not in _PASSING):
                time.sleep(_MAX_POLL_S)  # The link drops the unread reply of a node that has left.
                cause = Failure(reply.error.code).explanation
                raise FedleafError(f"This lab stopped, because {cause}. Deal with the line above, then run again.")
            self._reported = is_last and delivered
            self._set_patience()
            idle_since = time.monotonic()

    def _answer(self, request: Message) -> Message:
        if request.metadata.message_type not in MESSAGE_TYPES or not request.has_content():
            return Message(Error(Failure.MALFORMED.value, Failure.MALFORMED.name), reply_to=request)
        return self._app(request, Context(request.metadata.run_id, request.metadata.dst_node_id, {}, RecordDict(), {}))

    def _set_patience(self) -> None:
        """Wait for the server for ever while the lab has no model, and not at all once the server knows of it."""
        if self._reported:
            self._backoff.limit = 0
        elif self._concluded():
            self._backoff.limit = ABSENCE_S
        else:
            self._backoff.limit = None

    def _finished(self) -> bool:
        status = self._connection.standing()
        if status.briefing != self._config and not self._concluded():
            if self._config.run_id in status.erased:
                raise RunErasedError
            raise FedleafError("The coordinator has started another run. Run the same command again to join it.")
        return status.finished or status.briefing != self._config

    @contextmanager
    def _online(self) -> Iterator[Node]:
        node = Node(self._connection.http, identity.public_pem(self._connection.key), self._backoff, self._progress)
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(_HEARTBEAT_S):
                with suppress(*FAULTS):
                    node.beat()

        threading.Thread(target=beat, daemon=True).start()
        broken = False
        try:
            yield node
        except FAULTS:
            broken = True
            raise
        finally:
            stop.set()
            if not broken:
                with suppress(*FAULTS):
                    node.leave()
