"""The state of a server and its last run, from summed figures alone: what `status` shows and the report holds."""

import time
from contextlib import suppress

from fedleaf_common import identity
from fedleaf_common.lineage import Lineage
from fedleaf_common.results import LabSummary, ServerResults, Traffic
from fedleaf_common.storage import files
from fedleaf_server.checkpoint import History
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.presence import STALE_S, Live
from fedleaf_server.deployment.seasons import Run, last_complete, runs_in

RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"


def summarise(folder: ServerFolder) -> ServerResults:
    """Return the present state of a server and its last run."""
    runs = runs_in(folder.runs)
    run = runs[-1] if runs else None
    roster = folder.roster.read()
    live = _live(folder)
    history = run.history if run else History()
    lineage = _newest_lineage(runs)
    served = {*history.finished, *(roster.sent_model(run.manifest.briefing.run_id) if run else ())}
    labs = {
        lab: LabSummary(
            **dict(history.traffic.get(lab, Traffic())),
            state=state,
            fingerprint=identity.fingerprint(roster.keys[lab]) if lab in roster.keys else None,
            present=live is not None and lab in live.present,
            rounds=sum(any(lab in labs for labs in summary.summed.values()) for summary in history.rounds),
            local=_local(history, lab),
            noisy=lab in history.labs and history.labs[lab].profile.noise > 0,
            finished=lab in served,
            runs=lineage.runs_of(lab),
            activity=live.activity.get(lab) if live else None,
        )
        for lab, state in roster.states().items()
    }
    return ServerResults(
        address=folder.site.address,
        certificate_expires=folder.certificates.expires,
        running=live is not None,
        waiting=live.waiting if live else None,
        run=run.number if run else 0,
        round=len(history.rounds),
        planned_rounds=run.plan.rounds if run else 0,
        complete=history.ended,
        shared=list(history.limits),
        labs=labs,
        unfinished={lab: why for lab, why in history.unfinished.items() if lab in roster.keys.keys() - served},
        rounds=history.rounds,
        final_validation=history.final_score,
        fusion=history.tuning,
        erased=run is not None and run.erased,
        lineage=lineage,
        withdrawals=roster.withdrawals,
        page=live.page if live else None,
        gain=history.gain,
        gain_interval=history.gain.interval if history.gain else None,
        without_gain=_why_no_gain(history),
    )


def publish(folder: ServerFolder) -> ServerResults:
    """Write the results and the report into the last run's folder, and a copy at the top."""
    from fedleaf_common.reports.page import render_server  # matplotlib, which `status` need not wait for.

    results = summarise(folder)
    page = render_server(results).encode()
    for place in (*(run.folder for run in runs_in(folder.runs)[-1:]), folder.path):
        files.save(place / RESULTS_FILE, results)
        files.write_atomically(place / REPORT_FILE, page)
    return results


def _newest_lineage(runs: list[Run]) -> Lineage:
    """That of the last run, or if it is erased, that of the weights from which the next will start."""
    newest = runs[-1] if runs and not runs[-1].erased else last_complete(runs)
    return newest.lineage if newest else Lineage()


def _why_no_gain(history: History) -> str | None:
    """The reason that a run which has come so far has no pooled gain."""
    if history.gain or not history.tuning:
        return None
    profiles = {lab: enrolled.profile for lab, enrolled in history.labs.items()}
    if not any(profile.compares for profile in profiles.values()):
        return "no lab offered one, as with --no-alone or before fedleaf 0.4.0"
    tuning = {lab for lab, receipt in history.receipts.items() if receipt.tunes}
    if unable := [lab for lab, profile in profiles.items() if not (profile.compares and lab in tuning)]:
        return (
            f"counts are summed only within whole, fixed groups of labs, and none came from {', '.join(unable)}. A lab "
            "gives none if it is absent at the end, has no validation photos, or joins with --no-alone or --epsilon"
        )
    return "counts are summed only within whole, fixed groups of labs, and no group gave a usable sum"


def _local(history: History, lab: str) -> list[str]:
    if lab not in history.labs:
        return []
    return [name for name in history.labs[lab].profile.pins if name not in history.shared_by(lab)]


def _live(folder: ServerFolder) -> Live | None:
    with suppress(FileNotFoundError):
        live = files.load(Live, folder.live)
        return live if time.time() - live.time < STALE_S else None
    return None
