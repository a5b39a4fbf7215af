"""Asking labs over a Flower Grid. A lab that fails is named and left out; the others' answers still count."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedleaf_common.protocol import wire
from fedleaf_common.protocol.messages import Failure, LabError, Reply, Request
from fedleaf_common.results import Traffic
from fedleaf_server.labs.presence import Presence

R = TypeVar("R", bound=Reply)
Failures = dict[str, Failure]

_BRIEF_S = 150


class Exchange:
    def __init__(self, grid: Grid, presence: Presence, traffic: dict[str, Traffic]) -> None:
        """`traffic` holds what was sent before a restart, and is kept up to date."""
        self._grid, self._presence, self._traffic = grid, presence, traffic
        self._round: tuple[Counter[str], Counter[str]] | None = None

    def ask(
        self,
        requests: Mapping[str, Request],
        kind: type[R],
        accept: Callable[[str, R], None],
        *,
        brief: bool = False,
    ) -> Failures:
        """Hand each reply to `accept`, which may raise LabError. A `brief` request gets less time."""
        nodes, timeout = self._presence.present(), self._presence.deadline
        failures = dict.fromkeys(requests, Failure.SILENT)
        labs = {nodes[lab]: lab for lab in requests if lab in nodes}
        distinct = {id(request): request for request in requests.values()}
        contents = {key: wire.pack(request) for key, request in distinct.items()}
        sent = {n: Message(contents[id(requests[lab])], n, requests[lab].message_type) for n, lab in labs.items()}
        if brief and timeout:
            timeout = min(timeout, _BRIEF_S)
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
        self._round = Counter(), Counter()
        try:
            yield
        finally:
            self._round = None

    def _count(self, lab: str, *, up: int, down: int) -> None:
        ups, downs = self._round or (Counter(), Counter())
        if self._round:
            ups[lab] += up
            downs[lab] += down
        before = self._traffic.get(lab, Traffic())
        self._traffic[lab] = Traffic(
            upload_bytes_per_round=max(before.upload_bytes_per_round, ups[lab]),
            download_bytes_per_round=max(before.download_bytes_per_round, downs[lab]),
            upload_bytes=before.upload_bytes + up,
            download_bytes=before.download_bytes + down,
        )


def explained(failures: Failures) -> dict[str, str]:
    return {lab: failure.explanation for lab, failure in failures.items()}
