"""The real ServerApp, ClientApp and masking around scripted labs, whose backbones have four weights each."""

from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np

from fedleaf_client import app
from fedleaf_client.privacy.masking import Masker
from fedleaf_common import identity, updates
from fedleaf_common.classes import names
from fedleaf_common.config.settings import Plan
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion import selection
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages
from fedleaf_server import checkpoint
from fedleaf_server.app import server_app
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.federation import Job
from fedleaf_simulations.runtime.in_process import InProcessGrid

PIN = messages.BackboneSpec(
    pretrained_sha256="0" * 64, tail_stages=1, size=64, shapes={"w": (2,), "projection.w": (2,)}
)
CHANGE = np.array([1e-3, 0, -1e-3, 0], np.float32)


class KilledError(BaseException):
    pass


@dataclass
class ScriptedLab:
    """`alter(request, arrays)` may change a round's answer, and `score(offsets)` gives its validation count."""

    name: str
    pins: dict = field(default_factory=lambda: {"net": PIN})
    parts: tuple = ("tail", "projection")
    change: np.ndarray = field(default_factory=CHANGE.copy)
    alter: object = lambda request, arrays: arrays
    score: object = lambda offsets: (1, 2)
    min_labs: int = 3
    accept: object = dict
    weight: int = 1
    names_classes: bool = True
    within_memory: object = lambda work: work()
    best: float = 0
    progress: Progress = field(default_factory=Progress)
    masker: Masker = None
    delivered: messages.Deliver = None
    trained: list = field(default_factory=list)

    @property
    def adds_classes(self):
        return self.names_classes

    def describe(self, request):
        reach, floor = dict.fromkeys(self.pins, 0.012), self.min_labs if self.masker else 1
        return messages.Profile(
            weight=self.weight, pins=self.pins, reach=reach, members=list(self.pins), parts=self.parts, min_labs=floor
        )

    def train(self, request):
        self.trained.append(request.number)
        arrays = {
            "trained": names.blinded(names.sketch([self.name] * self.names_classes)),
            **self.health(request.offsets),
        }
        for name in self.pins.keys() & request.pins.keys():
            change = updates.encode(self.change, limit=request.limits[name], levels=request.levels, weight=self.weight)
            for part in self.parts:
                arrays[f"{part}/{name}"] = piece = change[PIN.parts[part]]
                arrays[f"energy/{part}/{name}"] = np.array([updates.energy(piece, self.weight)])
        return messages.Contribution(arrays=self.alter(request, arrays))

    def health(self, offsets):
        right, scored = self.score(offsets)
        if self.masker:
            return {"validation": np.array([right, scored])}
        self.best = max(self.best, right / scored)
        return {"validation": np.array([right, scored]), "fall": np.array([round(100 * (self.best - right / scored))])}

    def deliver(self, request):
        self.delivered = request
        return messages.Receipt(tunes=True, members=list(self.pins))


def _counts(*shape):
    return messages.Contribution(arrays={"counts": np.zeros(shape, int)})


ANSWERS = app._ANSWERS | {
    messages.Describe: ScriptedLab.describe,
    messages.Train: ScriptedLab.train,
    messages.Deliver: ScriptedLab.deliver,
    messages.Review: lambda lab, _: messages.Contribution(arrays=lab.health(lab.delivered.offsets)),
    messages.ScoreMembers: lambda lab, _: _counts(len(lab.pins), selection.MEMBER_COLUMNS),
    messages.ScoreFusions: lambda _, request: _counts(len(request.candidates), 6),
    messages.Finish: lambda *_: messages.Done(),
}


def labs_named(letters, **fields):
    return {letter: ScriptedLab(letter, **fields) for letter in letters}


class Scripted(InProcessGrid):
    """Both the Grid and the attendance of a run.

    `fault(lab, step, round)` runs before each request reaches a lab. True loses the request, and "reply" the reply.
    `away(lab, round)` says that a lab is offline. The server waits `patience` times before the test gives up.
    """

    deadline, expected, quorum = 1e9, 1, 1

    def __init__(
        self, folder, labs, *, masked=False, fault=lambda *_: False, away=lambda *_: False, patience=0, run="run"
    ):
        self.folder, self.labs, self.masked, self.fault, self.away = folder, labs, masked, fault, away
        self.patience, self.waits, self.replies = patience, [], []
        self.nodes = {name: node for node, name in enumerate(labs, 11)}
        self.by_node = dict(enumerate(labs.values(), 11))
        for lab in labs.values() if masked else ():
            rules = {"run_id": run, "seed": 0, "basis": "", "min_labs": lab.min_labs, "accept": lab.accept}
            lab.masker = Masker(folder / lab.name, lab=lab.name, **rules)
        with patch.object(app, "_ANSWERS", ANSWERS):
            super().__init__(app.client_app(lambda context: self.by_node[context.node_id]), self.by_node)
        if not (folder / checkpoint.FILE_NAME).exists():
            Checkpoint().save(folder)

    def coordinate(self, rounds=2, sample=None, flower=None, **plan):
        """Run or resume the server. `flower` is a strategy object."""
        job = Job(self.folder, Plan(rounds=rounds, **plan), self, self.masked, Progress(), sample, strategy=flower)
        server_app(job)(self, self.server_context)
        return Checkpoint.load(self.folder)

    def send_and_receive(self, messages, *, timeout=None):
        number = self.round()
        for message in messages:
            lab, step = self.by_node[message.metadata.dst_node_id].name, message.metadata.message_type.split(".")[1]
            fault = self.fault(lab, step, number)
            for reply in [] if fault is True else super().send_and_receive([message]):
                self.replies.append((lab, step, reply))
                if fault != "reply":
                    yield reply

    def round(self):
        return len(checkpoint.read_history(self.folder).rounds) + 1

    def public_keys(self):
        return {name: identity.public_pem(lab.masker.key) if self.masked else "" for name, lab in self.labs.items()}

    def present(self):
        number = self.round()
        return {name: node for name, node in self.nodes.items() if not self.away(name, number)}

    def wait(self, problem, *, failures=0):
        self.waits.append(problem)
        if len(self.waits) > self.patience:
            raise FedleafError(problem)

    def gather(self, labs):
        pass

    def await_any(self, labs):
        return bool(labs & self.present().keys())

    def answered(self, step):
        return [lab for lab, kind, reply in self.replies if kind == step and not reply.has_error()]
