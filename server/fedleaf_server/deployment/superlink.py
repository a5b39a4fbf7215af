"""Running a Flower SuperLink on loopback. It keeps no state of its own: the roster and the checkpoint hold it all."""

import os
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from fedleaf_common.flower_internals.depot import Depot
from fedleaf_common.flower_internals.link import Link
from fedleaf_common.storage import files
from fedleaf_server.deployment.certificates import Certificates

_LOOPBACK = "127.0.0.1"
_START_S = 120
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2)
"""The link closes a connection after five idle seconds, and must never do so under a request."""


@dataclass(frozen=True)
class Running:
    """A SuperLink that is up, and the depot through which messages pass to it in pieces. `stop` ends it."""

    link: Link
    depot: Depot
    stop: Callable[[], None]


@contextmanager
def superlink(folder: Path, log: Path) -> Iterator[Running]:
    """Run a SuperLink for the block, with its throwaway secrets in `folder`. Raises httpx.HTTPError if it fails."""
    shutil.rmtree(folder, ignore_errors=True)
    certificates = Certificates(folder)
    secret = secrets.token_hex(32).encode()
    certificates.create(_LOOPBACK)
    files.write_atomically(folder / "secret", secret, secret=True)
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "host": _LOOPBACK,
        "port": port,
        "isolation": "process",
        "superexec-auth-secret-file": folder / "secret",
        "ssl-ca-certfile": certificates.authority,
        "ssl-certfile": certificates.server,
        "ssl-keyfile": certificates.server,
    }
    command = [sys.executable, "-P", "-m", "fedleaf_common.flower_internals.superlink", "--enable-supernode-auth"]
    command += [f"--{name}={value}" for name, value in options.items()]
    environment = os.environ | {"FLWR_HOME": str(folder), "FLWR_LOG_LEVEL": "ERROR"}
    url = f"https://{_LOOPBACK}:{port}"
    trust = ssl.create_default_context(cafile=certificates.authority)
    with (
        log.open("ab") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, start_new_session=True
        ) as process,
        httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60, limits=_LIMITS) as http,
    ):
        try:
            files.write_atomically(folder / "pid", str(process.pid).encode())
            _await(http, process)
            link = Link(http, secret)
            yield Running(link, Depot(link), process.kill)
        finally:
            process.kill()
            shutil.rmtree(folder, ignore_errors=True)


def _await(http: httpx.Client, process: subprocess.Popen[bytes]) -> None:
    give_up = time.monotonic() + _START_S
    while True:
        try:
            http.get("/health")
            return
        except httpx.ConnectError:
            if process.poll() is not None or time.monotonic() > give_up:
                raise
            time.sleep(0.1)
