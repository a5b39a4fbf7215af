"""Asking labs over a Flower Grid. A lab that fails is named and left out; the others' answers still count."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedleaf_common.protocol import wire
from fedleaf_common.protocol.messages import Failure, LabError, Reply, Request
from fedleaf_common.results import Traffic
from fedleaf_server.labs.presence import Presence

R = TypeVar("R", bound=Reply)

_BRIEF_S = 150


@dataclass(frozen=True)
class Excluded:
    """A reason for leaving a lab out that has no code: the server's own, or one read back from a file."""

    explanation: str


Failures = dict[str, Failure]
LeftOut = dict[str, Failure | Excluded]
"""Why each lab took no part in something. `explained` turns it into words, to be shown or stored."""


class Exchange:
    """The server's means to send requests to labs and take their replies, one at a time."""

    def __init__(self, grid: Grid, presence: Presence, count_traffic: Callable[[str, Traffic], None]) -> None:
        """`count_traffic` is told the bytes of each request and reply, with the lab's total so far in the round."""
        self._grid = grid
        self._presence = presence
        self._count_traffic = count_traffic
        self._in_round: defaultdict[str, Traffic] | None = None

    def ask(
        self,
        requests: Mapping[str, Request],
        kind: type[R],
        accept: Callable[[str, R], None],
        *,
        brief: bool = False,
    ) -> Failures:
        """Send each lab its request, and return why any failed. A `brief` request gets less time.

        Each reply goes to `accept` as it arrives, so that a hundred updates are never in memory together. `accept`
        may raise LabError.
        """
        nodes = self._presence.present()
        timeout = self._presence.deadline
        if brief and timeout:
            timeout = min(timeout, _BRIEF_S)
        failures = dict.fromkeys(requests, Failure.SILENT)
        labs = {nodes[lab]: lab for lab in requests if lab in nodes}
        distinct = {id(request): request for request in requests.values()}
        contents = {key: wire.pack(request) for key, request in distinct.items()}
        sent = {n: Message(contents[id(requests[lab])], n, requests[lab].message_type) for n, lab in labs.items()}
        for reply in self._grid.send_and_receive(list(sent.values()), timeout=timeout):
            lab = labs.pop(reply.metadata.src_node_id, None)
            if lab is None:
                continue
            up = wire.size_bytes(reply.content) if reply.has_content() else 0
            self._count(lab, up=up, down=wire.size_bytes(sent[nodes[lab]].content))
            try:
                if reply.has_error():
                    raise LabError(next((f for f in Failure if f == reply.error.code), Failure.INTERNAL))
                accept(lab, wire.unpack(kind, reply.content))
                del failures[lab]
            except LabError as error:
                failures[lab] = error.failure
        return failures

    @contextmanager
    def one_round(self) -> Iterator[None]:
        """Count everything exchanged in the block as the traffic of one round."""
        self._in_round = defaultdict(Traffic)
        try:
            yield
        finally:
            self._in_round = None

    def _count(self, lab: str, *, up: int, down: int) -> None:
        in_round = Traffic()
        if self._in_round is not None:
            in_round = self._in_round[lab].plus(Traffic(upload_bytes=up, download_bytes=down))
            self._in_round[lab] = in_round
        traffic = Traffic(
            upload_bytes_per_round=in_round.upload_bytes,
            download_bytes_per_round=in_round.download_bytes,
            upload_bytes=up,
            download_bytes=down,
        )
        self._count_traffic(lab, traffic)


def explained(left_out: Mapping[str, Failure | Excluded]) -> dict[str, str]:
    """Return each lab's reason in words."""
    return {lab: reason.explanation for lab, reason in left_out.items()}
