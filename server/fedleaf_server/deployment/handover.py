"""The current model for a lab that is invited between runs. The server is then off, so the invite carries it."""

from fedleaf_common.protocol import enrolment, packing
from fedleaf_common.protocol.enrolment import Handover
from fedleaf_server.app import last_requests
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.seasons import Run, last_complete, runs_in


def current_run(folder: ServerFolder) -> Run | None:
    """Return the last complete run whose weights may be given out, which are none while a withdrawal is unsettled."""
    return None if folder.roster.read().unsettled else last_complete(runs_in(folder.runs))


def handover_for(folder: ServerFolder, lab: str) -> Handover | None:
    """Return what a lab needs to make the current model. None if there is none, or if the lab can join a run."""
    run = current_run(folder)
    if run is None or any(not (last.over or last.erased) for last in runs_in(folder.runs)[-1:]):
        return None
    delivery, finish = last_requests(Checkpoint.load(run.folder), lab)
    return Handover(
        **dict(run.announcement),
        protocol=enrolment.PROTOCOL,
        class_list=folder.class_list,
        delivery=packing.pack(delivery),
        finish=packing.pack(finish),
    )
