"""The page's routes. A photo lives in memory for one request, and no request is logged."""

import dataclasses
from pathlib import Path

import anyio
from pydantic import TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from fedleaf_client.data.decoding.decode import UnreadablePhotoError
from fedleaf_client.diagnosis import wording
from fedleaf_client.diagnosis.answers import Diagnosis
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.diagnosis.web.guards import body_of, guarded_app
from fedleaf_client.diagnosis.web.local_words import LocalWords
from fedleaf_client.diagnosis.web.page_files import MAX_BYTES, model_id, page_files
from fedleaf_client.imaging.encoding import inline

_PICTURE_SIDE = 640
_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "json": "application/json",
    "png": "image/png",
}
_DIAGNOSES = TypeAdapter(list[Diagnosis])


def web_app(model: Model, words: LocalWords, host: str) -> Starlette:
    """The page and its endpoints for one model, which runs here and not in the browser.

    `host` is the one name, beside localhost and bare addresses, by which the page may be reached.
    """
    one_at_a_time = anyio.CapacityLimiter(1)
    files = page_files(model, words)
    served_id = model_id(model)

    async def page(request: Request) -> Response:
        path = request.url.path.removeprefix("/") or "index.html"
        return Response(files[path], media_type=_TYPES[path.rpartition(".")[2]])

    async def describe(request: Request) -> Response:
        known = model.metadata.model_dump(mode="json", include={"crops", "tested", "sure_from"})
        classes = {"classes": model.labels, "unverified": model.unverified}
        return JSONResponse(classes | known | {"warnings": wording.warnings(model.metadata)})

    async def diagnose(request: Request) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the photo itself as the body, as curl --data-binary @leaf.jpg does.")
        if request.query_params.get("model", served_id) != served_id:
            raise HTTPException(409, "Another model is served now. Reload the page.")
        name = request.query_params.get("name", "photo")
        content = await body_of(request, MAX_BYTES)
        return await anyio.to_thread.run_sync(_diagnosed, model, name, content, limiter=one_at_a_time)

    async def combine(request: Request) -> Response:
        diagnoses = await _diagnoses(request, model)
        return JSONResponse(dataclasses.asdict(model.combine(request.query_params.get("name", "plant"), diagnoses)))

    async def csv(request: Request) -> Response:
        text = wording.csv_text(await _diagnoses(request, model), model.labels)
        return Response(text.encode("utf-8-sig"), media_type="text/csv")

    posts = {"/api/diagnose": diagnose, "/api/combine": combine, "/api/csv": csv}
    gets = {f"/{path}": page for path in ("", *files)} | {"/api/model": describe}
    return guarded_app(gets, posts, host)


def _diagnosed(model: Model, name: str, content: bytes) -> Response:
    try:
        reading = model.read(Path(), content)
    except UnreadablePhotoError as error:
        return JSONResponse(dataclasses.asdict(Diagnosis(name, error=error.reason)), 422)
    heat = None if reading.heat is None else inline(model.overlay(reading), _PICTURE_SIDE)
    pictures = {"picture": inline(reading.picture, _PICTURE_SIDE), "heat_map": heat}
    return JSONResponse(dataclasses.asdict(model.diagnosis(name, reading)) | pictures)


async def _diagnoses(request: Request, model: Model) -> list[Diagnosis]:
    unfit = HTTPException(400, "Send a JSON list of this model's answers from /api/diagnose.")
    try:
        diagnoses = _DIAGNOSES.validate_json(await body_of(request, MAX_BYTES))
    except ValidationError as error:
        raise unfit from error
    read = [diagnosis for diagnosis in diagnoses if diagnosis.label is not None]
    labels = set(model.labels)
    shares = (share for diagnosis in read for share in (*diagnosis.probabilities.values(), diagnosis.affected or 0))
    foreign = any(d.label not in labels or d.probabilities.keys() != labels for d in read)
    if not diagnoses or foreign or not all(0 <= s <= 1 for s in shares):
        raise unfit
    return diagnoses
