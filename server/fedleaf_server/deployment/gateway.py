"""The server's one public port. It enrols labs, and passes their messages, and nothing else, to the SuperLink."""

import asyncio
import errno
import ipaddress
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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

from fedleaf_common import identity
from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals import pieces, transport
from fedleaf_common.flower_internals.pieces import BundleError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import enrolment
from fedleaf_common.protocol.enrolment import Application, Hello, LabStatus, Refusal, RefusedError
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.superlink import Running

MAX_CALL_BYTES = 2**12
_BODY_S = 900
_STATUS = {Refusal.TOO_LARGE: 413, Refusal.NOT_READY: 503}


class Gateway:
    """The web application that labs talk to.

    A caller proves its key in its headers, and is checked against the roster before any of its body is read.
    `heard_at` holds the monotonic time at which each lab last asked where it stands, as it does while it gets ready.
    """

    def __init__(self, folder: ServerFolder, status_of: Callable[[str], LabStatus], progress: Progress) -> None:
        self._folder = folder
        self._roster = folder.roster
        self._status_of = status_of
        self._progress = progress
        self._running: Running | None = None
        self.heard_at: dict[str, float] = {}
        fleet = (Route(transport.FLEET_PATH + name, self._forward, methods=["POST"]) for name in transport.FLEET_CALLS)
        self.app = Starlette(
            routes=[
                Route(enrolment.HELLO_PATH, self._hello),
                Route(enrolment.ENROL_PATH, self._enrol, methods=["POST"]),
                Route(enrolment.STANDING_PATH, self._tell_status, methods=["POST"]),
                Route(enrolment.CLASSES_PATH, self._tell_classes, methods=["POST"]),
                Route(enrolment.WITHDRAW_PATH, self._withdraw, methods=["POST"]),
                Route(pieces.REQUEST_PATH, self._hand_out, methods=["POST"]),
                Route(pieces.REPLY_PATH, self._take_in, methods=["POST"]),
                *fleet,
            ],
            exception_handlers=dict.fromkeys(
                (RefusedError, httpx.HTTPError, ValidationError, BundleError, ClientDisconnect, TimeoutError), _refuse
            ),
        )

    def connect(self, running: Running | None) -> None:
        """Pass labs' messages to this SuperLink from now on. With None, they are told to try again."""
        self._running = running

    async def _hello(self, request: Request) -> Response:
        hello = Hello(protocol=enrolment.PROTOCOL, version=version("fedleaf"), time=time.time())
        return JSONResponse(hello.model_dump())

    async def _enrol(self, request: Request) -> Response:
        key = _caller(request, MAX_CALL_BYTES)
        token = Application.model_validate_json(await _body(request)).token

        def enrol() -> str:
            with self._roster.edit() as roster:
                return roster.enrol(token, key)

        self._progress.note(f"Lab {await run_in_threadpool(enrol)} is enrolled, with key {identity.fingerprint(key)}.")
        return Response()

    async def _tell_status(self, request: Request) -> Response:
        lab = self._roster.read().lab_with(_caller(request, 0))
        self.heard_at[lab] = time.monotonic()
        status = await run_in_threadpool(self._status_of, lab)
        return Response(status.model_dump_json(), media_type="application/json")

    async def _tell_classes(self, request: Request) -> Response:
        self._roster.read().lab_with(_caller(request, 0))
        return Response(self._folder.class_list.model_dump_json(), media_type="application/json")

    async def _withdraw(self, request: Request) -> Response:
        key = _caller(request, 0)
        self._roster.read().lab_with(key)

        def withdraw() -> None:
            with self._roster.edit() as roster:
                roster.withdraw(roster.lab_with(key), by="lab")

        await run_in_threadpool(withdraw)
        return Response()

    async def _forward(self, request: Request) -> Response:
        key, running = self._enrolled_caller(request, MAX_CALL_BYTES)
        body = await _body(request)
        proof = _proof(request)
        if request.url.path == transport.FLEET_PATH + transport.ACTIVATE_CALL:
            await run_in_threadpool(running.link.prepare, key, proof)
        answer = await run_in_threadpool(running.link.forward, request.url.path, body, proof)
        return Response(answer.content if answer.is_success else b"", answer.status_code)

    async def _hand_out(self, request: Request) -> Response:
        key, running = self._enrolled_caller(request, 0)
        wish = pieces.Download.model_validate(dict(request.query_params))
        piece = await run_in_threadpool(running.depot.hand_out, key, _proof(request), wish)
        if piece is None:
            return Response(status_code=httpx.codes.NO_CONTENT)
        place, content = piece
        return Response(content, headers={pieces.PLACE_HEADER: place.model_dump_json()})

    async def _take_in(self, request: Request) -> Response:
        """What arrives of a piece is kept, even if the rest never does."""
        key, running = self._enrolled_caller(request, pieces.MAX_PIECE_BYTES)
        piece = pieces.Upload.model_validate(dict(request.query_params))
        reply = await run_in_threadpool(running.depot.expect, key, piece)
        offset = piece.offset
        async for chunk in _chunks(request, pieces.MAX_PIECE_BYTES):
            if reply:
                reply.write(offset, chunk)
            offset += len(chunk)
        received = await run_in_threadpool(running.depot.take_in, key, _proof(request), piece)
        if received is None:
            return Response(status_code=httpx.codes.GONE)
        place = pieces.Place(message_id=piece.message_id, size=piece.size, offset=received)
        return Response(headers={pieces.PLACE_HEADER: place.model_dump_json()})

    def _enrolled_caller(self, request: Request, limit: int) -> tuple[str, Running]:
        """The key of the enrolled lab that calls, and the link that it calls for."""
        key = _caller(request, limit)
        running = self._running
        self._roster.read().lab_with(key)
        if running is None:
            raise RefusedError(Refusal.NOT_READY)
        return key, running


