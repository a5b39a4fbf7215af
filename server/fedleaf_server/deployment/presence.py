"""Presence in a deployment: the roster says who may take part, and the SuperLink who is there."""

import math
import time
from collections.abc import Mapping

from fedleaf_common.flower_internals.link import Link
from fedleaf_common.flower_internals.pieces import ABSENCE_S
from fedleaf_common.progress import Progress
from fedleaf_common.secure_sum.terms import MIN_LABS
from fedleaf_common.storage import files
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.labs.presence import QuorumPolicy

STALE_S = 15
_MAX_PAUSE_S = 300


class Live(files.Stored):
    """What a running server tells `status`. It counts for STALE_S seconds after `time`."""

    time: float
    present: list[str]
    waiting: str | None


class DeployedPresence:
    """The `Presence` of labs that connect over the network."""

    def __init__(self, folder: ServerFolder, link: Link, rules: QuorumPolicy, progress: Progress) -> None:
        self._folder = folder
        self._link = link
        self._rules = rules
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
        return self._folder.roster.read().keys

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

    def _missed(self, labs: set[str], patience: float | None = None) -> list[str]:
        """The absent labs that were seen, or the server started, within `patience` seconds."""
        since = time.monotonic() - (patience or min(ABSENCE_S, self.deadline))
        absent = sorted(labs & self.public_keys().keys() - self.present().keys())
        return [lab for lab in absent if self._seen.get(lab, self._started) > since]

    def look_around(self) -> None:
        """Keep the link's run alive, follow the roster, and tell the log and `status` who is here."""
        self._link.beat()
        present = set(self.present())
        for lab in sorted(present ^ self._shown):
            self._progress.note(f"Lab {lab} {'is here' if lab in present else 'has left'}.")
        self._shown = present
        waiting = self._problem if time.monotonic() < self._waiting_until + 2 else None
        files.save(self._folder.live, Live(time=time.time(), present=sorted(present), waiting=waiting))
