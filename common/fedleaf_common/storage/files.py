"""Stored files: writes that survive a power cut, and records that carry a format version and a checksum."""

import errno
import hashlib
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import safetensors.numpy
import tenacity
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedleaf_common.errors import FedleafError

_LOCK_FILE = ".lock"
_RESERVE_BYTES = 10**9
_RUN_FILE = "run.json"
_RECORD = "fedleaf"
_CHECKSUM = "crc32"
_PATIENCE_S = 30


class Record(BaseModel):
    """Immutable data that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
    )

    @property
    def digest(self) -> str:
        """The SHA-256 of the record's JSON. A new field changes it."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


Migration = Callable[[dict[str, Any]], dict[str, Any]]


class Stored(Record):
    """The top level of a stored file. A subclass raises the default of `format` when its layout changes.

    `migrations[n]` turns the JSON of format n into that of format n + 1. A step that only adds fields with defaults
    needs none.
    """

    migrations: ClassVar[Mapping[int, Migration]] = {}

    format: int = 1


class Checksummed(Stored):
    """A stored record in which a changed digit would go unnoticed, so that its JSON carries a checksum."""


S = TypeVar("S", bound=Stored)
T = TypeVar("T")


def write_atomically(path: Path, *parts: bytes, secret: bool = False) -> None:
    """Replace `path` so that a crash or a power cut leaves the old content or the new, and the new once this returns.

    The content is the `parts` end to end. Only its owner can read a `secret`.
    """
    make_folder(path.parent)
    partial = partial_path(path)
    _patiently(lambda: partial.unlink(missing_ok=True))
    mode = 0o600 if secret else 0o666
    with _patiently(lambda: open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode))) as file:
        file.writelines(parts)
        file.flush()
        _sync(file.fileno())
    replace(partial, path)


def partial_path(path: Path) -> Path:
    """Where the next content of `path` waits until it is whole."""
    return path.with_name(f".{path.name}.partial")


def read(path: Path) -> bytes:
    """The content of a file that a scanner or another fedleaf may be holding."""
    return _patiently(path.read_bytes)


def replace(whole: Path, path: Path) -> None:
    """Rename a finished file over another in its folder, for good."""
    _patiently(lambda: whole.replace(path))
    if sys.platform == "win32":  # It cannot sync a folder, but flushing a file commits its name too.
        with _patiently(lambda: path.open("r+b")) as file:
            _sync(file.fileno())
    _sync_folder(path.parent)


def remove(path: Path) -> None:
    """Delete a file for good, if it is there."""
    with suppress(FileNotFoundError):
        _patiently(path.unlink)
        _sync_folder(path.parent)


def make_folder(folder: Path) -> None:
    """Create a folder and those above it, so that a power cut cannot take them back with all that they hold."""
    for missing in reversed([place for place in (folder, *folder.parents) if not place.is_dir()]):
        missing.mkdir(exist_ok=True)
        _sync_folder(missing.parent)


def parse(kind: type[S], text: str | bytes, source: Path, remedy: str | None = None) -> S:
    """Read a stored record, telling a newer format from a damaged file."""
    try:
        data = json.loads(text)
        if _CHECKSUM in data and data.pop(_CHECKSUM) != _checksum_of_json(data):
            raise _damaged(source, remedy)
        current = kind.model_fields["format"].default
        if data["format"] > current:
            raise FedleafError(f"{source} was written by a newer fedleaf. Upgrade fedleaf to open it.")
        for step in sorted(kind.migrations):
            if step >= data["format"]:
                data = kind.migrations[step](data)
        return kind.model_validate(data | {"format": current})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(source, remedy) from error


def to_json(record: Stored) -> str:
    """The text that `parse` reads."""
    text = record.model_dump_json(indent=1)
    if not isinstance(record, Checksummed):
        return text
    data = json.loads(text)
    return json.dumps(data | {_CHECKSUM: _checksum_of_json(data)}, indent=1, ensure_ascii=False)


def save(path: Path, record: Stored, *, secret: bool = False) -> None:
    """Store a record as JSON. Only its owner can read a `secret`."""
    write_atomically(path, to_json(record).encode(), secret=secret)


