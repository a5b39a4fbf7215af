"""`fedleaf segment`: a mask, an overlay and an affected share for each photo."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedleaf_client.photos import folders
from fedleaf_client.photos.decode import UnreadablePhotoError, decode
from fedleaf_client.pictures import encoding, out_folder, overlays
from fedleaf_client.pictures.segmentation import segment
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.stages import Method

_AREAS_FILE = "areas.csv"
_COLUMNS = ("photo", "mask", "leaf_found", "affected_share")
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
    out_folder.claim(out / _AREAS_FILE, _COLUMNS, paths)
    unread: list[FedleafError] = []
    with progress.bar("Segmenting", len(photos)) as advance:
        for photo, stem in zip(photos, out_folder.distinct_stems(photos), strict=True):
            try:
                pixels = np.asarray(decode(photo, _FULL_SIZE))
            except UnreadablePhotoError as error:
                unread.append(error)
                continue
            found = segment(pixels, method)
            out_folder.write_picture(out / f"{stem}.png", encoding.png(overlays.mask_of(found)))
            out_folder.write_picture(out / _OVERLAYS / f"{stem}.jpg", encoding.jpeg(overlays.overlay(pixels, found)))
            done.append(Segmented(folders.printable(photo), folders.printable(f"{stem}.png"), found.affected))
            advance()
    out_folder.write_index(out / _AREAS_FILE, [_COLUMNS, *map(_row, done)])
    return done, unread


def _row(done: Segmented) -> list[str]:
    found = done.affected is not None
    return [done.photo, done.mask, str(found).lower(), f"{done.affected:.4f}" if found else ""]
