"""`fedleaf segment`: a mask, an overlay and an affected share for each photo."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fedleaf_client.photos import folders
from fedleaf_client.photos.decode import UnreadablePhotoError, decode
from fedleaf_client.pictures import overlays
from fedleaf_client.pictures.segmentation import segment
from fedleaf_common import files
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.stages import Method

AREAS_FILE = "areas.csv"
AREAS_COLUMNS = ("photo", "mask", "leaf_found", "affected_share")
_OVERLAYS = "overlays"
_FULL_SIZE = 10**6


@dataclass(frozen=True)
class Segmented:
    """`affected` is the lesions' share of the leaf's area, or None if no leaf was found."""

    photo: str
    mask: str
    affected: float | None


def segment_all(
    paths: Iterable[Path], out: Path, method: Method, progress: Progress
) -> tuple[list[Segmented], list[FedleafError]]:
    """A file that cannot be read costs only its own mask."""
    paths, done = list(paths), []
    photos = folders.expand(paths)
    _claim(out, paths)
    unread: list[FedleafError] = []
    with progress.bar("Segmenting", len(photos)) as advance:
        for photo, stem in zip(photos, _distinct_stems(photos), strict=True):
            try:
                pixels = np.asarray(decode(photo, _FULL_SIZE))
            except UnreadablePhotoError as error:
                unread.append(error)
                continue
            found = segment(pixels, method)
            _save(overlays.mask_of(found), out / f"{stem}.png", "PNG")
            _save(overlays.overlay(pixels, found), out / _OVERLAYS / f"{stem}.jpg", "JPEG")
            done.append(Segmented(folders.printable(photo), folders.printable(f"{stem}.png"), found.affected))
            advance()
    return done, unread


def _claim(out: Path, paths: Iterable[Path]) -> None:
    """A mask has its photo's name, so it must never be written where photos are."""
    for path in paths:
        if out.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(out.resolve()):
            raise FedleafError(f"{out} and {path} lie in one another. Give an --out apart from the photos.")
    areas, header = out / AREAS_FILE, ",".join(AREAS_COLUMNS).encode("utf-8-sig")
    if not (areas.is_file() and areas.read_bytes().startswith(header)):
        if areas.exists() or (out.is_dir() and next(iter(folders.photos_in(out)), None)):
            raise FedleafError(
                f"{out} holds pictures or an {AREAS_FILE} that fedleaf did not make. Give another --out."
            )
        files.write_atomically(areas, header)


def _distinct_stems(photos: Iterable[Path]) -> list[str]:
    """Photos of one name get -2, -3 and so on, in a way that takes no other photo's name."""
    photos = list(photos)
    stems, given, own = [], set(), {photo.stem.casefold() for photo in photos}
    for photo in photos:
        stem, number = photo.stem, 1
        while stem.casefold() in given or (number > 1 and stem.casefold() in own):
            number += 1
            stem = f"{photo.stem}-{number}"
        given.add(stem.casefold())
        stems.append(stem)
    return stems


def _save(picture: Image.Image, path: Path, kind: str) -> None:
    data = io.BytesIO()
    picture.save(data, kind, **({"quality": 90} if kind == "JPEG" else {"bits": 8}))
    files.write_atomically(path, data.getvalue())
