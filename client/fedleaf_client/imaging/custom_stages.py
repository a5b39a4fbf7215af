"""Preprocessing stages from outside the package. A recipe or a model holds only a stage's name, never its code."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedleaf_common.arrays import Pixels
from fedleaf_common.config.preprocessing import Custom, Preparation
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError, mark_for_caller

StageFunction = Callable[[Pixels], Pixels]


@dataclass
class _Registration:
    """`token` is new each time, since nothing can tell whether a function still does what it did before."""

    function: StageFunction
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    repeatable: bool = False


_registrations: dict[str, _Registration] = {}


def register_stage(name: str, function: StageFunction) -> None:
    """Let this process use `function` wherever a recipe or a model has `stage = "custom"` with this `name`.

    The function takes one photo as a square RGB array of uint8, and returns an array of the same shape and type. The
    same pixels must always give the same result. Registering a name again replaces its function.
    """
    validate(Custom, {"name": name}, "register_stage")
    if not callable(function):
        raise FedleafError(f"The stage {name} must be a function, not {type(function).__name__}. Give one.")
    _registrations[name] = _Registration(function)


def cache_tokens(preparation: Preparation) -> list[str]:
    """For each custom stage, a text for cache keys, so that no function is given what another has computed."""
    return [_registration(stage.name).token for stage in preparation.stages if isinstance(stage, Custom)]


def apply_stage(name: str, pixels: Pixels) -> Pixels:
    """The result of a registered stage. Its first use runs it twice, to refuse a random one."""
    registration = _registration(name)
    result = _checked(name, registration.function, pixels)
    if not registration.repeatable and not np.array_equal(result, _checked(name, registration.function, pixels)):
        raise FedleafError(
            f"The stage {name} gave two results for one photo, so diagnosis could not repeat what training saw. "
            "Take the randomness out of it, and use the recipe's [augmentation] for random changes."
        )
    registration.repeatable = True
    return result


def _registration(name: str) -> _Registration:
    if name not in _registrations:
        raise FedleafError(
            f"The custom preprocessing stage {name} is not registered. Work from Python, and first call "
            f'fedleaf.register_stage("{name}", function) with the function that the recipe or model was made for.'
        )
    return _registrations[name]


def _checked(name: str, function: StageFunction, pixels: Pixels) -> Pixels:
    try:
        return _like(pixels, function(pixels.copy()), name)
    except Exception as error:
        mark_for_caller(error, f"In the preprocessing stage {name}.")
        raise


def _like(pixels: Pixels, result: object, name: str) -> Pixels:
    """A copy of a stage's result, which must have the type and shape of the `pixels` that it was given."""
    if not isinstance(result, np.ndarray):
        returned = type(result).__name__
    elif result.dtype != np.uint8 or result.shape != pixels.shape:
        returned = f"{result.dtype} of shape {result.shape}"
    else:
        return result.copy()
    raise FedleafError(
        f"The stage {name} returned {returned}. Make it return what it is given: "
        f"an RGB array of uint8, here of shape {pixels.shape}."
    )
