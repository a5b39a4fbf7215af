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
from fedleaf_common.errors import FedleafError, is_for_caller
from fedleaf_common.protocol import messages, wire
from fedleaf_common.protocol.messages import Failure, LabError, Question, Reply, Request
from fedleaf_common.reports.server_wording import with_score

_Answer = Callable[[Lab, Any], Any]

_ANSWERS: dict[type[Request], _Answer] = {
    messages.Describe: Lab.describe,
    messages.Survey: Lab.survey,
    messages.Train: Lab.train,
    messages.Deliver: Lab.deliver,
    messages.Review: Lab.review,
    messages.ScoreMembers: Lab.score_members,
    messages.ScoreFusions: Lab.score_fusions,
    messages.Calibrate: Lab.calibrate,
    messages.Compare: Lab.compare,
    messages.Finish: Lab.finish,
    messages.Open: lambda lab, request: _masker(lab).open(request, lab.weight, names_classes=lab.adds_classes),
    messages.Share: lambda lab, request: _masker(lab).share(request),
    messages.Confirm: lambda lab, request: _masker(lab).confirm(request),
    messages.Unmask: lambda lab, request: _masker(lab).unmask(request),
}
MESSAGE_TYPES = frozenset(kind.message_type for kind in _ANSWERS)
_FAILURES = {
    PhotoChangedError: Failure.PHOTOS,
    FloatingPointError: Failure.DIVERGED,
    OSError: Failure.STORAGE,
    FedleafError: Failure.INTERNAL,
}


def client_app(
    find_lab: Callable[[Context], Lab],
    *,
    narrate: bool = False,
    raise_bugs: bool = False,
    mods: list[Mod] | None = None,
) -> ClientApp:
    """The ClientApp that answers for the lab that `find_lab` gives. Of a failure, only its code leaves the lab.

    `narrate` tells of each phase as the server asks for it, which a deployed lab cannot see in any other way.
    An error that nobody foresaw is logged with its traceback, or with `raise_bugs` raised to whoever runs the app.
    """

    def handler(kind: type[Request], answer: _Answer) -> Callable[[Message, Context], Message]:
        def handle(message: Message, context: Context) -> Message:
            lab = find_lab(context)
            try:
                request = wire.unpack(kind, message.content)
                if narrate and (phase := _phase(request, lab.trainer.extractor.plan.rounds)):
                    lab.progress.note(phase)
                return Message(wire.pack(_reply(lab, request, answer)), reply_to=message)
            except Exception as error:
                failure = _foreseen(error)
                if failure:
                    lab.progress.warn(f"{lab.name}: {error}")
                elif raise_bugs:
                    raise
                else:
                    failure = Failure.INTERNAL
                    lab.progress.error(f"{lab.name}: {error!r}", error)
                return Message(Error(failure.value, failure.name), reply_to=message)

        return handle

    app = ClientApp(mods=mods)
    for kind, answer in _ANSWERS.items():
        category, action = kind.message_type.split(".")
        getattr(app, category)(action)(handler(kind, answer))
    return app


def _reply(lab: Lab, request: Request, answer: _Answer) -> Reply:
    """The lab's answer, masked if the lab masks. No request can switch that off."""
    work = partial(lab.within_memory, partial(answer, lab, request))
    if isinstance(request, Question) and lab.masker:
        return lab.masker.contribute(request, work)
    reply: Reply = work()
    return reply


def _phase(request: Request, rounds: int) -> str | None:
    match request:
        case messages.Train():
            return with_score(f"Round {request.number} of {rounds}", request.score)
        case messages.ScoreMembers():
            return "Tuning the fusion."
        case messages.Compare():
            return "Training alone, to compare."
        case messages.Finish():
            return with_score("Testing and exporting", request.score)
    return None


def _masker(lab: Lab) -> Masker:
    if lab.masker is None:
        raise LabError(Failure.MASKING)
    return lab.masker


def _foreseen(error: Exception) -> Failure | None:
    """The code of a failure that is no bug."""
    if is_for_caller(error):
        return None
    if isinstance(error, LabError):
        return error.failure
    return next((failure for kind, failure in _FAILURES.items() if isinstance(error, kind)), None)
