"""One run from the server's side: rounds, delivery, fusion tuning, and the word to finish."""

import shutil
from collections import Counter
from collections.abc import Collection

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedleaf_common import fusion_choice, messages
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion import Fusion
from fedleaf_common.messages import Done, Failure, Question, Receipt
from fedleaf_common.results import Tuning
from fedleaf_server import rounds, tuning
from fedleaf_server.exchange import explained
from fedleaf_server.federation import SUMS_FOLDER, Federation, Job
from fedleaf_server.sums import Layout, LostError, Query, TooFewError, Total

_COUNT_ATTEMPTS = 3
_LAST_CALLS = 10


def server_app(job: Job) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        _run(Federation(job, grid))

    return app


def _run(federation: Federation) -> None:
    history, attendance = federation.history, federation.attendance
    federation.begin()
    _train(federation)
    if history.tuning is None:
        while not history.reviewed:
            attendance.gather(set(federation.members()))
            _deliver(federation)
            _review(federation)
        history.tuning = _tune(federation)
        federation.save()
    shutil.rmtree(federation.job.folder / SUMS_FOLDER, ignore_errors=True)
    silent = Failure.SILENT.explanation
    refused: dict[str, str] = {}
    for _ in range(_LAST_CALLS):
        waiting = attendance.members().keys() - {*history.finished, *refused}
        if not attendance.await_any(waiting):
            break
        failures = _deliver(federation, without=refused) | _finish(federation, history.tuning, without=refused)
        refused |= {lab: why for lab, why in failures.items() if why != silent}
    history.unfinished = {lab: refused.get(lab, silent) for lab in attendance.members() if lab not in history.finished}
    history.ended = True
    federation.save()


def _train(federation: Federation) -> None:
    history, total, labs = federation.history, federation.plan.rounds, len(federation.history.labs)
    with federation.progress.bar("Federated rounds", total * labs, len(history.rounds) * labs) as advance:
        for number in range(len(history.rounds) + 1, total + 1):
            rounds.run_round(federation, number, advance)
    if not any(summary.server_steps for summary in history.rounds):
        raise FedleafError("No round's sum passed its checks, so nothing was learned. Start a new run.")


def _delivery(federation: Federation) -> tuple[messages.Deliver, dict[str, dict[str, Floats]]]:
    """What all labs get alike, and each one's offsets."""
    alike, offsets = federation.weights()
    return messages.Deliver(**alike, offsets={}, trained=federation.state.current.trained, contributed=()), offsets


def _deliver(federation: Federation, without: Collection[str] = ()) -> dict[str, str]:
    """Send the final backbones. Returns the reason for each lab that does not hold them."""
    history, left_out = federation.history, federation.enrol()
    (alike, offsets), requests = _delivery(federation), {}
    kept = [summary.summed for summary in history.rounds if summary.fate == "kept"]
    for lab in sorted(offsets.keys() & federation.attendance.present().keys() - {*history.delivered, *without}):
        contributed = tuple(n for n in history.limits if any(lab in s.get(f"projection/{n}", ()) for s in kept))
        requests[lab] = alike.model_copy(update={"offsets": offsets[lab], "contributed": contributed})

    def accept(lab: str, receipt: Receipt) -> None:
        history.delivered.append(lab)
        history.tuners += [lab] if receipt.tunes else []

    left_out |= explained(federation.exchange.ask(requests, Receipt, accept))
    federation.name(left_out, "the final backbones")
    federation.save()
    return left_out


def _review(federation: Federation) -> None:
    """Check the last round's result as each earlier one was checked. If it collapsed, it must be delivered anew."""
    history, review = (
        federation.history,
        messages.Review(after=federation.history.after, delivered=_delivery(federation)[0].identity),
    )
    labs = [lab for lab in history.delivered if history.shared_by(lab)]
    total = _count(federation, review, labs, rounds.HEALTH, {})
    if total and rounds.collapsed(federation, total):
        history.delivered, history.tuners = [], []
    else:
        history.reviewed, federation.state.good = True, None
        history.final_score = rounds.score_of(total) if total else (0, 0)
    federation.save()


