"""Network namespaces joined by emulated poor links. Needs Linux, root and iproute2.

Packets pass through this process between TUN devices, since not every kernel has netem.
"""

import asyncio
import fcntl
import os
import random
import struct
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

SERVER_ADDRESS = "10.213.0.1"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_QUEUE_S = 0.25


@dataclass
class Direction:
    """One way of one link. `carried` counts the bytes of every packet offered, headers and repeats included."""

    delay_s: float
    loss: float
    bits_per_s: float
    chance: random.Random
    cut: bool = False
    carried: int = 0
    _free_at: float = 0

    def forward(self, loop: asyncio.AbstractEventLoop, source: int, target: int) -> None:
        packet, now = os.read(source, 2**16), loop.time()
        self.carried += len(packet)
        if not (self.cut or self.chance.random() < self.loss or self._free_at > now + _QUEUE_S):
            self._free_at = max(self._free_at, now) + 8 * len(packet) / self.bits_per_s
            loop.call_at(self._free_at + self.delay_s, _deliver, target, packet)


@dataclass
class Network:
    """`links` holds each lab's way up and way down."""

    prefix: str = f"fedleaf{os.getpid()}"
    links: dict[str, tuple[Direction, Direction]] = field(default_factory=dict)

    def inside(self, host: str) -> list[str]:
        """What goes before a command to run it on a lab, or on "server"."""
        return ["ip", "netns", "exec", f"{self.prefix}-{host}"]


@contextmanager
def poor_network(labs: Sequence[str], *, delay_s: float, loss: float, bits_per_s: float) -> Iterator[Network]:
    """Each lab has a link of its own to the server, and no other way out."""
    network, loop = Network(), asyncio.new_event_loop()
    with ExitStack() as stack:
        for host in ("server", *labs):
            _run("ip", "netns", "add", f"{network.prefix}-{host}")
            stack.callback(_run, "ip", "netns", "delete", f"{network.prefix}-{host}")
            _run(*network.inside(host), "ip", "link", "set", "lo", "up")
        for index, lab in enumerate(labs):
            address = f"10.213.1.{index + 1}"
            near = stack.enter_context(_device(network, lab, f"l{index}", address, SERVER_ADDRESS))
            far = stack.enter_context(_device(network, "server", f"s{index}", SERVER_ADDRESS, address))
            up, down = (Direction(delay_s, loss, bits_per_s, random.Random(2 * index + way)) for way in (0, 1))
            network.links[lab] = up, down
            loop.add_reader(near, up.forward, loop, near, far)
            loop.add_reader(far, down.forward, loop, far, near)
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield network


@contextmanager
def _device(network: Network, host: str, label: str, address: str, peer: str) -> Iterator[int]:
    name, descriptor = f"fl{os.getpid()}{label}", os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
        _run("ip", "link", "set", name, "netns", f"{network.prefix}-{host}")
        _run(*network.inside(host), "ip", "address", "add", address, "peer", peer, "dev", name)
        _run(*network.inside(host), "ip", "link", "set", name, "up")
        yield descriptor
    finally:
        os.close(descriptor)


def _deliver(target: int, packet: bytes) -> None:
    with suppress(OSError):
        os.write(target, packet)


def _run(*command: str) -> None:
    subprocess.run(command, check=True)
