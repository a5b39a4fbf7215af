"""The Flower ClientApp: the one place where anything leaves a lab."""

from collections.abc import Callable
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedleaf_client.lab import Lab
from fedleaf_client.photos.collection import PhotoChangedError
from fedleaf_common import messages, wire
from fedleaf_common.messages import Failure, LabError, Reply, Request

_Answer = Callable[[Lab, Any], Reply]

_ANSWERS: dict[type[Request], _Answer] = {
    messages.Describe: Lab.describe,
    messages.Train: Lab.train,
    messages.Deliver: Lab.deliver,
    messages.ScoreMembers: Lab.score_members,
    messages.ScoreFusions: Lab.score_fusions,
    messages.Finish: Lab.finish,
}
_FAILURES = {PhotoChangedError: Failure.PHOTOS, FloatingPointError: Failure.DIVERGED, OSError: Failure.STORAGE}


def client_app(find_lab: Callable[[Context], Lab]) -> ClientApp:
    app = ClientApp()
    for kind, answer in _ANSWERS.items():
        category, action = kind.message_type.split(".")
        getattr(app, category)(action)(_handler(kind, answer, find_lab))
    return app


def _handler(
    kind: type[Request], answer: _Answer, find_lab: Callable[[Context], Lab]
) -> Callable[[Message, Context], Message]:
    def handle(message: Message, context: Context) -> Message:
        lab = find_lab(context)
        try:
            return Message(wire.pack(answer(lab, wire.unpack(kind, message.content))), reply_to=message)
        except Exception as error:
            lab.progress.note(f"{lab.name}: {str(error) or type(error).__name__}")
            failure = _failure(error)
            return Message(Error(failure.value, failure.name), reply_to=message)

    return handle


def _failure(error: Exception) -> Failure:
    if isinstance(error, LabError):
        return error.failure
    return next((failure for kind, failure in _FAILURES.items() if isinstance(error, kind)), Failure.INTERNAL)
