"""One run from the server's side: rounds, delivery, fusion tuning, and the word to finish."""

import shutil
from collections.abc import Collection

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Done, Failure, Receipt
from fedleaf_common.results import Tuning
from fedleaf_server import fusion_tuning, rounds
from fedleaf_server.federation import SUMS_FOLDER, Federation, Job
from fedleaf_server.labs.exchange import explained

_LAST_CALLS = 10


def server_app(job: Job) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        _run(Federation(job, grid))

    return app


def _run(federation: Federation) -> None:
    history, presence = federation.history, federation.presence
    federation.begin()
    _train(federation)
    if history.tuning is None:
        while not history.reviewed:
            presence.gather(set(federation.members()))
            _deliver(federation)
            _review(federation)
        history.tuning = fusion_tuning.tune(federation, _delivery(federation)[0].identity)
        federation.save()
    shutil.rmtree(federation.job.folder / SUMS_FOLDER, ignore_errors=True)
    silent = Failure.SILENT.explanation
    refused: dict[str, str] = {}
    for _ in range(_LAST_CALLS):
        waiting = presence.members().keys() - {*history.finished, *refused}
        if not presence.await_any(waiting):
            break
        failures = _deliver(federation, without=refused) | _finish(federation, history.tuning, without=refused)
        refused |= {lab: why for lab, why in failures.items() if why != silent}
    history.unfinished = {lab: refused.get(lab, silent) for lab in presence.members() if lab not in history.finished}
    history.ended = True
    federation.save()


def _train(federation: Federation) -> None:
    history, total, sample = federation.history, federation.plan.rounds, federation.job.sample
    labs = len(sample(1) if sample else history.labs)
    with federation.progress.bar("Federated rounds", total * labs, len(history.rounds) * labs) as advance:
        for number in range(len(history.rounds) + 1, total + 1):
            rounds.run_round(federation, number, advance)
    if not any(summary.server_steps for summary in history.rounds):
        raise FedleafError(
            "No round's sum passed its checks, so nothing was learned. Start a new run (a server: --start-over)."
        )


def _delivery(federation: Federation) -> tuple[messages.Deliver, dict[str, dict[str, Floats]]]:
    """What all labs get alike, and each one's offsets."""
    alike, offsets = federation.weights()
    return messages.Deliver(**alike, offsets={}, trained=federation.state.current.trained, contributed=()), offsets


def _deliver(federation: Federation, without: Collection[str] = ()) -> dict[str, str]:
    """Send the final backbones. Returns the reason for each lab that does not hold them."""
    history, left_out = federation.history, federation.enrol()
    (alike, offsets), requests = _delivery(federation), {}
    kept = [summary.summed for summary in history.rounds if summary.fate == "kept"]
    for lab in sorted(offsets.keys() & federation.presence.present().keys() - {*history.receipts, *without}):
        contributed = tuple(n for n in history.limits if any(lab in s.get(f"projection/{n}", ()) for s in kept))
        requests[lab] = alike.model_copy(update={"offsets": offsets[lab], "contributed": contributed})
    left_out |= explained(federation.exchange.ask(requests, Receipt, history.receipts.__setitem__))
    federation.name(left_out, "the final backbones")
    federation.save()
    return left_out


def _review(federation: Federation) -> None:
    """Check the last round's result as each earlier one was checked. If it collapsed, it must be delivered anew."""
    history = federation.history
    review = messages.Review(after=history.after, delivered=_delivery(federation)[0].identity)
    labs = [lab for lab in history.receipts if history.shared_by(lab)]
    total = fusion_tuning.sum_counts(federation, review, labs, rounds.health_layout(federation), {})
    if total and rounds.collapsed(federation, total):
        history.receipts = {}
    else:
        history.reviewed, federation.state.good = True, None
        history.final_score = rounds.score_of(total) if total else (0, 0)
    federation.save()


def _finish(federation: Federation, tuned: Tuning, without: Collection[str]) -> dict[str, str]:
    history, present = federation.history, federation.presence.present()
    requests = {
        lab: messages.Finish(tuning=tuned, rounds=history.rounds, traffic=history.traffic[lab])
        for lab in federation.members()
        if lab in history.receipts and lab not in (*history.finished, *without) and lab in present
    }

    def accept(lab: str, _: Done) -> None:
        history.finished.append(lab)
        federation.save()
        advance()

    with federation.progress.bar("Testing and exporting", len(requests)) as advance:
        left_out = explained(federation.exchange.ask(requests, Done, accept))
    federation.name(left_out, "the export")
    return left_out
