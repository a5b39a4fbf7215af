"""The measurements of a deployment in docs/benchmarks.md: three groundnut labs, simulated and then as real processes.

    python -m fedleaf_simulations.network_benchmarks LEAVES OUT [--poor-link] [--rounds N] [--recipe FILE]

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

from fedleaf_server import checkpoint
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_simulations import benchmarks, poor_link

_FEDLEAF = [sys.executable, "-m", "fedleaf"]
_PARTITION_S, _PARTITION_AFTER_S = 60, 30


def _watch(
    commands: Sequence[Sequence[str | Path]], run: Path, tick: Callable[[list[float]], None] = lambda ends: None
) -> dict[str, float]:
    """Run the commands together, and time the rounds by the server's checkpoint. The first has no known start."""
    ends: list[float] = []
    started, tuned = time.monotonic(), None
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
                tuned = tuned or (time.monotonic() if history.tuning else None)
            tick(ends)
            time.sleep(0.1)
    return {
        "round_s": round(fmean(b - a for a, b in itertools.pairwise(ends)), 1),
        "delivery_and_tuning_s": round((tuned or ends[-1]) - ends[-1]),
        "total_s": round(time.monotonic() - started),
    }


def _deploy(
    labs: Sequence[Path], out: Path, options: Sequence[str], network: poor_link.Network | None
) -> dict[str, float]:
    server = ServerFolder(out / "server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server.create(poor_link.SERVER_ADDRESS if network else "127.0.0.1", probe.getsockname()[1])
    inside = network.inside if network else lambda host: []
    commands: list[list[str | Path]] = [[*inside("server"), *_FEDLEAF, "server", "start", server.path, *options]]
    for lab in labs:
        invite, home = out / f"{lab.name}.invite", out / "homes" / lab.name
        server.invite(lab.name, invite, days=1)
        commands.append(
            [*inside(lab.name), *_FEDLEAF, "client", "join", invite, "--photos", lab, "--home", home, "--no-alone"]
        )

    def partition(ends: list[float]) -> None:
        """Cut the first lab off for a minute, starting soon after round 1."""
        if network and ends:
            for direction in network.links[labs[0].name]:
                direction.cut = 0 < time.monotonic() - ends[0] - _PARTITION_AFTER_S < _PARTITION_S

    return _watch(commands, server.runs / "001", partition)


def main(
    leaves: Path,
    out: Path,
    rounds: Annotated[int, typer.Option(min=2)] = 8,
    recipe: str = "default",
    poor: Annotated[bool, typer.Option("--poor-link", help="2 Mbit/s, 100 ms each way, 1% loss. Needs root.")] = False,
) -> None:
    if out.exists():
        raise typer.BadParameter(f"{out} exists, and a resumed run's time would mislead. Give a new folder.")
    labs, options = (
        benchmarks.lay_out(benchmarks.Scenario.THREE, leaves, out / "photos"),
        ["--rounds", str(rounds), "--recipe", recipe],
    )
    run = out / "simulated"
    simulated = _watch([[*_FEDLEAF, "simulate", *labs, "--out", run, "--no-alone", *options]], run / "server")
    with ExitStack() as stack:
        link = poor_link.poor_network([lab.name for lab in labs], delay_s=0.1, loss=0.01, bits_per_s=2e6)
        network = stack.enter_context(link) if poor else None
        deployed = _deploy(labs, out, options, network)
    history = checkpoint.read_history(out / "server" / "runs" / "001")
    weights, traffic = sum(pin.length for pin in history.pins.values()), history.traffic[labs[0].name]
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
        "packet_bytes": {
            lab: [way.carried for way in ways] for lab, ways in (network.links if network else {}).items()
        },
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    typer.run(main)
