"""A folder of pictures made from photos, with a CSV that lists them. It can never take the place of a photo."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fedleaf_client.data.labels import folders
from fedleaf_client.imaging.encoding import MARK
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files, output_paths, sheets


def claim(index: Path, columns: Sequence[str], sources: Iterable[Path]) -> None:
    """Start the `index` that marks its folder as ours, unless the folder holds other pictures or the `sources`."""
    out = index.parent
    for source in sources:
        if output_paths.is_inside(out, source) or output_paths.is_inside(source, out):
            raise FedleafError(f"{out} and {source} lie in one another. Give a folder apart from the photos.")
    header = ",".join(columns).encode("utf-8-sig")
    output_paths.require_own_file(index, header, "list that fedleaf made", "Give another folder.")
    if index.exists():
        return
    if out.is_dir() and folders.scan(out).count:
        raise FedleafError(f"{out} holds pictures that fedleaf did not make. Give another folder.")
    files.write_atomically(index, header)


def write_picture(path: Path, data: bytes) -> None:
    """Write a picture over nothing but an earlier one of ours: a photo may have been put in the folder since."""
    remedy = "Since fedleaf did not make it, move it away or give another folder."
    output_paths.require_own_file(path, MARK.encode(), "earlier result", remedy)
    files.write_atomically(path, data)


def write_index(index: Path, rows: Iterable[Sequence[str]]) -> None:
    """Write the folder's list, with the byte-order mark that Excel needs."""
    files.write_atomically(index, sheets.csv_text(rows).encode("utf-8-sig"))


def distinct_stems(photos: Sequence[Path]) -> list[str]:
    """A file stem for each photo. Photos of one name get -2, -3 and so on, but never another photo's name."""
    original = {photo.stem.casefold() for photo in photos}
    given: set[str] = set()
    stems = []
    for photo in photos:
        stem = photo.stem
        number = 1
        while stem.casefold() in given or (number > 1 and stem.casefold() in original):
            number += 1
            stem = f"{photo.stem}-{number}"
        given.add(stem.casefold())
        stems.append(stem)
    return stems
