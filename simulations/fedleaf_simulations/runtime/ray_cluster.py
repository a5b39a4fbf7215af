"""Flower's own simulation runtime, on a Ray that contacts nothing outside."""

import importlib.util
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from huggingface_hub.constants import HF_HOME
from platformdirs import user_cache_path

from fedleaf_client.data.scanning import cache_folder
from fedleaf_common.errors import FedleafError


def has_ray() -> bool:
    """Whether Ray is installed."""
    return importlib.util.find_spec("ray") is not None


def require_ray() -> None:
    """Refuse, with the way to install it, if Ray is missing."""
    if not has_ray():
        raise FedleafError('Ray is missing. Run `pip install ".[ray]"` in fedleaf\'s folder, or leave out --ray.')


@contextmanager
def connected(address: str | None) -> Iterator[list[dict[str, float]]]:
    """Join a cluster, or start one on loopback. Yields each machine's resources."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # A stray call would start a Ray without these settings.
    os.environ["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "0"
    if address:
        _require_reachable(address)
    else:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray: Any = importlib.import_module("ray")
    on_stop = signal.getsignal(signal.SIGTERM)
    with TemporaryDirectory() as home:
        # Without this file in its home, Ray asks the cloud providers' metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Ray's processes get that home too, but keep the caches of the real one.
        local = {
            "HOME": home,
            "USERPROFILE": home,
            "HF_HOME": HF_HOME,
            "FEDLEAF_CACHE": str(cache_folder()),
            "XDG_CACHE_HOME": str(user_cache_path()),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "FLWR_LOG_LEVEL": "ERROR",
        }
        try:
            with _environment({} if address else local):
                ray.init(address or "local", include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise FedleafError(f"Ray did not start: {error} Check --ray-address, and Ray's version there.") from error
        signal.signal(signal.SIGTERM, on_stop)  # Ray's own handler prints a stack trace.
        try:
            yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
        finally:
            ray.shutdown()


def run_apps(main: Callable[[Grid, Context], None], client: ClientApp, nodes: int, *, cpus: int, gpus: float) -> None:
    """Run a server's `main` against `nodes` copies of `client`, in workers that each take `cpus` and `gpus`.

    `main` gets a thread of its own, since Flower would leave it waiting after Ctrl-C or a crash.
    """
    from flwr.simulation import run_simulation

    server = ServerApp()
    over = threading.Event()
    outcome = Future[None]()

    def attempt(grid: Grid, context: Context) -> None:
        try:
            while len(list(grid.get_node_ids())) < nodes:
                over.wait(0.05)
            main(grid, context)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)
        over.set()

    @server.main()
    def watch(grid: Grid, context: Context) -> None:
        threading.Thread(target=attempt, args=(grid, context), daemon=True).start()
        over.wait()

    logging.getLogger("flwr").setLevel(logging.ERROR)
    resources: Any = {"client_resources": {"num_cpus": cpus, "num_gpus": gpus}}
    try:
        with _deferring_stop(over.set):
            run_simulation(server, client, nodes, backend_config=resources)
    finally:
        over.set()
    if not outcome.done():
        raise FedleafError("Ray stopped before the run's end. Run the same command to go on.")
    outcome.result()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while, and then put the whole environment back."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _deferring_stop(wind_down: Callable[[], None]) -> Iterator[None]:
    """Turn Ctrl-C into `wind_down`. Flower would shut Ray down under its own threads, which then wait forever."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        for number in handlers:
            signal.signal(number, signal.SIG_DFL)
        print("Waiting for Ray's workers. Press Ctrl-C again to stop at once.", file=sys.stderr)
        wind_down()

    for number in handlers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if stopped:
        raise KeyboardInterrupt


def _require_reachable(address: str) -> None:
    """Refuse an address that does not answer, which Ray itself would try for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if address != "auto":
            if "/" in address or not (parts.hostname and parts.port):
                raise ValueError("write it as HOST:PORT, or as auto")
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise FedleafError(
            f"Cannot reach Ray at {address}: {error}. Give the address that `ray start` printed."
        ) from error
