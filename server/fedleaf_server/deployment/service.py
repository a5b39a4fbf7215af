"""`server start`: the gateway, a supervised SuperLink, and the ServerApp on top of them."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx

from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals.link_grid import LinkGrid
from fedleaf_common.progress import Progress
from fedleaf_common.reports import server_wording
from fedleaf_common.results import ServerResults
from fedleaf_common.storage import files
from fedleaf_server.app import server_app
from fedleaf_server.deployment import gateway, standing, status_page, summary, withdrawal
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.presence import DeployedPresence, Live
from fedleaf_server.deployment.seasons import Run, StartOptions, choose_run
from fedleaf_server.deployment.superlink import Running, superlink
from fedleaf_server.federation import Job

_RENEW_WITHIN = timedelta(days=90)
_LINK_TRIES = 3
_STEADY_S = 300
_FAREWELL_S = 10


def start(
    folder: ServerFolder, options: StartOptions, listen: str | None, progress: Progress, *, page_port: int = 0
) -> ServerResults:
    """Run or resume a federation until it is complete."""
    with files.exclusive(folder.path):
        _settle_withdrawals(folder, progress)
        site = folder.site
        with (
            gateway.bind(site.host, site.port, listen) as listener,
            status_page.serving(folder, page_port) as page,
        ):
            run = choose_run(folder.runs, options)
            if run.over and not standing.unserved(run, folder.roster.read()):
                progress.note(f"Run {run.number} is already complete. Start the next with --next-season.")
                return summary.publish(folder)
            if folder.certificates.expires < datetime.now(UTC) + _RENEW_WITHIN:
                folder.renew()
                progress.note("The server's certificate was about to expire, and is renewed.")
            service = _Service(folder, run, page, progress)
            with gateway.serving(service.door, listener, folder.certificates.server):
                service.serve()
        _settle_withdrawals(folder, progress)
        results = summary.publish(folder)
    if not any(lab.finished for lab in results.labs.values()):
        raise FedleafError(
            "No lab has its model. Ask the labs what their own output says, then start the server again."
        )
    return results


class _Service:
    """A server at work. `run` is the one that it serves, until a withdrawal erases it and another takes its place."""

    def __init__(self, folder: ServerFolder, run: Run, page: str, progress: Progress) -> None:
        self._folder = folder
        self._run = run
        self._page = page
        self._progress = progress
        self.door = gateway.Gateway(
            folder, lambda lab: standing.status_of(lab, self._run, folder.roster.read()), progress
        )

    def serve(self) -> None:
        """Serve until the run is complete. After a withdrawal, go on with the run or with one in its place."""
        self._announce()
        self._progress.note(f"Status page: {self._page}")
        while True:
            self._supervise()
            withdrew = _settle_withdrawals(self._folder, self._progress)
            if not withdrew or self._run.over:
                return
            if self._run.erased:
                self._run = choose_run(self._folder.runs, self._options_without_leavers())
                self._announce()

    def _announce(self) -> None:
        run = self._run
        if run.over:
            stage = "which is complete, for the labs that lack its model"
        elif done := len(run.history.rounds):
            stage = f"resuming after round {done}"
        else:
            stage = f"from {server_wording.starting_point(run.ancestry)}, with seed {run.plan.seed}"
        self._progress.note(f"Serving run {run.number} at {self._folder.site.address}, {stage}")

    def _options_without_leavers(self) -> StartOptions:
        """The erased run's own options, but for no more labs than are left."""
        manifest = self._run.manifest
        left = max(len(self._folder.roster.read().keys), 2)
        return StartOptions(
            labs=manifest.rules.labs and min(manifest.rules.labs, left),
            quorum=manifest.rules.quorum and min(manifest.rules.quorum, left),
            start_over=manifest.started_over,
        )

    def _supervise(self) -> None:
        """Serve the run until it ends or a lab withdraws. If the link fails, go on from the checkpoint with another."""
        folder = self._folder
        log = folder.path / "superlink.log"
        failures = 0
        while True:
            started = time.monotonic()
            files.save(folder.live, Live(time=time.time(), waiting="The server is starting.", page=self._page))
            try:
                with superlink(folder.link, log) as running:
                    self._federate(running)
                return
            except httpx.HTTPError as error:
                if folder.roster.read().unsettled:
                    return
                failures = 1 if time.monotonic() - started > _STEADY_S else failures + 1
                if failures > _LINK_TRIES:
                    raise FedleafError(f"Flower's SuperLink keeps failing. See {log}, then start again.") from error
                self._progress.note("Flower's SuperLink stopped. Starting it again.")
            finally:
                self.door.connect(None)
                files.remove(folder.live)

    def _federate(self, running: Running) -> None:
        run = self._run
        reopened = run.over
        presence = DeployedPresence(self._folder, running, run, self.door.heard_at, self._progress)
        grid = LinkGrid(running.link, running.depot)
        job = Job(run.folder, run.plan, presence, masked=True, progress=self._progress, on_round=self._tell_round)
        with self._watching(presence, running):
            self.door.connect(running)
            server_app(job)(grid, grid.server_context)
            while reopened and presence.await_newcomer():
                server_app(job)(grid, grid.server_context)
            _let_labs_go(presence)

    def _tell_round(self, round_number: int, offsets: Mapping[str, Floats]) -> None:
        done = f"Round {round_number} of {self._run.plan.rounds} is done"
        self._progress.note(server_wording.with_score(done, self._run.history.latest_score))

    @contextmanager
    def _watching(self, presence: DeployedPresence, running: Running) -> Iterator[None]:
        """Look around every second. A withdrawal stops the link, which stops the run wherever it waits."""
        stop = threading.Event()

        def watch() -> None:
            while not stop.is_set():
                with suppress(httpx.HTTPError, OSError):  # The run meets the same fault, and deals with it.
                    if self._folder.roster.read().unsettled:
                        running.stop()
                    else:
                        presence.look_around(self._page)
                stop.wait(1)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def _settle_withdrawals(folder: ServerFolder, progress: Progress) -> bool:
    """Carry out the withdrawals that are waiting, and return whether there were any."""
    settled = withdrawal.settle(folder)
    for done in settled:
        progress.warn(server_wording.withdrawal(done))
    return bool(settled)


def _let_labs_go(presence: DeployedPresence) -> None:
    end = time.monotonic() + _FAREWELL_S
    while presence.present() and time.monotonic() < end:
        time.sleep(0.2)