def bind(host: str, port: int, listen: str | None) -> socket.socket:
    """Return the listening socket: by default on loopback for a loopback host, and on every address otherwise."""
    listen = listen or _default_listen(host)
    try:
        return socket.create_server((listen, port), family=socket.AF_INET6 if ":" in listen else socket.AF_INET)
    except OSError as error:
        cause = "the port is in use. Stop what uses it" if error.errno == errno.EADDRINUSE else f"{error}. Fix that"
        raise FedleafError(
            f"Cannot listen on {enrolment.address_of(listen, port)}: {cause}, "
            "or move the server with `fedleaf server renew --port N`."
        ) from error


def serving(gateway: Gateway, listener: socket.socket, certificate: Path) -> AbstractContextManager[None]:
    """Serve the gateway over TLS, in a thread, for the block."""
    return in_thread(gateway.app, listener, certificate)


@contextmanager
def in_thread(app: Starlette, listener: socket.socket, certificate: Path | None = None) -> Iterator[None]:
    """Serve a web application in a thread, for the block. With a certificate, it speaks TLS."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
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


def _proof(request: Request) -> dict[str, str]:
    return {header: request.headers[header] for header in transport.PROOF_HEADERS}


async def _body(request: Request) -> bytes:
    return b"".join([chunk async for chunk in _chunks(request, MAX_CALL_BYTES)])


async def _chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    stream = request.stream()
    give_up = asyncio.get_running_loop().time() + _BODY_S
    while True:
        async with asyncio.timeout_at(give_up):
            chunk = await anext(stream, b"")
        if not chunk:
            return
        if (limit := limit - len(chunk)) < 0:
            raise RefusedError(Refusal.TOO_LARGE)
        yield chunk


def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, RefusedError | httpx.HTTPError):
        return Response(status_code=400)
    refusal = error.refusal if isinstance(error, RefusedError) else Refusal.NOT_READY
    return PlainTextResponse(refusal.value, _STATUS.get(refusal, 403))
