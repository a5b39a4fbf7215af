"""Where each lab stands in a run, by the run's history and the roster."""

from fedleaf_common.protocol.enrolment import LabStatus
from fedleaf_server.checkpoint import History
from fedleaf_server.deployment.roster import Roster
from fedleaf_server.deployment.seasons import Run


def status_of(lab: str, run: Run, roster: Roster) -> LabStatus:
    """Return what an enrolled lab is told of a run."""
    history = run.history
    return LabStatus(
        **dict(run.announcement),
        lab=lab,
        begun=_is_known(lab, history, roster) and bool(history.limits),
        finished=lab in served(run, roster),
        gone=tuple(roster.barred),
    )


def served(run: Run, roster: Roster) -> set[str]:
    """Return the labs that need nothing more of a run: they have made its model, or have it in their invites."""
    history = run.history
    finished = {lab for lab in history.finished if _is_known(lab, history, roster)}
    return finished | roster.handed(run.manifest.briefing.run_id)


def unserved(run: Run, roster: Roster) -> set[str]:
    """Return the labs, enrolled or invited, that a run could still give its model."""
    return {lab for lab, state in roster.states().items() if state in ("enrolled", "invited")} - served(run, roster)


def _is_known(lab: str, history: History, roster: Roster) -> bool:
    """Whether the run knows the lab under its present key. A new key may mean a new home."""
    return lab in history.labs and history.labs[lab].key == roster.keys.get(lab)
