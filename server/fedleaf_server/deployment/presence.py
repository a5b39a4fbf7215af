"""Presence in a deployment: the roster says who may take part, and the SuperLink who is there."""

import math
import time
from collections.abc import Mapping

from fedleaf_common.flower_internals.pieces import ABSENCE_S
from fedleaf_common.progress import Progress
from fedleaf_common.results import Activity
from fedleaf_common.secure_sum.terms import MIN_LABS
from fedleaf_common.storage import files
from fedleaf_server.deployment import standing
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.seasons import Run
from fedleaf_server.deployment.superlink import Running

STALE_S = 15
_MAX_PAUSE_S = 300
_GETTING_READY_S = 75
"""Longer than two of the intervals at which a lab calls while it gets ready."""
_NEWCOMER_S = 120


class Live(files.Stored):
    """What a running server tells `status`. It counts for STALE_S seconds after `time`."""

    format: int = 2
    time: float
    present: list[str] = []
    waiting: str | None
    activity: dict[str, Activity] = {}
    page: str | None = None


class DeployedPresence:
    """The `Presence` of labs that connect over the network. `heard_at` is the gateway's."""

    def __init__(
        self, folder: ServerFolder, running: Running, run: Run, heard_at: Mapping[str, float], progress: Progress
    ) -> None:
        self._folder = folder
        self._link = running.link
        self._depot = running.depot
        self._run = run
        self._rules = run.manifest.rules
        self._heard_at = heard_at
        self._progress = progress
        self._started = time.monotonic()
        self._seen: dict[str, float] = {}
        self._shown: set[str] = set()
        self._problem = ""
        self._waiting_until = 0.0

    @property
    def deadline(self) -> float:
        return self._rules.deadline

    @property
    def expected(self) -> int:
        """The labs to wait for at the start: by default every lab that is enrolled or can still enrol."""
        invited = sum(state in ("enrolled", "invited") for state in self._folder.roster.read().states().values())
        return self._rules.labs or max(invited, 2)

    @property
    def quorum(self) -> int:
        """The labs that a round needs: by default half of the labs, and at least three of three or more."""
        half = math.ceil(min(self.expected, len(self.public_keys())) / 2)
        return self._rules.quorum or max(min(self.expected, MIN_LABS), half)

    def public_keys(self) -> Mapping[str, str]:
        """Return the enrolled labs' keys, less those of labs whose invites carried this run's model."""
        roster = self._folder.roster.read()
        handed = roster.handed(self._run.manifest.briefing.run_id)
        return {lab: key for lab, key in roster.keys.items() if lab not in handed}

    def present(self) -> Mapping[str, int]:
        node_ids = self._link.admit(lambda: self.public_keys().values())
        online = self._link.online()
        present = {lab: node_ids[key] for lab, key in sorted(self.public_keys().items()) if node_ids.get(key) in online}
        self._seen |= dict.fromkeys(present, time.monotonic())
        return present

    def wait(self, problem: str, *, failures: int = 0) -> None:
        """Say what is missing, and pause. A lab that comes or goes ends the pause."""
        pause = min(2.0 ** min(failures, 16) / 2, _MAX_PAUSE_S)
        if problem != self._problem or time.monotonic() > self._waiting_until + _MAX_PAUSE_S:
            self._progress.note(f"Waiting. {problem}")
        self._problem = problem
        self._waiting_until = time.monotonic() + pause
        before = self._link.online()
        while time.monotonic() < self._waiting_until and self._link.online() == before:
            time.sleep(0.5)
        self._waiting_until = time.monotonic()

    def gather(self, labs: set[str]) -> None:
        """Wait up to the deadline while too few labs are here for any sum."""
        while absent := self._missed(labs, None if len(self.present()) >= self.quorum else self.deadline):
            self.wait(f"Absent: {', '.join(absent)}. To end without a lab, revoke it.")

    def await_any(self, labs: set[str]) -> bool:
        while not labs & self.present().keys() and (absent := self._missed(labs)):
            self.wait(f"Without a model, and absent: {', '.join(absent)}.")
        return bool(labs & self.present().keys())

    def await_newcomer(self) -> bool:
        """Return whether a lab that was invited before this complete run ended has enrolled, or does so soon."""
        give_up = self._started + min(_NEWCOMER_S, self.deadline)
        while True:
            roster = self._folder.roster.read()
            newcomers = standing.unserved(self._run, roster) - self._run.history.unfinished.keys()
            if newcomers & roster.keys.keys():
                return True
            if not newcomers or time.monotonic() > give_up:
                return False
            self.wait(f"Invited, and without a model: {', '.join(sorted(newcomers))}. A new invite would carry it.")

    def _missed(self, labs: set[str], patience: float | None = None) -> list[str]:
        """The absent labs that were seen or heard, or the server started, within `patience` seconds."""
        since = time.monotonic() - (patience or min(ABSENCE_S, self.deadline))
        absent = sorted(labs & self.public_keys().keys() - self.present().keys())
        return [lab for lab in absent if max(self._seen.get(lab, self._started), self._heard(lab)) > since]

    def _heard(self, lab: str) -> float:
        return self._heard_at.get(lab, -math.inf)

    def look_around(self, page: str) -> None:
        """Keep the link's run alive, follow the roster, and tell the log and `status` who is here."""
        self._link.beat()
        present = self.present()
        for lab in sorted(present.keys() ^ self._shown):
            self._progress.note(f"Lab {lab} {'is here' if lab in present else self._why_gone(lab)}.")
        self._shown = set(present)
        live = Live(
            time=time.time(),
            present=sorted(present),
            waiting=self._problem if time.monotonic() < self._waiting_until + 2 else None,
            activity={lab: doing for lab in self.public_keys() if (doing := self._activity(lab, present.get(lab)))},
            page=page,
        )
        files.save(self._folder.live, live)

    def _why_gone(self, lab: str) -> str:
        state = self._folder.roster.read().states()[lab]
        if state in ("revoked", "withdrawn"):
            return f"is {state}"
        return "has its model" if lab in self._run.history.finished else "has left"

    def _activity(self, lab: str, node_id: int | None) -> Activity | None:
        if node_id is None:
            since = max(self._seen.get(lab, -math.inf), time.monotonic() - _GETTING_READY_S)
            return "getting ready" if self._heard(lab) > since else None
        box = self._depot.box(node_id)
        return "sending" if box.reply else "working" if box.request else None