def load(kind: type[S], path: Path) -> S:
    """Read a stored record of this or an earlier format."""
    return parse(kind, read(path), path)


def save_with_arrays(path: Path, record: Stored, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Store a record and its arrays in one safetensors file, so that they always change together.

    One more array holds the checksums: of the record with the arrays' names, then of each array in order of name.
    A second metadata key would do, but safetensors writes those in no fixed order.
    """
    text = record.model_dump_json()
    names = sorted(arrays)
    packed = {name: np.asarray(arrays[name], order="C") for name in names}
    checksums = np.array([_checksum_of_json([text, names]), *map(_checksum_of_array, packed.values())], np.int64)
    write_atomically(path, safetensors.numpy.save(packed | {_CHECKSUM: checksums}, {_RECORD: text}))


def load_with_arrays(kind: type[S], path: Path, only: Iterable[str] = ()) -> tuple[S, dict[str, NDArray[Any]]]:
    """The record and its arrays, or `only` some. All that is returned matches its checksum, if the file has any."""
    try:
        # Python opens it first, since the errors of safetensors do not tell a held file from a missing one.
        with _patiently(lambda: path.open("rb")), safetensors.safe_open(path, "numpy") as file:
            text = file.metadata()[_RECORD]
            stored = set(file.keys())
            names = sorted(stored - {_CHECKSUM})
            arrays = {name: file.get_tensor(name) for name in only or names}
            if _CHECKSUM in stored and not _matches(file.get_tensor(_CHECKSUM).tolist(), text, names, arrays):
                raise _damaged(path)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(path) from error
    return parse(kind, text, path), arrays


def spare_bytes(folder: Path) -> int:
    """What a cache may still take of a disk, which keeps room for checkpoints and models. Negative if it is short."""
    return shutil.disk_usage(folder).free - _RESERVE_BYTES


def make_private(folder: Path) -> None:
    """Create a folder if need be, and close it to other users where the file system and its owner allow."""
    make_folder(folder)
    with suppress(PermissionError):
        folder.chmod(0o700)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a folder against every other fedleaf process."""
    make_folder(folder)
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


def _patiently(action: Callable[[], T]) -> T:
    """Windows refuses a file while a virus scanner, OneDrive or another fedleaf has it open. That passes."""
    if sys.platform != "win32":
        return action()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(PermissionError),
        wait=tenacity.wait_exponential(multiplier=0.01, max=0.5),
        stop=tenacity.stop_after_delay(_PATIENCE_S),
        reraise=True,
    )
    return retrying(action)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # Its fsync leaves the data in the drive's own cache.
        import fcntl

        with suppress(OSError):  # Network drives know only fsync.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    """Commit the names in a folder, wherever the system and the folder's permissions allow it."""
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise


def _checksum_of_json(data: object) -> int:
    return zlib.crc32(json.dumps(data).encode())


def _checksum_of_array(array: NDArray[Any]) -> int:
    return zlib.crc32(array.data, zlib.crc32(f"{array.dtype.name} {array.shape}".encode()))


def _matches(checksums: list[int], text: str, names: list[str], arrays: Mapping[str, NDArray[Any]]) -> bool:
    of_record, *of_arrays = checksums
    expected = dict(zip(names, of_arrays, strict=True))
    return of_record == _checksum_of_json([text, names]) and all(
        expected[name] == _checksum_of_array(array) for name, array in arrays.items()
    )


def _damaged(path: Path, remedy: str | None = None) -> FedleafError:
    return FedleafError(f"{path} is damaged or was not written by fedleaf. {remedy or _remedy(path)}")


def _remedy(path: Path) -> str:
    """Simulations, servers and labs all keep a run in a folder of its own, and begin it again if that is gone."""
    run = next((folder for folder in path.parents[:3] if (folder / _RUN_FILE).is_file()), None)
    if run is None:
        return "Restore it from a copy, or start afresh."
    return (
        f"Restore it from a copy, or move the folder {run} away and repeat the command that began that run "
        "(on a server, with another --seed)."
    )
