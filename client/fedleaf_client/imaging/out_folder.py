"""A folder of pictures made from photos, with a CSV that lists them. It can never take the place of a photo."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fedleaf_client.data.labels import folders
from fedleaf_client.imaging.encoding import MARK
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files, sheets


def claim(index: Path, columns: Sequence[str], sources: Iterable[Path]) -> None:
    """Start the `index` that marks its folder as ours, unless the folder holds other pictures or the `sources`."""
    out, header = index.parent, ",".join(columns).encode("utf-8-sig")
    for path in sources:
        if out.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(out.resolve()):
            raise FedleafError(f"{out} and {path} lie in one another. Give a folder apart from the photos.")
    if not (index.is_file() and index.read_bytes().startswith(header)):
        if index.exists() or (out.is_dir() and folders.scan(out).count):
            raise FedleafError(
                f"{out} holds pictures, or a file {index.name}, that fedleaf did not make. Give another."
            )
        files.write_atomically(index, header)


def write_picture(path: Path, data: bytes) -> None:
    """Over nothing but an earlier one of ours: a photo may have been put in the folder since."""
    if path.exists() and MARK.encode() not in path.read_bytes()[:2048]:
        raise FedleafError(f"{path} is a picture that fedleaf did not make. Move it away, or give another folder.")
    files.write_atomically(path, data)


def write_index(index: Path, rows: Iterable[Sequence[str]]) -> None:
    files.write_atomically(index, sheets.csv_text(rows).encode("utf-8-sig"))


def distinct_stems(photos: Sequence[Path]) -> list[str]:
    """Photos of one name get -2, -3 and so on, in a way that takes no other photo's name."""
    stems, given, own = [], set(), {photo.stem.casefold() for photo in photos}
    for photo in photos:
        stem, number = photo.stem, 1
        while stem.casefold() in given or (number > 1 and stem.casefold() in own):
            number += 1
            stem = f"{photo.stem}-{number}"
        given.add(stem.casefold())
        stems.append(stem)
    return stems
