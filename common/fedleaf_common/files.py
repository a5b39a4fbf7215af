"""Stored files: atomic writes, and records that carry a format version."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedleaf_common.errors import FedleafError


class Record(BaseModel):
    """Immutable data that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Stored(Record):
    """The top level of a stored file. A subclass raises the default of `format` when its layout changes."""

    format: int = 1


S = TypeVar("S", bound=Stored)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` so that a crash leaves either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def partial_path(path: Path) -> Path:
    """Where the next content of `path` waits until it is whole."""
    return path.with_name(f".{path.name}.partial")


def parse(kind: type[S], text: str | bytes, source: Path) -> S:
    """Read a stored record, telling a newer format from a damaged file."""
    try:
        data = json.loads(text)
        if data["format"] > kind.model_fields["format"].default:
            raise FedleafError(f"{source} was written by a newer fedleaf. Upgrade fedleaf to open it.")
        return kind.model_validate(data)
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(source) from error


def save(path: Path, record: Stored) -> None:
    write_atomically(path, record.model_dump_json(indent=1).encode())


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


def _damaged(path: Path) -> FedleafError:
    return FedleafError(f"{path} is damaged or was not written by fedleaf. Restore it from a copy, or start afresh.")
