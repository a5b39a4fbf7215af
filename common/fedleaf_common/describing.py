"""The settings of a user's hook or strategy as stable text, by which a resumed run knows that they are the same."""

import dataclasses
import hashlib
from collections.abc import Mapping, Set
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np

_LONGEST = 60


def described(value: Any) -> str:
    """Return a value as text, or a digest of that text if it is long. Of an unknown kind of object, only its class."""
    text = _text(value)
    return digest_if_long(text) or text


def digest_if_long(text: str) -> str | None:
    """Return the digest that stands for a text which is too long to show, or None if it is short."""
    return _digest(text.encode()) if len(text) > _LONGEST else None


def _text(value: Any) -> str:
    match value:
        case None | int() | float() | str() | bytes() | Enum() | PurePath() | range():
            return repr(value)
        case list() | tuple():
            return f"[{', '.join(map(_text, value))}]"
        case Set():
            return f"{{{', '.join(sorted(map(_text, value)))}}}"
        case Mapping():
            return f"{{{', '.join(sorted(f'{_text(key)}: {_text(item)}' for key, item in value.items()))}}}"
        case CodeType():
            return _digest(value.co_code + _text([value.co_consts, value.co_names]).encode())
        case FunctionType(__name__="<lambda>"):
            captured = [cell.cell_contents for cell in value.__closure__ or () if cell.cell_contents is not value]
            return f"lambda {_digest(_text([value.__code__, value.__defaults__, captured]).encode())}"
        case _ if callable(value) and hasattr(value, "__name__"):
            return str(value.__name__)
        case _ if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return f"{type(value).__name__}{_text(fields)}"
        case _ if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays, wherever they are kept.
            return _text(value.tolist()) if np.ndim(value) == 0 else _digest(repr(value.tolist()).encode())
    return type(value).__name__


def _digest(data: bytes) -> str:
    return f"#{hashlib.sha256(data).hexdigest()[:12]}"
