"""How a trunk runs: on onnxruntime or PyTorch, and in which precision, whichever is fastest on the hardware."""

import hashlib
from contextlib import suppress
from functools import cache

import cv2
import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis import model_file
from fedleaf_client.models import registry, tracing
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.models.provenance import code_digest
from fedleaf_client.models.trunk_graph import PIXELS, TrunkGraph
from fedleaf_client.training.cache import to_bytes
from fedleaf_client.training.device import Hardware
from fedleaf_common.arrays import Floats, Pixels

_BATCH = {"cpu": 4, "cuda": 32}
_CHANNELS_LAST = (0, 2, 3, 1)
_RELATIVE_TOLERANCE = 1e-3


class Trunk:
    """One backbone's trunk, and the ways in which it has been run."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        with backbone.using(np.zeros(backbone.pin.length, np.float32)) as model:
            self._model = model  # For its trunk only, which no offset changes.
        self._runners: dict[tuple[Hardware, int, bool], TrunkRunner] = {}
        self._sessions: dict[int, onnxruntime.InferenceSession | None] = {}

    def runner(self, hardware: Hardware, side: int, *, exact: bool) -> "TrunkRunner":
        """The way to the trunk's output for pictures of one side. An `exact` one works in float32 throughout."""
        way = hardware, side, exact
        if way not in self._runners:
            halved = hardware.dtype == torch.bfloat16 and not exact and self._gains_from_bfloat16
            wants_session = hardware.device.type == "cpu" and not halved
            if wants_session and side not in self._sessions:
                self._sessions[side] = self._new_session(side)
            session = self._sessions[side] if wants_session else None
            self._runners[way] = TrunkRunner(self._backbone, hardware, side, session, halved=halved, exact=exact)
        return self._runners[way]

    @property
    def _gains_from_bfloat16(self) -> bool:
        """Dense products do. Networks of depthwise convolutions alone, such as MobileNets, wait for memory instead."""
        layers = list(self._model.trunk.modules())
        depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1 for layer in layers)
        return not depthwise or any(isinstance(layer, nn.Linear) for layer in layers)

    def _new_session(self, side: int) -> onnxruntime.InferenceSession | None:
        """The trunk on one thread of onnxruntime, if that gives what PyTorch does. A user's own code is not traced."""
        if registry.is_built_by_code(self._backbone.member.backbone) or not list(self._model.trunk.parameters()):
            return None
        pixels = probe(side)[None]
        with torch.no_grad():
            expected = self._backbone.trunk_output(torch.from_numpy(pixels)).numpy()
        with suppress(Exception):  # PyTorch still serves, and the trial export tells those who need a model.
            graph = TrunkGraph(self._model, side).graph()
            del graph.output[1:]
            session = model_file.session_of(tracing.model_of(graph).SerializeToString(), threads=1)
            if agrees(session.run(None, {PIXELS: pixels})[0], expected):
                return session
        return None


class TrunkRunner:
    """One way of running a trunk. A picture's output never depends on the others that came with it.

    `like` is the output for a fixed picture. It is part of `identity`, which so changes with all that changes an
    output: weights, code, libraries, precision and the processor's rounding. Two ways that agree have one identity.
    """

    def __init__(
        self,
        backbone: Backbone,
        hardware: Hardware,
        side: int,
        session: onnxruntime.InferenceSession | None,
        *,
        halved: bool,
        exact: bool,
    ) -> None:
        self._backbone = backbone
        self._hardware = hardware
        self._session = session
        self._halved = halved
        self._map_dtype = torch.float32 if exact else hardware.dtype
        self.is_threaded = session is not None
        """Whether it takes one picture at a time, on any thread. Otherwise it takes batches, on one thread."""
        self.batch = 1 if session else _BATCH[hardware.device.type]
        self.like = self.run([probe(side)])[0]
        origin = f"{_pixel_code()} {self._backbone.pin.pretrained_sha256} {self.like.dtype} {self.like.shape}"
        self.identity = hashlib.sha256(origin.encode() + to_bytes(self.like)).hexdigest()[:24]

    def run(self, pictures: list[Pixels]) -> list[Tensor]:
        """The output for up to `batch` pictures, on the CPU. A map has its channels last, as a tail reads them."""
        if self._session:
            # NumPy lays a map out, since PyTorch would start a team of threads for each of ours.
            raw = self._session.run(None, {PIXELS: pictures[0][None]})[0]
            output = torch.from_numpy(np.ascontiguousarray(raw.transpose(_CHANNELS_LAST) if raw.ndim == 4 else raw))
        else:
            output = self._in_pytorch(pictures)
            output = (output.permute(_CHANNELS_LAST) if output.ndim == 4 else output).contiguous()
        return list(output.to(torch.float32 if output.ndim == 2 else self._map_dtype).cpu())

    def _in_pytorch(self, pictures: list[Pixels]) -> Tensor:
        """A batch is padded to its full size, since kernels round differently at other sizes."""
        pixels = np.zeros((self.batch, *pictures[0].shape), np.uint8)
        np.stack(pictures, out=pixels[: len(pictures)])
        with torch.no_grad(), self._hardware.autocast(exact=not self._halved):
            return self._backbone.trunk_output(torch.from_numpy(pixels).to(self._hardware.device))[: len(pictures)]


def probe(side: int) -> Pixels:
    """A fixed picture of noise."""
    return np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)


def agrees(output: Floats, expected: Floats) -> bool:
    """Whether two ways of running a network differ by no more than their rounding."""
    return bool(np.abs(output - expected).max() <= _RELATIVE_TOLERANCE * np.abs(expected).max())


@cache
def _pixel_code() -> str:
    """A name for the code that makes a view's pixels of a photo."""
    return f"{code_digest(['data/decoding', 'imaging'], ['pillow', 'albumentations', 'numpy'])} {cv2.__version__}"
