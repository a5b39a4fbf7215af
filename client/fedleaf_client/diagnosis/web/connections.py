"""Connections that fall silent, as a phone's does when it leaves the network, give up their place."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 32
_SILENCE_S = 120.0


class Connection(H11Protocol):
    """Closed after a long silence, or sooner if all places are taken and it has been silent for longest.

    uvicorn alone waits for ever for a request that has not begun, or has stopped half-way.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._heard_at = self.loop.time()
        self._watch = self.loop.call_later(_SILENCE_S, self._check)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        waiting = [other for other in self.connections if isinstance(other, Connection) and not other._being_answered]
        if waiting and len(self.connections) >= MAX_CONNECTIONS:
            min(waiting, key=lambda other: other._heard_at)._drop()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._heard_at = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._heard_at = self.loop.time()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._being_answered:
            super().shutdown()
        else:
            self._drop()

    @property
    def _being_answered(self) -> bool:
        """Whether a whole request is here, so that the silence is ours."""
        cycle = self.cycle
        return cycle is not None and not (cycle.more_body or cycle.response_started or self.flow.write_paused)

    def _check(self) -> None:
        left_s = _SILENCE_S if self._being_answered else self._heard_at + _SILENCE_S - self.loop.time()
        if left_s > 0:
            self._watch = self.loop.call_later(left_s, self._check)
        else:
            self._drop()

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()
