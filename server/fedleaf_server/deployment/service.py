"""`server start`: the gateway, a supervised SuperLink, and the ServerApp on top of them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx

from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals.link_grid import LinkGrid
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import LabStatus
from fedleaf_common.results import ServerResults
from fedleaf_common.storage import files
from fedleaf_server.app import server_app
from fedleaf_server.deployment import gateway, summary
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.presence import DeployedPresence
from fedleaf_server.deployment.seasons import Run, StartOptions, choose_run
from fedleaf_server.deployment.superlink import superlink
from fedleaf_server.federation import Job

_RENEW_WITHIN = timedelta(days=90)
_LINK_TRIES = 3
_STEADY_S = 300
_FAREWELL_S = 10


def start(folder: ServerFolder, options: StartOptions, listen: str | None, progress: Progress) -> ServerResults:
    """Run or resume a federation until it is complete."""
    with files.exclusive(folder.path):
        site = folder.site
        with gateway.bind(site.host, site.port, listen) as listener:
            run = choose_run(folder.runs, options)
            if run.over and all(_status_of(folder, run, lab).finished for lab in folder.roster.read().keys):
                progress.note(f"Run {run.number} is already complete. Start the next with --next-season.")
                return summary.publish(folder, run)
            if folder.certificates.expires < datetime.now(UTC) + _RENEW_WITHIN:
                folder.renew()
                progress.note("The server's certificate was about to expire, and is renewed.")
            progress.note(f"Serving run {run.number} at {site.address}, {_starting_point(run)}")
            door = gateway.Gateway(folder, lambda lab: _status_of(folder, run, lab), progress)
            with gateway.serving(door, listener, folder.certificates.server):
                _supervise(folder, run, door, progress)
        results = summary.publish(folder, run)
    if not any(lab.finished for lab in results.labs.values()):
        raise FedleafError(
            "No lab has its model. Ask the labs what their own output says, then start the server again."
        )
    return results


def _starting_point(run: Run) -> str:
    if done := len(run.history.rounds):
        return f"resuming after round {done}"
    return "from the last complete run's backbones" if run.manifest.briefing.continued else "from pretrained backbones"


def _supervise(folder: ServerFolder, run: Run, door: gateway.Gateway, progress: Progress) -> None:
    """If the link fails, start another and go on from the checkpoint."""
    log = folder.path / "superlink.log"
    failures = 0
    while True:
        started = time.monotonic()
        try:
            with superlink(folder.link, log) as running:
                presence = DeployedPresence(folder, running.link, run.manifest.rules, progress)
                grid = LinkGrid(running.link, running.depot)
                with _watching(presence):
                    door.connect(running)
                    app = server_app(Job(run.folder, run.plan, presence, masked=True, progress=progress))
                    app(grid, grid.server_context)
                    _let_labs_go(presence)
            return
        except httpx.HTTPError as error:
            failures = 1 if time.monotonic() - started > _STEADY_S else failures + 1
            if failures > _LINK_TRIES:
                raise FedleafError(f"Flower's SuperLink keeps failing. See {log}, then start again.") from error
            progress.note("Flower's SuperLink stopped. Starting it again.")
        finally:
            door.connect(None)
            files.remove(folder.live)


@contextmanager
def _watching(presence: DeployedPresence) -> Iterator[None]:
    stop = threading.Event()

    def watch() -> None:
        while not stop.is_set():
            with suppress(httpx.HTTPError, OSError):  # The run meets the same fault, and deals with it.
                presence.look_around()
            stop.wait(1)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _let_labs_go(presence: DeployedPresence) -> None:
    end = time.monotonic() + _FAREWELL_S
    while presence.present() and time.monotonic() < end:
        time.sleep(0.2)


def _status_of(folder: ServerFolder, run: Run, lab: str) -> LabStatus:
    history = run.history
    known = lab in history.labs and history.labs[lab].key == folder.roster.read().keys.get(lab)
    return LabStatus(
        lab=lab,
        briefing=run.manifest.briefing,
        begun=known and bool(history.limits),
        finished=known and lab in history.finished,
    )
