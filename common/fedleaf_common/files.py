"""Stored files: atomic writes, and records that carry a format version."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import safetensors.numpy
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedleaf_common.errors import FedleafError

_LOCK_FILE = ".lock"
_RESERVE_BYTES = 10**9
_RESTORE = "Restore it from a copy, or start afresh."


class Record(BaseModel):
    """Immutable data that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
    )

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class Stored(Record):
    """The top level of a stored file. A subclass raises the default of `format` when its layout changes.

    It must then still open the earlier layouts, through defaults or a validator that runs before its fields'.
    """

    format: int = 1


S = TypeVar("S", bound=Stored)


def write_atomically(path: Path, data: bytes, *, secret: bool = False) -> None:
    """Replace `path` so that a crash leaves either the old content or the new. Only its owner can read a `secret`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if secret else 0o666)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def partial_path(path: Path) -> Path:
    """Where the next content of `path` waits until it is whole."""
    return path.with_name(f".{path.name}.partial")


def parse(kind: type[S], text: str | bytes, source: Path, remedy: str = _RESTORE) -> S:
    """Read a stored record, telling a newer format from a damaged file."""
    try:
        data = json.loads(text)
        current = kind.model_fields["format"].default
        if data["format"] > current:
            raise FedleafError(f"{source} was written by a newer fedleaf. Upgrade fedleaf to open it.")
        return kind.model_validate(data | {"format": current})
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(source, remedy) from error


def save(path: Path, record: Stored, *, secret: bool = False) -> None:
    write_atomically(path, record.model_dump_json(indent=1).encode(), secret=secret)


def load(kind: type[S], path: Path) -> S:
    return parse(kind, path.read_bytes(), path)


def save_with_arrays(path: Path, record: Stored, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Store a record and its arrays in one safetensors file, so that they always change together."""
    write_atomically(path, safetensors.numpy.save(dict(arrays), {"fedleaf": record.model_dump_json()}))


def load_with_arrays(kind: type[S], path: Path, only: Iterable[str] = ()) -> tuple[S, dict[str, NDArray[Any]]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            record = parse(kind, file.metadata()["fedleaf"], path)
            return record, {name: file.get_tensor(name) for name in only or file.keys()}
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise _damaged(path) from error


def spare_bytes(folder: Path) -> int:
    """What a cache may still take of a disk, which must keep room for checkpoints and models. Below zero, it owes."""
    return shutil.disk_usage(folder).free - _RESERVE_BYTES


def make_private(folder: Path) -> None:
    """Create a folder if need be, and close it to other users where the file system and its owner allow."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):
        folder.chmod(0o700)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a folder against every other fedleaf process."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK_FILE).acquire(blocking=False)
    except Timeout as error:
        raise FedleafError(f"Another fedleaf is working in {folder}. Wait for it, or stop it.") from error
    with lock:
        yield


def occupied(folder: Path, first_file: Path) -> bool:
    """Whether `folder` holds things that are not ours. `first_file` is the first that fedleaf writes there."""
    harmless = {folder / _LOCK_FILE, partial_path(first_file), folder / ".DS_Store", folder / "lost+found"}
    return not first_file.is_file() and (folder.is_file() or (folder.is_dir() and bool({*folder.iterdir()} - harmless)))


def _damaged(path: Path, remedy: str = _RESTORE) -> FedleafError:
    return FedleafError(f"{path} is damaged or was not written by fedleaf. {remedy}")
