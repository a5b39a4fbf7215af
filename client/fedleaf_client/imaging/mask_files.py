"""`fedleaf segment`: a mask, an overlay and an affected share for each photo."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fedleaf_client.data.decoding.decode import FULL_SIZE, UnreadablePhotoError, decode
from fedleaf_client.data.labels import folders
from fedleaf_client.imaging import encoding, out_folder, overlays
from fedleaf_client.imaging.segmentation import Doubt, segment
from fedleaf_common.config.preprocessing import Segmenter
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

_AREAS_FILE = "areas.csv"
_COLUMNS = ("photo", "mask", "leaf_found", "affected_share", "doubt")
_OVERLAYS = "overlays"
_ALL_DETAIL = 10**6


@dataclass(frozen=True)
class Segmented:
    """One photo's result. `affected` is the lesions' share of the leaf's area, or None, and then `doubt` says why."""

    photo: str
    mask: str
    affected: float | None
    doubt: Doubt | None


def segment_all(
    paths: Iterable[Path], out: Path, segmenter: Segmenter, progress: Progress
) -> tuple[list[Segmented], list[FedleafError]]:
    """Write the masks, and return the results and the errors. A file that cannot be read costs only its own mask."""
    paths = list(paths)
    done = []
    photos = folders.expand(paths)
    out_folder.claim(out / _AREAS_FILE, _COLUMNS[:-1], paths)  # Those that every version's file starts with.
    unread: list[FedleafError] = []
    with progress.bar("Segmenting", len(photos)) as advance:
        for photo, stem in zip(photos, out_folder.distinct_stems(photos), strict=True):
            try:
                picture = decode(photo, _ALL_DETAIL)
            except UnreadablePhotoError as error:
                unread.append(error)
                continue
            found = _write_pictures(picture, segmenter, out, stem)
            del picture  # Or it would be held while the next is decoded.
            done.append(Segmented(folders.printable(photo), folders.printable(f"{stem}.png"), *found))
            advance()
    out_folder.write_index(out / _AREAS_FILE, [_COLUMNS, *map(_row, done)])
    return done, unread


def _write_pictures(
    picture: Image.Image, segmenter: Segmenter, out: Path, stem: str
) -> tuple[float | None, Doubt | None]:
    pixels = np.asarray(picture)
    found = segment(pixels, segmenter)
    mask = overlays.mask_of(found).resize(picture.info[FULL_SIZE], Image.Resampling.NEAREST)
    out_folder.write_picture(out / f"{stem}.png", encoding.png(mask))
    out_folder.write_picture(out / _OVERLAYS / f"{stem}.jpg", encoding.jpeg(overlays.overlay(pixels, found)))
    return found.affected, found.doubt


def _row(done: Segmented) -> list[str]:
    share = "" if done.affected is None else f"{done.affected:.4f}"
    return [done.photo, done.mask, str(done.doubt != "no_leaf").lower(), share, done.doubt or ""]
