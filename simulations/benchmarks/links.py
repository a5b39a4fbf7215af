"""The time that a round's message takes over a poor link, between a real lab agent and a real gateway and SuperLink.

    python -m benchmarks.links [--kbits 32 --kbits 128 ...] [--cut SECONDS]

Prints one JSON object for each rate and direction, without a cut and with one. All run side by side, in real time.
"""

import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from benchmarks.poor_link import LOOPBACK, Relay, poor_link
from fedleaf_client.deployment.admission import Backoff
from fedleaf_client.deployment.agent import Agent
from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_common import identity
from fedleaf_common.classes import names
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals.link_grid import LinkGrid
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages, wire
from fedleaf_common.protocol.enrolment import LabStatus, RunConfig
from fedleaf_server.deployment import gateway
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.superlink import Running, superlink
from fedleaf_server.labs.presence import QuorumPolicy

ROUND_BYTES = 2_800_000
_DELAY_S = 0.1
_CUT_AT = 0.4


def round_message(size: int, seed: int) -> RecordDict:
    """About `size` bytes, in the arrays of a lab's reply to a round of the recipe `tuned`. Masks make them random."""
    rng = np.random.default_rng(seed)
    parts = [f"{part}/{name}" for name in load_recipe("tuned").backbones for part in ("tail", "projection")]
    lengths = dict.fromkeys(parts, (size // 2 - names.SKETCH_SLOTS) // len(parts)) | {"trained": names.SKETCH_SLOTS}
    arrays = {name: rng.integers(-(2**15), 2**15, length, np.int16) for name, length in lengths.items()}
    counts = {name: rng.integers(2**62, size=2) for name in ("validation", "fall", *(f"energy/{p}" for p in parts))}
    return wire.pack(messages.Contribution(arrays={**arrays, **counts}))


class Transcript(Progress):
    """Keeps what a lab is told."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self.lines: list[str] = []

    def note(self, text: str) -> None:
        """Keep a line."""
        self.lines.append(text)


@dataclass(frozen=True)
class Server:
    """All of a server but its run."""

    folder: ServerFolder
    running: Running
    briefing: RunConfig

    def enrol(self, lab: str, port: int) -> Connection:
        """Enrol a lab that dials `port`, and return its connection."""
        invite = self.folder.invite(lab, self.folder.path / f"{lab}.invite", days=1)
        key = identity.new_key()
        with self.folder.roster.edit() as roster:
            roster.enrol(invite.token, identity.public_pem(key))
        return Connection(invite.model_copy(update={"port": port}), key)

    def node_of(self, connection: Connection) -> int:
        """Wait until the lab is online."""
        link = self.running.link
        while (node_id := link.node_with(identity.public_pem(connection.key))) not in link.online():
            time.sleep(0.1)
        assert node_id is not None
        return node_id

    def ask(self, node_id: int, content: RecordDict, timeout: float = QuorumPolicy().deadline) -> RecordDict | None:
        """A node's reply to one request, if it gives one in time."""
        grid = LinkGrid(self.running.link, self.running.depot)
        replies = list(grid.send_and_receive([Message(content, node_id, messages.Train.message_type)], timeout=timeout))
        return replies[0].content if replies else None


@contextmanager
def bare_server(path: Path) -> Iterator[Server]:
    """A gateway and a SuperLink on loopback, with no rounds behind them."""
    folder = ServerFolder(path)
    stop = threading.Event()
    briefing = RunConfig(run_id="0" * 32, rounds=1, seed=0, recipe=load_recipe("tuned"), continued=False)

    def standing(lab: str) -> LabStatus:
        return LabStatus(lab=lab, briefing=briefing, begun=False, finished=False)

    with socket.create_server((LOOPBACK, 0)) as listener:
        folder.create(LOOPBACK, listener.getsockname()[1])
        door = gateway.Gateway(folder, standing, Progress(quiet=True))
        with (
            gateway.serving(door, listener, folder.certificates.server),
            superlink(folder.link, path / "superlink.log") as running,
        ):

            def beat() -> None:
                while not stop.wait(10):
                    running.link.beat()

            threading.Thread(target=beat, daemon=True).start()
            door.connect(running)
            try:
                yield Server(folder, running, briefing)
            finally:
                stop.set()


@contextmanager
def lab_at_work(
    server: Server, lab: str, connection: Connection, answer: Callable[[RecordDict], RecordDict]
) -> Iterator[Transcript]:
    """Run a lab agent that answers rounds in this way. It is revoked at the end, which stops it."""
    app = ClientApp()
    transcript = Transcript()

    @app.train("round")
    def train(message: Message, context: Context) -> Message:
        return Message(answer(message.content), reply_to=message)

    backoff = Backoff(connection, transcript, None)
    log = SentLog(server.folder.path)
    agent = Agent(connection, backoff, server.briefing, app, log, transcript, concluded=lambda: False)

    def run() -> None:
        with closing(connection.http), suppress(FedleafError):
            agent.run()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield transcript
    finally:
        with server.folder.roster.edit() as roster:
            roster.revoke(lab)
        thread.join(10)


@dataclass(frozen=True)
class Transfer:
    """One measured transfer. `seconds` runs from request to reply, and `carried` counts the large message's way."""

    size: int
    intact: bool
    answers: int
    seconds: float
    carried: int
    told: list[str]


def transfer(server: Server, relay: Relay, lab: str, content: RecordDict, *, up: bool, cut_s: float) -> Transfer:
    """Move `content` one way, with an empty message the other. The cut begins when two fifths have crossed."""
    empty = wire.pack(messages.Done())
    size = wire.size_bytes(content)
    request, reply = (empty, content) if up else (content, empty)
    way = relay.up if up else relay.down
    requests: list[RecordDict] = []

    def answer(received: RecordDict) -> RecordDict:
        requests.append(received)
        return reply

    connection = server.enrol(lab, relay.port)
    with lab_at_work(server, lab, connection, answer) as transcript, ThreadPoolExecutor(1) as pool:
        node_id = server.node_of(connection)
        started = time.monotonic()
        before = way.carried
        asking = pool.submit(server.ask, node_id, request)
        if cut_s:
            while way.carried - before < _CUT_AT * size and not asking.done():
                time.sleep(0.01)
            relay.cut()
            time.sleep(cut_s)
            relay.mend()
        answered = asking.result()
        seconds = time.monotonic() - started
        carried = way.carried - before
    intact = answered is not None and (answered.object_id, requests[0].object_id) == (
        reply.object_id,
        request.object_id,
    )
    return Transfer(size, intact, len(requests), seconds, carried, transcript.lines)


def main(
    kbits: Annotated[list[float], typer.Option(min=1, help="A rate each way, in kbit/s.")] = [32, 128, 512],  # noqa: B006
    cut: Annotated[float, typer.Option(min=1, help="The cut's length in seconds.")] = 300,
) -> None:
    """Time a round's message each way, at each rate."""
    cases = [(rate, up, cut_s) for rate in kbits for up in (True, False) for cut_s in (0, cut)]
    with ExitStack() as stack:
        server = stack.enter_context(bare_server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))

        def measure(number: int) -> None:
            rate, up, cut_s = cases[number]
            with poor_link(server.folder.site.port, bits_per_s=1000 * rate, delay_s=_DELAY_S) as relay:
                done = transfer(server, relay, f"lab {number}", round_message(ROUND_BYTES, number), up=up, cut_s=cut_s)
            ideal_s = 8 * done.size / (1000 * rate)
            figures = {
                "kbits": rate,
                "way": "up" if up else "down",
                "cut_s": cut_s,
                "intact": done.intact,
                "answers": done.answers,
                "ideal_s": round(ideal_s, 1),
                "seconds": round(done.seconds, 1),
                "times_ideal_without_the_cut": round((done.seconds - cut_s) / ideal_s, 3),
                "bytes_carried_per_byte": round(done.carried / done.size, 3),
                "progress_lines": sum("%," in line for line in done.told),
                "told_no_answer": sum("does not answer" in line for line in done.told),
            }
            print(json.dumps(figures), flush=True)

        list(stack.enter_context(ThreadPoolExecutor(len(cases))).map(measure, range(len(cases))))


if __name__ == "__main__":
    typer.run(main)
