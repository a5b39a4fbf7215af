"""Checking what a Python program passes to the API, so that a mistake is named before any work."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from fedleaf_common.config.settings import Settings, load_settings
from fedleaf_common.errors import FedleafError

T = TypeVar("T")


def path(value: object, name: str) -> Path:
    """The path that the argument `name` gives."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise FedleafError(f"{name} is {value!r}. Give a path, as a str or a Path.")
    return Path(value).expanduser()


def photo_folders(photos: object) -> list[Path]:
    """The labs' folders. One that is not in a list stands for a list of one."""
    if isinstance(photos, str) or not isinstance(photos, Iterable):
        return [path(photos, "photos")]
    folders = [path(folder, "An item of photos") for folder in photos]
    if not folders:
        raise FedleafError("photos is empty. Give a list with a folder for each lab.")
    return folders


def instance(value: object, kind: type[T], name: str, wanted: str) -> T | None:
    """The argument `name`, which must be None or of this `kind`. `wanted` tells the user what to give."""
    if value is None or isinstance(value, kind):
        return value
    if isinstance(value, type) and issubclass(value, kind):
        raise FedleafError(f"{name} is the class {value.__name__}. Give an object of it: {value.__name__}().")
    raise FedleafError(f"{name} cannot be of type {type(value).__name__}. Give {wanted}.")


def settings(config: object, given: Mapping[str, object]) -> Settings:
    """The settings of the `config` file, if any, and over them each `given` one that is not None."""
    valid = list(Settings.model_fields)
    for key in given:
        if key not in valid:
            close = difflib.get_close_matches(key, valid, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(valid)}."
            raise FedleafError(f"There is no setting {key}. {hint}")
    options = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
    if options.get("weights") is not None:
        options["weights"] = path(options["weights"], "weights")
    return load_settings(None if config is None else path(config, "config"), **options)
