"""A simulation's labs in Ray's workers. They keep all their state in the run's folder, which every machine must see."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_simulations import setup
from fedleaf_simulations.request import SimulationRequest
from fedleaf_simulations.run_folder import RunFolder
from fedleaf_simulations.runtime import ray_cluster, simulated_labs
from fedleaf_simulations.runtime.in_process import PARTITION
from fedleaf_simulations.setup import Simulation

_prepared: dict[Path, Simulation] = {}


def federate(simulation: Simulation, server: Callable[[Sequence[int]], ServerApp], progress: Progress) -> None:
    """Run the labs in Ray's workers, and the server in this process. `server` makes its app, given each lab's node."""
    settings = simulation.request.settings
    labs = len(simulation.trainers)
    with ray_cluster.connected(settings.ray_address) as machines:
        gpus = settings.device != "cpu" and any(machine.get("GPU") for machine in machines)
        cpus = min(settings.ray_cpus, int(max(machine.get("CPU", 0) for machine in machines)))
        workers = sum(_workers_on(machine, labs, cpus=cpus, gpus=gpus) for machine in machines)
        if not workers:
            raise FedleafError("No machine of this Ray cluster has a CPU to spare. Add one with `ray start`.")
        cores = "1 CPU core" if cpus == 1 else f"{cpus} CPU cores"
        progress.note(f"Workers: {workers}, each with {cores}{' and a GPU' if gpus else ''}")
        request = replace(simulation.request, strategy=None)  # The strategy runs here, with the server.
        prepared = partial(_in_worker, request, Path.cwd(), _digest(simulation), workers)
        # Any worker may get a lab's next message, so the lab is read from its folder each time.
        client = simulated_labs.app_for(prepared, lambda index: prepared().lab(index, Progress()), raise_bugs=False)
        client.query("lab")(partial(_introduce, prepared))

        def main(grid: Grid, context: Context) -> None:
            server(_nodes_in_order(grid))(grid, context)

        ray_cluster.run_apps(main, client, labs, cpus=cpus, gpus=gpus)


def _workers_on(machine: Mapping[str, float], labs: int, *, cpus: int, gpus: bool) -> int:
    if not cpus:
        return 0
    at_most = machine.get("GPU", 0) if gpus else labs
    return int(min(machine.get("CPU", 0) // cpus, at_most))


def _digest(simulation: Simulation) -> str:
    """A digest of what a worker and this process must agree on."""
    return simulation.manifest.model_copy(update={"strategy": None}).digest


def _in_worker(request: SimulationRequest, working_folder: Path, digest: str, workers: int) -> Simulation:
    """The simulation as a worker holds it. A worker prepares it once, and then serves any lab."""
    if request.out not in _prepared:
        os.chdir(working_folder)
        simulation = setup.prepare(request, Progress(quiet=True), workers)
        if _digest(simulation) != digest or not RunFolder(request.out).server.is_dir():
            raise FedleafError("It sees other photos, weights or run folders than this machine.")
        _prepared[request.out] = simulation
    return _prepared[request.out]


def _introduce(prepare: Callable[[], object], message: Message, context: Context) -> Message:
    try:
        prepare()
        problem = ""
    except (FedleafError, OSError) as error:
        problem = str(error)
    record = ConfigRecord({"number": int(context.node_config[PARTITION]), "problem": problem})
    return Message(RecordDict({"lab": record}), reply_to=message)


def _nodes_in_order(grid: Grid) -> list[int]:
    """The labs' nodes. Flower draws node ids at random, so each is asked which lab it stands for."""
    numbers = {}
    for reply in grid.send_and_receive([Message(RecordDict(), node, "query.lab") for node in grid.get_node_ids()]):
        problem = reply.error.reason if reply.has_error() else reply.content["lab"]["problem"]
        if problem:
            raise FedleafError(
                f"A Ray worker cannot take part: {problem!s} Give every machine this fedleaf, and the same paths."
            )
        numbers[reply.metadata.src_node_id] = int(str(reply.content["lab"]["number"]))
    return sorted(numbers, key=numbers.__getitem__)
