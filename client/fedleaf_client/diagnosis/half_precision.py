"""A model with its weights stored in 16 bits, which are widened again as it loads."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from PIL import Image

from fedleaf_client.diagnosis import model_file
from fedleaf_client.diagnosis.model import Model, Reading
from fedleaf_common.progress import Progress

_MIN_WEIGHTS = 20_000
"""Smaller layers, such as the first and the depthwise ones, save little and suffer most."""
_LARGEST = 2**15
"""Weights are scaled up to this, near the largest 16-bit float, so that small ones keep their digits."""
_DROPPED_BITS = 2
"""The last bits of each weight are rounded away, which takes an eighth off the compressed file."""
_TOLERANCE = 0.03
_TRIAL_PICTURES = 4


def halved_if_faithful(model: Model, progress: Progress) -> bytes:
    """The model file in 16 bits, or as it is if that changes its outputs on a few trial pictures."""
    data = halved(model)
    with TemporaryDirectory() as scratch:
        (path := Path(scratch, "model.onnx")).write_bytes(data)
        trial = Model(path)
    if all(_agree(model.read(picture), trial.read(picture)) for picture in _trial_pictures(model.metadata.size)):
        return data
    progress.note("This model's answers change in 16 bits, so it is kept in 32, at twice the size.")
    return model.path.read_bytes()


def halved(model: Model) -> bytes:
    """The model file with its large arrays in 16 bits."""
    proto = onnx.load(model.path)
    graph = proto.graph
    for stored in list(graph.initializer):
        weights = numpy_helper.to_array(stored)
        if weights.dtype != np.float32 or weights.size < _MIN_WEIGHTS or not 0 < np.abs(weights).max() < np.inf:
            continue
        name = stored.name
        scale = np.exp2(np.ceil(np.log2(np.abs(weights).max() / _LARGEST)))
        stored.CopyFrom(numpy_helper.from_array(_rounded(weights / scale), f"{name}/half"))
        graph.initializer.append(numpy_helper.from_array(np.array(scale, np.float32), f"{name}/scale"))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}/float", f"{name}/scale"], [name]))
        graph.node.insert(0, helper.make_node("Cast", [f"{name}/half"], [f"{name}/float"], to=onnx.TensorProto.FLOAT))
    return model_file.sealed(proto, model.metadata)


def _rounded(weights: NDArray[np.float32]) -> NDArray[np.float16]:
    fractions, exponents = np.frexp(weights)
    steps = 2 ** (np.finfo(np.float16).nmant + 1 - _DROPPED_BITS)
    return np.asarray(np.ldexp(np.rint(fractions * steps) / steps, exponents), np.float16)


def _trial_pictures(size: int) -> Iterator[Image.Image]:
    """Patches of green and brown, from coarse to fine."""
    rng = np.random.default_rng(0)
    for number in range(_TRIAL_PICTURES):
        cells = 4 * 2**number
        patches = rng.integers((30, 70, 10), (170, 190, 90), (cells, cells, 3), np.uint8)
        yield Image.fromarray(patches).resize((size, size), Image.Resampling.BICUBIC)


def _agree(full: Reading, half: Reading) -> bool:
    return bool(
        np.abs(full.probabilities - half.probabilities).max() <= _TOLERANCE
        and abs(full.strangeness - half.strangeness) <= _TOLERANCE * max(full.strangeness, 1)
    )
