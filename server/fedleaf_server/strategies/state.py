"""A strategy object's attributes as text and arrays, so that they can be compared, stored and put back.

Nothing is pickled: a checkpoint can hold numbers, text, arrays and containers of them, and never code.
"""

import hashlib
import json
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg, Strategy
from numpy.typing import NDArray

from fedleaf_common.describing import described, digest_if_long

_LAST_RUN = "_fedleaf_last_run"
_TEXTS = "attributes"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, ArrayRecord, MetricRecord, ConfigRecord)}

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class StrategyState:
    """The attributes of a strategy at one moment, each as JSON in which an array stands as its key in `arrays`.

    That key is the array's digest, so equal texts mean equal values.
    """

    texts: dict[str, str] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    @classmethod
    def of(cls, strategy: Strategy) -> Self:
        """Return a copy of all the attributes that can be stored."""
        state = cls()
        for path, value in _attributes(strategy):
            arrays: Arrays = {}
            try:
                state.texts[path] = json.dumps(_encode(value, arrays))
            except _UnstorableError:
                continue
            state.arrays.update(arrays)
        return state

    def put_into(self, strategy: Strategy, keep: Collection[str]) -> None:
        """Give the strategy these values, and delete its other storable attributes, except those to `keep`.

        An attribute that has its value already keeps its identity too.
        """
        present = StrategyState.of(strategy).texts
        owners = with_inner_strategies(strategy)
        for path in present.keys() | self.texts.keys():
            prefix, dot, name = path.rpartition(".")
            if path not in self.texts:
                if path not in keep:
                    delattr(owners[prefix + dot], name)
            elif present.get(path) != self.texts[path]:
                setattr(owners[prefix + dot], name, _decode(json.loads(self.texts[path]), self.arrays))

    def packed(self) -> Arrays:
        """Return the state as arrays alone, for a safetensors file."""
        return self.arrays | {_TEXTS: np.frombuffer(json.dumps(self.texts).encode(), np.uint8)}

    @classmethod
    def unpacked(cls, packed: Mapping[str, NDArray[Any]]) -> Self:
        """Return the state that `packed` gave."""
        return cls(json.loads(packed[_TEXTS].tobytes()), {key: packed[key] for key in packed if key != _TEXTS})


def as_given(strategy: Strategy) -> StrategyState:
    """Return the strategy as its caller set it up: what an earlier run changed in it counts as not changed."""
    now = StrategyState.of(strategy)
    before, after = vars(strategy).get(_LAST_RUN, (now, now.texts))
    texts = {}
    for path in now.texts | before.texts:
        source = before if now.texts.get(path) == after.get(path) else now
        if path in source.texts:
            texts[path] = source.texts[path]
    return StrategyState(texts, before.arrays | now.arrays)


def remember_run(strategy: Strategy, given: StrategyState) -> None:
    """Note in the object what it was before this run and what it is now, for `as_given`."""
    vars(strategy)[_LAST_RUN] = (given, StrategyState.of(strategy).texts)


def describe(strategy: Strategy) -> str:
    """Return a stable text of a strategy's class and settings, such as `FedTrimmedAvg(beta=0.2)`.

    It leaves out what is None, and the options that all of Flower's strategies share, which decide no result.
    """
    given = as_given(strategy)
    known = given.texts.keys() | StrategyState.of(strategy).texts.keys()
    shown = {path: _shown(text) for path, text in given.texts.items() if text != "null"}
    shown |= {path: described(value) for path, value in _attributes(strategy) if path not in known}
    shown |= {path[:-1]: type(inner).__name__ for path, inner in with_inner_strategies(strategy).items() if path}
    shared = {*vars(FedAvg()), "server_opt", "eta_l"}
    settings = [f"{path}={shown[path]}" for path in sorted(shown) if path.rpartition(".")[2] not in shared]
    return f"{type(strategy).__name__}({', '.join(settings)})"


def unstorable(strategy: Strategy) -> list[str]:
    """Return the attributes that may hold state and cannot be stored. Functions and paths hold none."""
    stored = StrategyState.of(strategy).texts
    return [
        path
        for path, value in _attributes(strategy)
        if path not in stored and not _is_function(value) and not isinstance(value, PurePath)
    ]


def with_inner_strategies(strategy: Strategy, prefix: str = "") -> dict[str, Strategy]:
    """Return a strategy and those that it wraps, each by the prefix of its attributes' paths, such as "inner."."""
    found = {prefix: strategy}
    for name, value in vars(strategy).items():
        if isinstance(value, Strategy):
            found |= with_inner_strategies(value, f"{prefix}{name}.")
    return found


class _UnstorableError(Exception):
    """A value is of no type that a checkpoint can hold."""


def _attributes(strategy: Strategy) -> Iterator[tuple[str, Any]]:
    for prefix, owner in with_inner_strategies(strategy).items():
        for name, value in vars(owner).items():
            if name != _LAST_RUN and not isinstance(value, Strategy):
                yield prefix + name, value


def _is_function(value: object) -> bool:
    return callable(value) and hasattr(value, "__name__")


def _shown(text: str) -> str:
    """A value for people to read, or its digest if it is long."""
    return digest_if_long(text) or repr(_decode(json.loads(text), {}))


def _encode(value: Any, arrays: Arrays) -> Any:
    """A value as JSON. All but the plainest are a pair of their kind and their content."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return ["scalar", [value.dtype.name, value.item()]]
    if kind is np.ndarray and value.dtype.kind in "biuf":
        key = hashlib.sha256(f"{value.dtype.name} {value.shape}".encode() + value.tobytes()).hexdigest()
        arrays[key] = value.copy()
        return ["ndarray", key]
    if kind is Array:
        return ["Array", _encode(value.numpy(), arrays)]
    if kind is random.Random:
        return ["Random", _encode(value.getstate(), arrays)]
    if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return ["Generator", _encode(value.bit_generator.state, arrays)]
    if kind in _SEQUENCES.values():
        items = [_encode(item, arrays) for item in value]
        return [kind.__name__, sorted(items, key=json.dumps) if kind is set else items]
    if kind in _MAPPINGS.values():
        return [kind.__name__, [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]]
    raise _UnstorableError


def _decode(encoded: Any, arrays: Arrays) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    if kind == "ndarray":
        return arrays[content].copy()
    if kind == "Array":
        return Array(_decode(content, arrays))
    if kind == "Random":
        python_rng = random.Random()
        python_rng.setstate(_decode(content, arrays))
        return python_rng
    if kind == "Generator":
        rng = np.random.default_rng()
        rng.bit_generator.state = _decode(content, arrays)
        return rng
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decode(item, arrays) for item in content)
    return _MAPPINGS[kind]({_decode(key, arrays): _decode(item, arrays) for key, item in content})
