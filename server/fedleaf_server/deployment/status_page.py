"""The coordinator's status page. It listens on loopback only, and can change nothing."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files as package_files

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from fedleaf_common.errors import FedleafError
from fedleaf_common.reports import server_wording
from fedleaf_common.reports.templates import fill
from fedleaf_server.deployment import gateway
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.summary import summarise

_LOOPBACK = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

_Endpoint = Callable[[Request], Response]


@contextmanager
def serving(folder: ServerFolder, port: int) -> Iterator[str]:
    """Serve the page for the block, and yield its address. Port 0 is any free one."""
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise FedleafError(
            f"The status page cannot use port {port}: {error.strerror}. Give another --page-port."
        ) from error
    with listener, gateway.in_thread(_app(folder), listener):
        yield f"http://{_LOOPBACK}:{listener.getsockname()[1]}"


def _app(folder: ServerFolder) -> Starlette:
    def page(request: Request) -> Response:
        try:
            return HTMLResponse(fill("status.html.jinja", results=summarise(folder), server_wording=server_wording))
        except (FedleafError, OSError) as error:
            return PlainTextResponse(str(error), 500)

    def script(request: Request) -> Response:
        return Response(_asset("status.js"), media_type="text/javascript")

    def style(request: Request) -> Response:
        return Response(_asset("status.css"), media_type="text/css")

    endpoints = {"/": page, "/status.js": script, "/status.css": style}
    return Starlette(routes=[Route(path, _guarded(endpoint)) for path, endpoint in endpoints.items()])


def _asset(name: str) -> bytes:
    return package_files("fedleaf_common.reports").joinpath(name).read_bytes()


def _guarded(endpoint: _Endpoint) -> _Endpoint:
    """Other web sites that the user visits must not read the page, directly or by pointing their own name here."""

    def guarded(request: Request) -> Response:
        if request.url.hostname not in ("localhost", _LOOPBACK):
            return PlainTextResponse("Use the address that fedleaf printed.", 403)
        if request.headers.get("origin") not in (None, f"http://{request.url.netloc}"):
            return PlainTextResponse("Pages of other sites may not use this one.", 403)
        response = endpoint(request)
        response.headers.update(_HEADERS)
        return response

    return guarded
