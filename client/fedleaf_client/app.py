"""The Flower ClientApp: the one place where anything leaves a lab."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedleaf_client.data.dataset import PhotoChangedError
from fedleaf_client.lab import Lab
from fedleaf_client.privacy.masking import Masker
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol import messages, wire
from fedleaf_common.protocol.messages import Failure, LabError, Question, Reply, Request

_Answer = Callable[[Lab, Any], Any]

_ANSWERS: dict[type[Request], _Answer] = {
    messages.Describe: Lab.describe,
    messages.Train: Lab.train,
    messages.Deliver: Lab.deliver,
    messages.Review: Lab.review,
    messages.ScoreMembers: Lab.score_members,
    messages.ScoreFusions: Lab.score_fusions,
    messages.Finish: Lab.finish,
    messages.Open: lambda lab, request: _masker(lab).open(request, lab.weight, names_classes=lab.names_classes),
    messages.Share: lambda lab, request: _masker(lab).share(request),
    messages.Confirm: lambda lab, request: _masker(lab).confirm(request),
    messages.Unmask: lambda lab, request: _masker(lab).unmask(request),
}
MESSAGE_TYPES = frozenset(kind.message_type for kind in _ANSWERS)
_FAILURES = {PhotoChangedError: Failure.PHOTOS, FloatingPointError: Failure.DIVERGED, OSError: Failure.STORAGE}


def client_app(
    find_lab: Callable[[Context], Lab], *, narrate: bool = False, mods: list[Mod] | None = None
) -> ClientApp:
    """`narrate` tells of each stage as the server asks for it, which a lab cannot see in any other way."""
    app = ClientApp(mods=mods)
    for kind, answer in _ANSWERS.items():
        category, action = kind.message_type.split(".")
        getattr(app, category)(action)(_handler(kind, answer, find_lab, narrate))
    return app


def _handler(
    kind: type[Request], answer: _Answer, find_lab: Callable[[Context], Lab], narrate: bool
) -> Callable[[Message, Context], Message]:
    def handle(message: Message, context: Context) -> Message:
        lab = find_lab(context)
        try:
            request = wire.unpack(kind, message.content)
            if narrate and (stage := _stage(request)):
                lab.progress.note(stage)
            return Message(wire.pack(_reply(lab, request, answer)), reply_to=message)
        except Exception as error:
            failure = _failure(error)
            unforeseen = failure == Failure.INTERNAL and not isinstance(error, FedleafError)
            lab.progress.note(f"{lab.name}: {error!r}" if unforeseen else f"{lab.name}: {error}")
            return Message(Error(failure.value, failure.name), reply_to=message)

    return handle


def _reply(lab: Lab, request: Request, answer: _Answer) -> Reply:
    """No request can switch a lab's masking off."""
    work = partial(lab.within_memory, partial(answer, lab, request))
    if isinstance(request, Question) and lab.masker:
        return lab.masker.contribute(request, work)
    reply: Reply = work()
    return reply


def _stage(request: Request) -> str | None:
    if isinstance(request, messages.Train):
        return f"Round {request.number}"
    stages = {messages.ScoreMembers: "Tuning the fusion", messages.Finish: "Testing and exporting"}
    return next((stage for kind, stage in stages.items() if isinstance(request, kind)), None)


def _masker(lab: Lab) -> Masker:
    if lab.masker is None:
        raise LabError(Failure.MASKING)
    return lab.masker


def _failure(error: Exception) -> Failure:
    if isinstance(error, LabError):
        return error.failure
    return next((failure for kind, failure in _FAILURES.items() if isinstance(error, kind)), Failure.INTERNAL)
