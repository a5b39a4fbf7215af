"""A simulation's labs in Ray's workers. They keep all their state in the run's folder, which every machine must see."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_simulations import setup
from fedleaf_simulations.run_folder import RunFolder
from fedleaf_simulations.runtime import ray_cluster
from fedleaf_simulations.runtime.in_process import PARTITION
from fedleaf_simulations.setup import Simulation, SimulationRequest

_ready: dict[Path, Simulation] = {}


def federate(stage: Simulation, server: Callable[[Sequence[int]], ServerApp], progress: Progress) -> None:
    """`server` makes the ServerApp, given each lab's node."""
    settings, labs = stage.order.settings, len(stage.trainers)
    with ray_cluster.connected(settings.ray_address) as machines:
        gpus = settings.device != "cpu" and any(machine.get("GPU") for machine in machines)
        cpus = min(settings.ray_cpus, int(max(machine.get("CPU", 0) for machine in machines)))
        fits = (min(m.get("CPU", 0) // cpus, m.get("GPU", 0) if gpus else labs) for m in machines) if cpus else ()
        if not (workers := int(sum(fits))):
            raise FedleafError("No machine of this Ray cluster has a CPU to spare. Add one with `ray start`.")
        progress.note(f"Workers: {workers}, each with {cpus} CPU core{'s' * (cpus > 1)}{' and a GPU' * gpus}")
        ready = partial(_in_worker, stage.order, Path.cwd(), stage.manifest.digest, workers)
        # Any worker may get a lab's next message, so the lab is read from its folder each time.
        client = setup.app_for(ready, lambda number: ready().lab(number, Progress()))
        client.query("lab")(partial(_introduce, ready))

        def main(grid: Grid, context: Context) -> None:
            server(_nodes_in_order(grid))(grid, context)

        ray_cluster.run_apps(main, client, labs, cpus=cpus, gpus=gpus)


def _in_worker(order: SimulationRequest, folder: Path, manifest: str, workers: int) -> Simulation:
    """A worker stages the run once, and then serves any lab."""
    if order.out not in _ready:
        os.chdir(folder)
        staged = setup.prepare(order, Progress(quiet=True), workers)
        if staged.manifest.digest != manifest or not RunFolder(order.out).server.is_dir():
            raise FedleafError("It sees other photos, weights or run folders than this machine.")
        _ready[order.out] = staged
    return _ready[order.out]


def _introduce(ready: Callable[[], object], message: Message, context: Context) -> Message:
    try:
        ready()
        problem = ""
    except (FedleafError, OSError) as error:
        problem = str(error)
    record = ConfigRecord({"number": int(context.node_config[PARTITION]), "problem": problem})
    return Message(RecordDict({"lab": record}), reply_to=message)


def _nodes_in_order(grid: Grid) -> list[int]:
    """Flower draws node ids at random, so each is asked which lab it stands for."""
    numbers = {}
    for reply in grid.send_and_receive([Message(RecordDict(), node, "query.lab") for node in grid.get_node_ids()]):
        if problem := reply.error.reason if reply.has_error() else reply.content["lab"]["problem"]:
            raise FedleafError(
                f"A Ray worker cannot take part: {problem!s} Give every machine this fedleaf, and the same paths."
            )
        numbers[reply.metadata.src_node_id] = int(str(reply.content["lab"]["number"]))
    return sorted(numbers, key=numbers.__getitem__)
