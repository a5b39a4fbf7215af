"""Asking labs over a Flower Grid. A lab that fails is named and left out; the others' answers still count."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedleaf_common import wire
from fedleaf_common.messages import Failure, LabError, Reply, Request, Train
from fedleaf_common.results import Traffic

R = TypeVar("R", bound=Reply)


class Exchange:
    def __init__(self, grid: Grid, nodes: Mapping[str, int], traffic: Mapping[str, Traffic]) -> None:
        """`nodes` gives each lab's node id, and `traffic` what was sent before a restart."""
        self._grid, self._nodes = grid, nodes
        self._labs = {node: lab for lab, node in nodes.items()}
        self.traffic = {lab: traffic.get(lab, Traffic()) for lab in nodes}

    def ask(
        self,
        labs: Iterable[str],
        request: Request,
        kind: type[R],
        accept: Callable[[str, R], None],
        advance: Callable[[], None] = lambda: None,
    ) -> dict[str, str]:
        """Hand each reply to `accept`, which may raise LabError. Returns the reason for each lab left out."""
        content = wire.pack(request)
        failures = dict.fromkeys(labs, Failure.SILENT)
        messages = [Message(content, self._nodes[lab], request.message_type) for lab in failures]
        for reply in self._grid.send_and_receive(messages):
            lab = self._labs.get(reply.metadata.src_node_id)
            if lab is None or lab not in failures:
                continue
            sent = wire.size_bytes(reply.content) if reply.has_content() else 0
            self._count(lab, up=sent, down=wire.size_bytes(content), is_round=isinstance(request, Train))
            try:
                if reply.has_error():
                    raise LabError(next((f for f in Failure if f == reply.error.code), Failure.INTERNAL))
                accept(lab, wire.unpack(kind, reply.content))
                del failures[lab]
            except LabError as error:
                failures[lab] = error.failure
            advance()
        return {lab: failure.explanation for lab, failure in failures.items()}

    def _count(self, lab: str, *, up: int, down: int, is_round: bool) -> None:
        before = self.traffic[lab]
        self.traffic[lab] = Traffic(
            upload_bytes_per_round=max(before.upload_bytes_per_round, up * is_round),
            download_bytes_per_round=max(before.download_bytes_per_round, down * is_round),
            upload_bytes=before.upload_bytes + up,
            download_bytes=before.download_bytes + down,
        )
