"""The guard on every output: it never lies among the photos, and never replaces what fedleaf did not write."""

from collections.abc import Iterable
from pathlib import Path

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

_MARK_WITHIN_BYTES = 2048


def is_inside(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies below it, once links are followed."""
    return path.resolve().is_relative_to(folder.resolve())


def require_outside(out: Path, photo_folders: Iterable[Path], option: str = "--out") -> None:
    """Refuse an output that lies inside a photo folder. `option` is the one with which the user chose it."""
    for folder in photo_folders:
        if is_inside(out, folder):
            raise FedleafError(f"{out} lies inside the photo folder {folder}. Give another {option}, outside it.")


def require_own_file(path: Path, mark: bytes, kind: str, remedy: str) -> None:
    """Refuse to replace anything but an earlier file of this `kind`, which has `mark` near its start."""
    if path.exists() and not _is_marked(path, mark):
        raise FedleafError(f"{path} already exists, and is no {kind}. {remedy}")


def require_own_folder(first_file: Path, kind: str, remedy: str) -> None:
    """Refuse a folder that holds things, but not `first_file`: the first that fedleaf writes in one of this `kind`."""
    folder = first_file.parent
    if files.occupied(folder, first_file):
        raise FedleafError(f"{folder} already holds something that is no {kind}. {remedy}")


def _is_marked(path: Path, mark: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(_MARK_WITHIN_BYTES)
