"""The server's one public port. It enrols labs, and passes their Fleet calls, and nothing else, to the SuperLink."""

import asyncio
import errno
import ipaddress
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from fedleaf_common import CHUNK_BYTES, enrolment, identity
from fedleaf_common.enrolment import Application, Hello, Refusal, RefusedError, Standing
from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals import transport
from fedleaf_common.progress import Progress
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.superlink import LIMITS, Running

MAX_UPLOAD_BYTES = 2 * CHUNK_BYTES
MAX_CALL_BYTES = 2**18
_MAX_APPLICATION_BYTES = 2**12
_BODY_S = 900
_STATUS = {Refusal.TOO_LARGE: 413, Refusal.NOT_READY: 503}


class Gateway:
    """A caller proves its key in its headers, and is checked against the roster before any of its body is read."""

    def __init__(self, folder: ServerFolder, standing: Callable[[str], Standing], progress: Progress) -> None:
        self._folder, self._roster, self._standing, self._progress = folder, folder.roster, standing, progress
        self._upstream: tuple[Running, httpx.AsyncClient] | None = None
        fleet = (Route(transport.FLEET_PATH + name, self._forward, methods=["POST"]) for name in transport.FLEET_CALLS)
        self.app = Starlette(
            routes=[
                Route(enrolment.HELLO_PATH, self._hello),
                Route(enrolment.ENROL_PATH, self._enrol, methods=["POST"]),
                Route(enrolment.STANDING_PATH, self._tell_standing, methods=["POST"]),
                Route(enrolment.CLASSES_PATH, self._tell_classes, methods=["POST"]),
                *fleet,
            ],
            exception_handlers=dict.fromkeys(
                (RefusedError, httpx.HTTPError, ValidationError, ClientDisconnect, TimeoutError), _refuse
            ),
        )

    def connect(self, running: Running | None) -> None:
        self._upstream = None
        if running:
            url, trust = running.url, running.trust
            http = httpx.AsyncClient(base_url=url, verify=trust, trust_env=False, timeout=60, limits=LIMITS)
            self._upstream = running, http

    async def _hello(self, request: Request) -> Response:
        hello = Hello(protocol=enrolment.PROTOCOL, version=version("fedleaf"), time=time.time())
        return JSONResponse(hello.model_dump())

    async def _enrol(self, request: Request) -> Response:
        key = _caller(request, _MAX_APPLICATION_BYTES)
        token = Application.model_validate_json(await _body(request, _MAX_APPLICATION_BYTES)).token

        def enrol() -> str:
            with self._roster.edit() as roster:
                return roster.enrol(token, key)

        self._progress.note(f"Lab {await run_in_threadpool(enrol)} is enrolled, with key {identity.fingerprint(key)}.")
        return Response()

    async def _tell_standing(self, request: Request) -> Response:
        lab = self._roster.read().lab_with(_caller(request, 0))
        return Response((await run_in_threadpool(self._standing, lab)).model_dump_json(), media_type="application/json")

    async def _tell_classes(self, request: Request) -> Response:
        self._roster.read().lab_with(_caller(request, 0))
        return Response(self._folder.class_list.model_dump_json(), media_type="application/json")

    async def _forward(self, request: Request) -> Response:
        name = request.url.path.removeprefix(transport.FLEET_PATH)
        limit = MAX_UPLOAD_BYTES if name == transport.UPLOAD_CALL else MAX_CALL_BYTES
        key = _caller(request, limit)
        self._roster.read().lab_with(key)
        body, proof = (
            await _body(request, limit),
            {header: request.headers[header] for header in transport.PROOF_HEADERS},
        )
        if self._upstream is None:
            raise RefusedError(Refusal.NOT_READY)
        running, http = self._upstream
        if name == transport.ACTIVATE_CALL:
            await run_in_threadpool(running.link.prepare, key, proof)
        answer = await http.post(request.url.path, content=body, headers=transport.PROTOBUF_HEADERS | proof)
        return Response(answer.content if answer.is_success else b"", answer.status_code)


def bind(host: str, port: int, listen: str | None) -> socket.socket:
    """By default, listen on loopback for a loopback host, and on every address otherwise."""
    listen = listen or _default_listen(host)
    try:
        return socket.create_server((listen, port), family=socket.AF_INET6 if ":" in listen else socket.AF_INET)
    except OSError as error:
        cause = "the port is in use. Stop what uses it" if error.errno == errno.EADDRINUSE else f"{error}. Fix that"
        raise FedleafError(
            f"Cannot listen on {enrolment.address_of(listen, port)}: {cause}, "
            "or move the server with `fedleaf server renew --port N`."
        ) from error


@contextmanager
def serving(gateway: Gateway, listener: socket.socket, certificate: Path) -> Iterator[None]:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        gateway.app,
        ssl_certfile=certificate,
        log_config=None,
        log_level="critical",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)


def _default_listen(host: str) -> str:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0"
    return str(address) if address.is_loopback else "::" if address.version == 6 else "0.0.0.0"


def _caller(request: Request, limit: int) -> str:
    if int(request.headers.get("content-length", 0)) > limit:
        raise RefusedError(Refusal.TOO_LARGE)
    proof = transport.proof_in(request.headers)
    if proof is None:
        raise RefusedError(Refusal.UNKNOWN_KEY)
    if request.headers.get(enrolment.PROTOCOL_HEADER) != str(enrolment.PROTOCOL):
        raise RefusedError(Refusal.VERSION)
    if not proof.timely:
        raise RefusedError(Refusal.CLOCK)
    return proof.key


async def _body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async with asyncio.timeout(_BODY_S):
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise RefusedError(Refusal.TOO_LARGE)
    return bytes(body)


def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, RefusedError | httpx.HTTPError):
        return Response(status_code=400)
    refusal = error.refusal if isinstance(error, RefusedError) else Refusal.NOT_READY
    return PlainTextResponse(refusal.value, _STATUS.get(refusal, 403))
