"""One run from the server's side: rounds, delivery, fusion tuning, and the word to finish."""

import shutil
from collections.abc import Collection

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Done, Failure, Receipt
from fedleaf_common.results import Traffic, Tuning
from fedleaf_server import evidence, fusion_tuning, registration, rollback, rounds, survey
from fedleaf_server.checkpoint import Checkpoint, History
from fedleaf_server.federation import SUMS_FOLDER, Federation, Job
from fedleaf_server.labs.exchange import Failures, explained

_LAST_CALLS = 10


def server_app(job: Job) -> ServerApp:
    """Return the Flower ServerApp that runs a job, or resumes it from its checkpoint."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        federation = Federation(job, grid)
        registration.begin(federation)
        survey.standardise(federation)
        _train(federation)
        tuning = federation.history.tuning or _review_and_tune(federation)
        shutil.rmtree(job.folder / SUMS_FOLDER, ignore_errors=True)
        _serve_models(federation, tuning)

    return app


def last_requests(state: Checkpoint, lab: str) -> tuple[messages.Deliver, messages.Finish]:
    """Return all that a lab needs to make its model of a run that has ended. It can do so without the server."""
    history = state.history
    assert history.tuning is not None
    own = {"offsets": state.weights()[1], "contributed": history.contributed_by(lab)}
    return _common_delivery(state).model_copy(update=own), _finish_request(history, history.tuning, lab)


def _train(federation: Federation) -> None:
    history = federation.history
    sample = federation.job.sample
    labs = len(sample(1) if sample else history.labs)
    done = len(history.rounds)
    with federation.progress.bar("Federated rounds", federation.plan.rounds * labs, done * labs) as advance:
        for round_number in range(done + 1, federation.plan.rounds + 1):
            rounds.run_round(federation, round_number, advance)
    if not history.learned:
        cause = "No round's sum passed its checks"
        if any(summary.fate == "skipped" for summary in history.rounds):
            cause = "The strategy never gave new weights"
        raise FedleafError(f"{cause}, so nothing was learned. Start a new run (a server: --start-over).")


def _review_and_tune(federation: Federation) -> Tuning:
    """Deliver the last weights until they pass their review, then tune, calibrate and compare the model."""
    while not federation.history.reviewed:
        federation.presence.gather(set(federation.enrolled_labs()))
        _deliver(federation)
        _review(federation)
    delivered = _delivery(federation)[0].identity
    tuning = fusion_tuning.tune(federation, delivered)
    calibration = evidence.calibrate(federation, delivered, tuning)
    federation.history.record_tuning(tuning, calibration, evidence.compare(federation, delivered, tuning))
    federation.save()
    return tuning


def _serve_models(federation: Federation, tuning: Tuning) -> None:
    """Have each lab that is here, or comes soon, export its model. Then end the run."""
    history = federation.history
    presence = federation.presence
    refused: Failures = {}
    for _ in range(_LAST_CALLS):
        waiting = presence.public_keys().keys() - {*history.finished, *refused}
        if not presence.await_any(waiting):
            break
        failures = _deliver(federation, without=refused) | _finish(federation, tuning, without=refused)
        refused |= {lab: failure for lab, failure in failures.items() if failure != Failure.SILENT}
    unfinished = [lab for lab in presence.public_keys() if lab not in history.finished]
    history.end(explained({lab: refused.get(lab, Failure.SILENT) for lab in unfinished}))
    federation.save()


def _delivery(federation: Federation) -> tuple[messages.Deliver, dict[str, dict[str, Floats]]]:
    """The part of the delivery that is the same for all labs, and each lab's offsets."""
    return _common_delivery(federation.state), federation.weights()[1]


def _common_delivery(state: Checkpoint) -> messages.Deliver:
    return messages.Deliver(**state.weights()[0], offsets={}, trained=state.current.trained, contributed=())


def _finish_request(history: History, tuning: Tuning, lab: str) -> messages.Finish:
    return messages.Finish(
        tuning=tuning,
        rounds=history.rounds,
        traffic=history.traffic.get(lab, Traffic()),
        calibration=history.calibration,
        gain=history.gain,
        work=history.work,
        score=history.latest_score,
    )


def _deliver(federation: Federation, without: Collection[str] = ()) -> Failures:
    """Send the final backbones to the labs that lack them, and return why any did not take them."""
    history = federation.history
    failures = registration.enrol_newcomers(federation)
    delivery, offsets = _delivery(federation)
    requests = {
        lab: delivery.model_copy(update={"offsets": offsets[lab], "contributed": history.contributed_by(lab)})
        for lab in sorted(offsets.keys() & federation.presence.present().keys() - {*history.receipts, *without})
    }
    failures |= federation.exchange.ask(requests, Receipt, history.record_receipt)
    federation.report_left_out(failures, "the final backbones")
    federation.save()
    return failures


def _review(federation: Federation) -> None:
    """Check the last round's result as each earlier one was checked. If it collapsed, it must be delivered anew."""
    history = federation.history
    review = messages.Review(after=history.after, delivered=_delivery(federation)[0].identity)
    labs = [lab for lab in history.receipts if history.shared_by(lab)]
    total, _ = fusion_tuning.sum_counts(federation, review, labs, rollback.health_layout(federation))
    if total is None:
        federation.state.make_final((0, 0))
    elif not rollback.roll_back_if_collapsed(federation, total):
        federation.state.make_final(rollback.score_of(total))
    federation.save()


def _finish(federation: Federation, tuning: Tuning, without: Collection[str]) -> Failures:
    """Tell the labs that hold the final backbones to test and export, and return why any did not."""
    history = federation.history
    present = federation.presence.present()
    requests = {
        lab: _finish_request(history, tuning, lab)
        for lab in federation.enrolled_labs()
        if lab in history.receipts and lab not in (*history.finished, *without) and lab in present
    }

    def accept(lab: str, _: Done) -> None:
        history.record_export(lab)
        federation.save()
        advance()

    with federation.progress.bar("Testing and exporting", len(requests)) as advance:
        failures = federation.exchange.ask(requests, Done, accept)
    federation.report_left_out(failures, "the export")
    return failures
