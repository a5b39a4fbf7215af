"""The review page's routes. Photos go by ids, so a request can name no other file."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import anyio
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from fedleaf_client.data.dataset import Photo
from fedleaf_client.diagnosis.web.guards import Endpoint, body_of, guarded_app
from fedleaf_client.imaging.encoding import jpeg
from fedleaf_client.review import cards
from fedleaf_client.review.decision_book import DecidedElsewhereError, Standing
from fedleaf_client.review.session import Review
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage.files import Record

HOST = "127.0.0.1"

R = TypeVar("R", bound=Record)

_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_SIDES = {"small": 360, "large": 1600}
_MAX_BODY_BYTES = 5 * 10**6
_DECODERS = 2


class _Asked(Record):
    """A request for the next cards of a queue."""

    queue: cards.Queue
    passed: frozenset[str] = frozenset()


class _Decided(Record):
    """A request to change a photo's standing from the one that was `seen`."""

    id: str
    wanted: Standing
    seen: Standing


def web_app(review: Review) -> Starlette:
    """The page and its endpoints for one review."""
    photos = {cards.id_of(photo): photo for photo in review.collection.photos}
    one_at_a_time = anyio.CapacityLimiter(1)
    decoders = anyio.CapacityLimiter(_DECODERS)
    encoded = lru_cache(256)(_encoded)

    def photo_of(name: str) -> Photo:
        if name not in photos:
            raise HTTPException(404, "That photo is not under review now. Reload the page.")
        return photos[name]

    def posted(kind: type[R], answer: Callable[[R], Response]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            try:
                asked = kind.model_validate_json(await body_of(request, _MAX_BODY_BYTES))
            except ValidationError as error:
                raise HTTPException(400, "That is no request of the review page. Reload it.") from error
            return await anyio.to_thread.run_sync(answer, asked, limiter=one_at_a_time)

        return endpoint

    async def picture(request: Request) -> Response:
        photo = photo_of(request.query_params.get("id", ""))
        side = _SIDES.get(request.query_params.get("size", ""), _SIDES["small"])
        return Response(await anyio.to_thread.run_sync(encoded, photo, side, limiter=decoders), media_type="image/jpeg")

    gets = {f"/{path.name}": _file(path) for path in _PAGE.iterdir() if path.suffix in _TYPES}
    posts = {
        "/api/cards": posted(_Asked, partial(_next_cards, review)),
        "/api/decide": posted(_Decided, lambda asked: _decide(review, photo_of(asked.id), asked)),
    }
    return guarded_app(gets | {"/": gets["/index.html"], "/photo": picture}, posts, HOST)


def _file(path: Path) -> Endpoint:
    content = path.read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, media_type=_TYPES[path.suffix])

    return endpoint


def _encoded(photo: Photo, side: int) -> bytes:
    picture = photo.open(side).copy()
    picture.thumbnail((side, side))
    return jpeg(picture)


def _next_cards(review: Review, asked: _Asked) -> Response:
    try:
        review.rank_again()
    except OSError as error:
        raise _unreachable(review, error) from error
    found = [card.model_dump() for card in cards.next_cards(review, asked.queue, asked.passed)]
    return JSONResponse({"cards": found, "overview": cards.overview(review).model_dump()})


def _decide(review: Review, photo: Photo, asked: _Decided) -> Response:
    conflict = None
    try:
        review.book.record(photo, asked.wanted, asked.seen)
    except DecidedElsewhereError as error:
        conflict = str(error)
    except OSError as error:
        raise _unreachable(review, error) from error
    state = {"standing": review.book.standing(photo), "overview": cards.overview(review).model_dump()}
    return JSONResponse(state | {"error": conflict}, 409) if conflict else JSONResponse(state)


def _unreachable(review: Review, error: OSError) -> FedleafError:
    return FedleafError(
        f"{error.strerror}: {review.book.file}. Close it in any spreadsheet, check the free disk space, and try again."
    )
