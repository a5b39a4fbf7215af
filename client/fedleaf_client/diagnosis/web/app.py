"""The page's routes. A photo lives in memory for one request, and no request is logged."""

import dataclasses
import ipaddress
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
from pydantic import TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedleaf_client.data.decoding.decode import UnreadablePhotoError
from fedleaf_client.diagnosis import wording
from fedleaf_client.diagnosis.answers import Diagnosis
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.imaging.encoding import inline
from fedleaf_common.errors import FedleafError

MAX_BYTES = 40_000_000
_PICTURE_SIDE = 640
_FILES = {"/": "page.html", "/page.css": "page.css", "/page.js": "page.js"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_DIAGNOSES = TypeAdapter(list[Diagnosis])

_Endpoint = Callable[[Request], Awaitable[Response]]


def web_app(model: Model, host: str) -> Starlette:
    """The page and its endpoints for one model.

    `host` is the one name, beside localhost and bare addresses, by which the page may be reached.
    """
    one_at_a_time = anyio.CapacityLimiter(1)

    async def page(request: Request) -> Response:
        path = Path(__file__).with_name(_FILES[request.url.path])
        return Response(path.read_bytes(), media_type=_TYPES[path.suffix])

    async def describe(request: Request) -> Response:
        known = model.metadata.model_dump(mode="json", include={"crops", "tested", "sure_from"})
        words = {"warnings": wording.warnings(model.metadata), "doubts": wording.DOUBTS, "caveat": wording.UNVERIFIED}
        return JSONResponse(
            {"classes": model.labels, "unverified": model.unverified, "max_bytes": MAX_BYTES} | known | words
        )

    async def diagnose(request: Request) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the photo itself as the body, as curl --data-binary @leaf.jpg does.")
        name = request.query_params.get("name", "photo")
        content = await _body(request)
        return await anyio.to_thread.run_sync(_diagnosed, model, name, content, limiter=one_at_a_time)

    async def combine(request: Request) -> Response:
        diagnoses = await _diagnoses(request, model)
        return JSONResponse(dataclasses.asdict(model.combine(request.query_params.get("name", "plant"), diagnoses)))

    async def csv(request: Request) -> Response:
        text = wording.csv_text(await _diagnoses(request, model), model.labels)
        return Response(text.encode("utf-8-sig"), media_type="text/csv")

    posts = {"/api/diagnose": diagnose, "/api/combine": combine, "/api/csv": csv}
    routes = [Route(path, _guarded(page, host)) for path in _FILES] + [Route("/api/model", _guarded(describe, host))]
    routes += [Route(path, _guarded(endpoint, host), methods=["POST"]) for path, endpoint in posts.items()]
    return Starlette(
        routes=routes, exception_handlers={HTTPException: _refusal, FedleafError: _refusal, ClientDisconnect: _refusal}
    )


def _diagnosed(model: Model, name: str, content: bytes) -> Response:
    try:
        reading = model.read(Path(), content)
    except UnreadablePhotoError as error:
        return JSONResponse(dataclasses.asdict(Diagnosis(name, error=error.reason)), 422)
    heat = None if reading.heat is None else inline(model.overlay(reading), _PICTURE_SIDE)
    pictures = {"picture": inline(reading.picture, _PICTURE_SIDE), "heat_map": heat}
    return JSONResponse(dataclasses.asdict(model.diagnosis(name, reading)) | pictures)


def _guarded(endpoint: _Endpoint, host: str) -> _Endpoint:
    """Other web sites that the user visits must not reach the model, directly or by pointing their own name here."""

    async def guarded(request: Request) -> Response:
        named = request.url.hostname or ""
        origin = request.headers.get("origin")
        if named not in ("localhost", host.casefold()) and not _is_address(named):
            raise HTTPException(
                403, "Use the address that fedleaf serve printed, or start it with this name as --host."
            )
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


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"it is over {MAX_BYTES // 10**6} MB; send a smaller copy")
    body = bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise too_large
    return bytes(body)


async def _diagnoses(request: Request, model: Model) -> list[Diagnosis]:
    unfit = HTTPException(400, "Send a JSON list of this model's answers from /api/diagnose.")
    try:
        diagnoses = _DIAGNOSES.validate_json(await _body(request))
    except ValidationError as error:
        raise unfit from error
    read = [diagnosis for diagnosis in diagnoses if diagnosis.label is not None]
    labels = set(model.labels)
    shares = (share for diagnosis in read for share in (*diagnosis.probabilities.values(), diagnosis.affected or 0))
    foreign = any(d.label not in labels or d.probabilities.keys() != labels for d in read)
    if not diagnoses or foreign or not all(0 <= s <= 1 for s in shares):
        raise unfit
    return diagnoses


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 500)
