"""Deleting the weights that hold a withdrawn lab's work.

A withdrawal is first written into the roster, which also shuts the lab out. `settle` then does the deleting. Nothing
uses any weights until it has, and it may be repeated, so a crash at any point loses no part of a withdrawal.
"""

import shutil
import time
from contextlib import ExitStack

from fedleaf_common.errors import FedleafError
from fedleaf_common.results import Withdrawal
from fedleaf_common.storage import files, run_manifest
from fedleaf_server import checkpoint
from fedleaf_server.deployment import summary
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.seasons import HISTORY_FILE, Run, runs_in
from fedleaf_server.federation import SUMS_FOLDER

_PATIENCE_S = 120
_WITHOUT_WEIGHTS = {run_manifest.FILE_NAME, HISTORY_FILE, summary.RESULTS_FILE, summary.REPORT_FILE}
"""All that stays in an erased run's folder."""


def runs_holding(folder: ServerFolder, lab: str) -> list[Run]:
    """Return the runs whose weights a lab's withdrawal deletes: those that it trained in, and all that follow them."""
    gone = {number for withdrawal in folder.roster.read().withdrawals for number in withdrawal.erased or ()}
    return [run for run in runs_in(folder.runs) if run.number not in gone and run.lineage.may_hold(lab)]


def withdraw(folder: ServerFolder, lab: str) -> Withdrawal:
    """Withdraw a lab, and return the record once its work is deleted. A running server does the deleting itself."""
    with folder.roster.edit() as roster:
        place = roster.withdraw(lab, by="coordinator")
    give_up = time.monotonic() + _PATIENCE_S
    while (withdrawal := folder.roster.read().withdrawals[place]).erased is None:
        with ExitStack() as held:
            try:
                held.enter_context(files.exclusive(folder.path))
            except FedleafError as error:
                if time.monotonic() > give_up:
                    raise FedleafError(
                        f"{withdrawal.lab} is shut out, but the running server has not deleted its work. "
                        "Stop the server, then run this command again."
                    ) from error
                time.sleep(0.2)
            else:
                settle(folder)
    return withdrawal


def settle(folder: ServerFolder) -> list[Withdrawal]:
    """Delete the work of every lab whose withdrawal awaits that, and return those withdrawals.

    The caller holds the folder, and has no run going.
    """
    settled = []
    for place, withdrawal in enumerate(folder.roster.read().withdrawals):
        if withdrawal.erased is None:
            holding = runs_holding(folder, withdrawal.lab)
            for run in holding:
                _erase(run)
            _remove_leftovers(folder, withdrawal.lab)
            settled.append(withdrawal.model_copy(update={"erased": tuple(run.number for run in holding)}))
            with folder.roster.edit() as roster:
                roster.withdrawals[place] = settled[-1]
    if settled and (folder.path / summary.REPORT_FILE).exists():
        summary.publish(folder)
    return settled


def _erase(run: Run) -> None:
    """Keep a run's record, and delete all else. The record comes first, since it marks the run as erased."""
    files.save(run.folder / HISTORY_FILE, run.history)
    for path in run.folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
    for path in run.folder.iterdir():
        if path.name not in _WITHOUT_WEIGHTS:
            files.remove(path)


def _remove_leftovers(folder: ServerFolder, lab: str) -> None:
    """Delete what no history accounts for: sums that await their round's end, and what a crash left half made.

    The labs of a deleted sum will not give the same answers to another, so its round is lost if they had confirmed it.
    """
    runs = runs_in(folder.runs)
    for run in runs:
        files.remove(files.partial_path(run.folder / checkpoint.FILE_NAME))
        if lab in run.history.labs:
            for path in (run.folder / SUMS_FOLDER).glob("*"):
                files.remove(path)
    for unmade in {*folder.runs.glob("*/")} - {run.folder for run in runs}:
        if unmade.name.isdecimal():
            files.remove(unmade / checkpoint.FILE_NAME)
            files.remove(files.partial_path(unmade / checkpoint.FILE_NAME))
