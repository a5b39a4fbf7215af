"""Reading what users write, and naming their first mistake."""

import difflib
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage.files import Record

R = TypeVar("R", bound=Record)

_MAX_DIGITS = sys.int_info.default_max_str_digits
"""Python neither reads nor writes a longer decimal number."""


def read_toml(kind: type[R], path: Path) -> R:
    """Read a file that a user wrote. Keys and choices may differ in letter case, and have `-` or a space for `_`."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedleafError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise FedleafError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise FedleafError(
            f'{path} is not valid TOML: {error}. Write one key = value a line, with text in "straight quotes".'
        ) from error
    except ValueError as error:
        raise _too_long(path) from error
    except RecursionError as error:
        raise FedleafError(f"{path} has brackets nested too deeply. Write one key = value a line.") from error
    return validate(kind, _respelled(kind, data, path), str(path))


def validate(kind: type[R], data: object, source: str) -> R:
    """The record that `data` describes, or else an error that names `source` and the first mistake."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        place = f"{source}: {where}" if where else source
        raise FedleafError(f"{place}: {problem}. Correct it and run again.") from error


def _respelled(annotation: Any, data: Any, path: Path, key: str = "") -> Any:
    """The data of one `key`, with keys and choices spelled as `annotation` spells them.

    A validator on the records would be shorter, but would also loosen what is read from a server or a stored file.
    """
    types = list(_types_in(annotation))
    records = [kind for kind in types if isinstance(kind, type) and issubclass(kind, BaseModel)]
    match data:
        case list():
            return [_respelled(annotation, item, path, key) for item in data]
        case dict() if records:
            record = records[0] if len(records) == 1 else _stage(records, data, path, key)
            return _respelled_table(record, data, path)
        case str():
            choices = (choice for kind in types if get_origin(kind) is Literal for choice in get_args(kind))
            return next((choice for choice in choices if _spelling(choice) == _spelling(data)), data)
        case int() if abs(data) >= 10**_MAX_DIGITS:
            raise _too_long(path)
        case _:
            return data


def _respelled_table(record: type[BaseModel], table: dict[str, Any], path: Path) -> dict[str, Any]:
    result = {}
    for written, value in table.items():
        key = _spelling(written)
        if key not in record.model_fields:
            raise FedleafError(f"{path}: unknown key {written}.{_choices(key, list(record.model_fields))}")
        if key in result:
            raise FedleafError(f"{path}: the key {key} is given twice. Keep one.")
        result[key] = _respelled(record.model_fields[key].annotation, value, path, key)
    return result


def _too_long(path: Path) -> FedleafError:
    return FedleafError(f"{path} holds a number of over {_MAX_DIGITS} digits. Give a smaller one.")


def _stage(tables: list[type[BaseModel]], data: dict[str, Any], path: Path, key: str) -> type[BaseModel]:
    """The one of several tables that the key `stage` names."""
    stages = {table.model_fields["stage"].default: table for table in tables}
    named = next((_spelling(str(value)) for written, value in data.items() if _spelling(written) == "stage"), None)
    if named not in stages:
        problem = f"unknown stage {named}" if named else "a table has no stage"
        raise FedleafError(f"{path}: {key}.stage: {problem}.{_choices(named or '', list(stages))}")
    return stages[named]


def _types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types_in(argument)


def _spelling(text: str) -> str:
    return text.strip().casefold().replace("-", "_").replace(" ", "_")


def _choices(written: str, valid: list[str]) -> str:
    close = difflib.get_close_matches(written, valid, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"{hint} Valid here: {', '.join(valid)}."
