"""A poor link on loopback: a TCP relay that is slow, late, and can be cut. It needs no privileges."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
_SEGMENT_BYTES = 1448
_HEADER_BYTES = 52
_QUEUE_S = 0.5
"""How much the link buffers. It also keeps the rate true when this process is scheduled late."""


@dataclass
class Direction:
    """One way of the link, which all connections share. `carried` counts TCP's and IP's headers too."""

    bits_per_s: float
    carried: int = 0
    _free_at: float = 0

    def book(self, length: int, now: float) -> float:
        """Queue one segment, and return the time at which it has been sent."""
        self.carried += length + _HEADER_BYTES
        self._free_at = max(self._free_at, now) + 8 * (length + _HEADER_BYTES) / self.bits_per_s
        return self._free_at


class Relay:
    """A relay at `port`. A connection that meets a cut stays silent for good, as when a router has forgotten it."""

    def __init__(self, target_port: int, bits_per_s: float, delay_s: float) -> None:
        self.up = Direction(bits_per_s)
        self.down = Direction(bits_per_s)
        self.port = 0
        self._target_port = target_port
        self._delay_s = delay_s
        self._is_cut = False
        self._cuts = 0

    def cut(self) -> None:
        """Silence every connection, and any that is opened before `mend`."""
        if not self._is_cut:
            self._is_cut = True
            self._cuts += 1

    def mend(self) -> None:
        """Let new connections through again."""
        self._is_cut = False

    async def serve(self, listening: threading.Event, stop: threading.Event) -> None:
        server = await asyncio.start_server(self._connect, LOOPBACK, 0)
        self.port = server.sockets[0].getsockname()[1]
        listening.set()
        while not stop.is_set():
            await asyncio.sleep(0.05)
        server.close()

    async def _connect(self, from_lab: asyncio.StreamReader, to_lab: asyncio.StreamWriter) -> None:
        era = None if self._is_cut else self._cuts
        with closing(to_lab), suppress(OSError, asyncio.CancelledError):
            if era is None:
                await from_lab.read()
                return
            await asyncio.sleep(2 * self._delay_s)  # TCP's own handshake.
            from_server, to_server = await asyncio.open_connection(LOOPBACK, self._target_port)
            with closing(to_server):
                await asyncio.gather(
                    self._pump(from_lab, to_server, self.up, era), self._pump(from_server, to_lab, self.down, era)
                )

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, way: Direction, era: int) -> None:
        """`era` is the number of cuts that came before the connection."""
        loop = asyncio.get_running_loop()

        def deliver(data: bytes) -> None:
            if era == self._cuts and not sink.is_closing():
                sink.write(data)

        sent_at = 0.0
        with suppress(OSError):
            while data := await source.read(_SEGMENT_BYTES):
                if era == self._cuts:
                    sent_at = way.book(len(data), loop.time())
                    loop.call_at(sent_at + self._delay_s, deliver, data)
                    if (excess := sent_at - loop.time() - _QUEUE_S) > 0:
                        await asyncio.sleep(excess)
        await asyncio.sleep(max(sent_at - loop.time(), 0) + self._delay_s)
        if era == self._cuts:
            sink.close()


@contextmanager
def poor_link(target_port: int, *, bits_per_s: float, delay_s: float) -> Iterator[Relay]:
    """A link to a port on loopback, with this rate and this delay each way."""
    relay = Relay(target_port, bits_per_s, delay_s)
    listening = threading.Event()
    stop = threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(relay.serve(listening, stop),), daemon=True)
    thread.start()
    listening.wait()
    try:
        yield relay
    finally:
        stop.set()
        thread.join()
