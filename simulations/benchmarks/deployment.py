"""The measurements of a deployment in docs/benchmarks.md: three groundnut labs, simulated and then as real processes.

    python -m benchmarks.deployment LEAVES OUT [--kbits N] [--rounds N] [--recipe FILE]

Prints one JSON object.
"""

import filecmp
import itertools
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks import scenarios
from benchmarks.poor_link import LOOPBACK, Relay, poor_link
from fedleaf_common.storage import files
from fedleaf_server import checkpoint
from fedleaf_server.deployment.folder import ServerFolder

_FEDLEAF = [sys.executable, "-m", "fedleaf"]
_DELAY_S = 0.1
_CUT_S = 300
_CUT_AFTER_S = 30


def _watch(
    commands: Sequence[Sequence[str | Path]], run: Path, tick: Callable[[list[float]], None] = lambda ends: None
) -> dict[str, float]:
    """Run the commands together, and time the rounds by the server's checkpoint. The first has no known start."""
    ends: list[float] = []
    started = time.monotonic()
    tuned = None
    with ExitStack() as stack:
        processes = [subprocess.Popen(c, stdin=subprocess.DEVNULL, stdout=sys.stderr) for c in commands]
        for process in processes:
            stack.callback(process.kill)
        while (states := {process.poll() for process in processes}) != {0}:
            if states - {0, None}:
                raise typer.Exit(1)
            if (run / checkpoint.FILE_NAME).exists():
                history = checkpoint.read_history(run)
                ends += [time.monotonic()] * (len(history.rounds) - len(ends))
                if history.tuning and tuned is None:
                    tuned = time.monotonic()
            tick(ends)
            time.sleep(0.1)
    return {
        "round_s": round(fmean(b - a for a, b in itertools.pairwise(ends)), 1),
        "delivery_and_tuning_s": round((tuned or ends[-1]) - ends[-1]),
        "total_s": round(time.monotonic() - started),
    }


def _deploy(
    labs: Sequence[Path], out: Path, options: Sequence[str], kbits: float | None
) -> tuple[dict[str, float], dict[str, Relay]]:
    """The times, and each lab's poor link if a rate is given."""
    server = ServerFolder(out / "server")
    relays: dict[str, Relay] = {}
    with socket.create_server((LOOPBACK, 0)) as probe:
        server.create(LOOPBACK, probe.getsockname()[1])

    def cut_off(ends: list[float]) -> None:
        """Cut the first lab off, starting soon after round 1."""
        if relay := relays.get(labs[0].name):
            if ends and 0 < time.monotonic() - ends[0] - _CUT_AFTER_S < _CUT_S:
                relay.cut()
            else:
                relay.mend()

    commands: list[list[str | Path]] = [[*_FEDLEAF, "server", "start", server.path, *options]]
    with ExitStack() as stack:
        for lab in labs:
            path = out / f"{lab.name}.invite"
            home = out / "homes" / lab.name
            invite = server.invite(lab.name, path, days=1)
            if kbits:
                relay = stack.enter_context(poor_link(invite.port, bits_per_s=1000 * kbits, delay_s=_DELAY_S))
                files.save(path, invite.model_copy(update={"port": relay.port}), secret=True)
                relays[lab.name] = relay
            commands.append([*_FEDLEAF, "client", "join", path, "--photos", lab, "--home", home, "--no-alone"])
        return _watch(commands, server.runs / "001", cut_off), relays


def main(
    leaves: Path,
    out: Path,
    rounds: Annotated[int, typer.Option(min=2)] = 8,
    recipe: str = "default",
    kbits: Annotated[
        float | None, typer.Option(min=1, help="Each lab's rate each way. The first is cut off for five minutes.")
    ] = None,
) -> None:
    """Time a simulation and a deployment of the same run, and compare their models."""
    if out.exists():
        raise typer.BadParameter(f"{out} exists, and a resumed run's time would mislead. Give a new folder.")
    labs = scenarios.lay_out(scenarios.Scenario.THREE, leaves, out / "photos")
    options = ["--rounds", str(rounds), "--recipe", recipe]
    run = out / "simulated"
    simulated = _watch([[*_FEDLEAF, "simulate", *labs, "--out", run, "--no-alone", *options]], run / "server")
    deployed, relays = _deploy(labs, out, options, kbits)
    history = checkpoint.read_history(out / "server" / "runs" / "001")
    weights = sum(pin.length for pin in history.pins.values())
    traffic = history.traffic[labs[0].name]
    models = [(run / "labs" / lab.name / "model.onnx", out / "homes" / lab.name / "model.onnx") for lab in labs]
    figures = {
        "simulated": simulated,
        "deployed": deployed,
        "overhead_s": round(deployed["round_s"] - simulated["round_s"], 1),
        "same_models": all(filecmp.cmp(*pair, shallow=False) for pair in models),
        "left_out": [summary.left_out for summary in history.rounds if summary.left_out],
        "tuning_exchanges": history.tuning.exchanges if history.tuning else 0,
        "shared_weights": weights,
        "traffic": dict(traffic),
        "bytes_per_weight": [
            round(n / weights, 3) for n in (traffic.upload_bytes_per_round, traffic.download_bytes_per_round)
        ],
        "packet_bytes": {lab: [relay.up.carried, relay.down.carried] for lab, relay in relays.items()},
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