def _count(
    federation: Federation, question: Question, labs: Collection[str], layout: Layout, left_out: dict[str, str]
) -> Total | None:
    """A sum of counts over the labs that give them. The run goes on without it, so absent labs get little time."""
    groups = {name: group for name, group in rounds.health_groups(federation).items() if name in layout}
    for _ in range(_COUNT_ATTEMPTS):
        asked = {lab: question for lab in sorted(labs) if lab not in left_out}
        if not asked:
            break
        query = Query(question.label, asked, layout, layout.keys(), groups)
        federation.attendance.gather(set(asked))
        try:
            total = federation.summer.sum(query)
            left_out |= total.left_out
            return total
        except LostError as error:
            left_out |= error.left_out
            break
        except TooFewError as error:
            reasons = error.left_out
            if not reasons:
                break
    else:
        left_out |= reasons
    return None


def _tune(federation: Federation) -> Tuning:
    """Over the labs that have the most common list of members. The others choose a fusion by themselves."""
    history, batches, delivered = federation.history, [], _delivery(federation)[0].identity
    members = {lab: tuple(history.labs[lab].profile.pins) for lab in sorted(history.tuners or history.delivered)}
    backbones = Counter(members.values()).most_common(1)[0][0] if members else tuple(history.limits)
    labs = [lab for lab in history.tuners if members[lab] == backbones]
    left_out: dict[str, str] = {}
    counted: list[list[str]] = []

    def summed(question: Question, *shape: int) -> Integers:
        asked = counted[0] if counted else labs
        total = _count(federation, question, asked, {"counts": (np.int64, shape)}, left_out)
        advance()
        usable = total is not None and bool(total.counted) and total.arrays["counts"].min() >= 0
        counted.append(total.counted if total and usable else [])
        return total.arrays["counts"] if total and usable else np.zeros(shape, np.int64)

    def score(candidates: list[Fusion]) -> Integers:
        batches.append(len(candidates))
        question = messages.ScoreFusions(delivered=delivered, number=len(batches), candidates=tuple(candidates))
        return summed(question, len(candidates), len(fusion_choice.COUNT_COLUMNS))

    def score_over_same_labs(candidates: list[Fusion]) -> Integers | None:
        counts = score(candidates)
        return counts if counted[-1] == counted[-2] else None

    with federation.progress.bar("Tuning the fusion", tuning.MAX_EXCHANGES) as advance:
        sums = summed(messages.ScoreMembers(delivered=delivered), len(backbones), fusion_choice.MEMBER_COLUMNS)
        fixed = fusion_choice.fixed_candidates(backbones, sums)
        trials = fusion_choice.trials_of(fixed, score(list(fixed.values())))
        if tuning.worth_tuning(trials):
            trials += tuning.tune_weights(trials, score_over_same_labs, federation.plan.seed)
    federation.name(left_out, "fusion tuning")
    return Tuning(
        trials=trials,
        chosen=fusion_choice.choose(trials).name,
        exchanges=1 + len(batches),
        candidates=sum(batches),
        left_out=left_out,
        backbones=list(backbones),
    )


def _finish(federation: Federation, tuned: Tuning, without: Collection[str]) -> dict[str, str]:
    history, present = federation.history, federation.attendance.present()
    requests = {
        lab: messages.Finish(tuning=tuned, rounds=history.rounds, traffic=history.traffic[lab])
        for lab in federation.members()
        if lab in history.delivered and lab not in (*history.finished, *without) and lab in present
    }

    def accept(lab: str, _: Done) -> None:
        history.finished.append(lab)
        federation.save()
        advance()

    with federation.progress.bar("Testing and exporting", len(requests)) as advance:
        left_out = explained(federation.exchange.ask(requests, Done, accept))
    federation.name(left_out, "the export")
    return left_out
