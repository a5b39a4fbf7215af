"""The guards of every page that fedleaf serves: no other site may reach it, and no request may be too large."""

import ipaddress
from collections.abc import Awaitable, Callable, Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedleaf_common.errors import FedleafError

Endpoint = Callable[[Request], Awaitable[Response]]

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'; form-action 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def guarded_app(gets: Mapping[str, Endpoint], posts: Mapping[str, Endpoint], host: str) -> Starlette:
    """An application with these endpoints, by path, which refuses with `{"error": ...}`.

    `host` is the one name, beside localhost and bare addresses, by which it may be reached.
    """
    routes = [Route(path, _guarded(endpoint, host)) for path, endpoint in gets.items()]
    routes += [Route(path, _guarded(endpoint, host), methods=["POST"]) for path, endpoint in posts.items()]
    return Starlette(
        routes=routes, exception_handlers={HTTPException: _refusal, FedleafError: _refusal, ClientDisconnect: _refusal}
    )


async def body_of(request: Request, max_bytes: int) -> bytes:
    """A request's body. One over `max_bytes` is refused before the rest is read."""
    too_large = HTTPException(413, f"it is over {max_bytes // 10**6} MB; send a smaller copy")
    body = bytearray()
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


def _guarded(endpoint: Endpoint, host: str) -> Endpoint:
    """Other web sites that the user visits must not reach the page, directly or by pointing their own name here."""

    async def guarded(request: Request) -> Response:
        named = request.url.hostname or ""
        origin = request.headers.get("origin")
        if named not in ("localhost", host.casefold()) and not _is_address(named):
            raise HTTPException(403, "Use the address that fedleaf printed. A name works only if it is the --host.")
        if origin not in (None, f"http://{request.url.netloc}"):
            raise HTTPException(403, "Pages of other sites may not use this one.")
        response = await endpoint(request)
        response.headers.update(_HEADERS)
        return response

    return guarded


def _is_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return False


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 500)
