"""Running a page until it is stopped."""

import ipaddress
import socket

import uvicorn
from starlette.applications import Starlette

from fedleaf_client.diagnosis.web.connections import MAX_CONNECTIONS, Connection
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

_MAX_REQUESTS = 2 * MAX_CONNECTIONS
"""Reached only by whole requests that wait for the model. More are told to come back."""


def serve(app: Starlette, host: str, port: int, progress: Progress) -> None:
    """Listen for browsers until the process is stopped."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise FedleafError(
            f"Cannot listen at {host}, port {port}: {error.strerror}. Give another --port or --host."
        ) from error
    bound, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(bound)
    if not address.is_loopback:
        progress.note("Anyone on this network can use the model, and photos travel unencrypted.")
    shown = "<this machine's address>" if address.is_unspecified else f"[{host}]" if ":" in host else host
    print(f"Open http://{shown}:{port} in a browser. Ctrl-C stops it.", flush=True)
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        http=Connection,
        ws="none",
        limit_concurrency=_MAX_REQUESTS,
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([listener])
