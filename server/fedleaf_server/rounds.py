"""One round: sum the labs' updates, check the sum, then take the strategy's step or go back to good weights."""

from collections.abc import Callable, Collection

import numpy as np

from fedleaf_common import schedule, updates
from fedleaf_common.arrays import Integers
from fedleaf_common.classes import names
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Failure
from fedleaf_common.results import RoundSummary
from fedleaf_common.updates import UpdateKey
from fedleaf_server import registration, rollback
from fedleaf_server.aggregation.decoding import RoundUpdates
from fedleaf_server.aggregation.plain import Layout, LostError, Query, TooFewError
from fedleaf_server.checkpoint import Backbones
from fedleaf_server.federation import Federation
from fedleaf_server.labs.exchange import Failures, LeftOut, explained


def run_round(federation: Federation, round_number: int, advance: Callable[[], None]) -> None:
    """Train one round and store it. `advance` is called as each lab's update arrives."""
    label = f"round {round_number}"
    try:
        sent, left_out = _collect(federation, round_number, label, advance)
    except LostError as error:
        federation.progress.warn(f"Round {round_number} is lost: too few of its labs could unmask it.")
        left_out = error.left_out
        summary = RoundSummary(number=round_number, left_out={}, server_steps={}, validation=(0, 0), fate="lost")
    else:
        summary = _check_and_apply(federation, sent)
    federation.report_left_out(left_out, label)
    federation.history.record_round(
        summary.model_copy(update={"left_out": explained(left_out), "strategy": federation.rule.description})
    )
    federation.save()
    federation.aggregator.forget(label)
    federation.job.on_round(round_number, federation.state.current.offsets)


def _collect(
    federation: Federation, round_number: int, label: str, advance: Callable[[], None]
) -> tuple[RoundUpdates, LeftOut]:
    """Ask until enough labs answer. Labs that failed are not asked again if the rest suffice."""
    presence = federation.presence
    failed: LeftOut = {}
    attempt = 0
    while True:
        attempt += 1
        unenrolled = {} if federation.aggregator.begun(label) else _await_quorum(federation, label)
        query, request = _query(federation, round_number, failed, advance)
        federation.rule.begin_round(round_number, federation.state.current, list(query.questions))
        try:
            with federation.exchange.one_round():
                total = federation.aggregator.sum(query)
            return RoundUpdates(request, total, federation.history), {**unenrolled, **failed, **total.left_out}
        except LostError:
            raise
        except TooFewError as error:
            failed |= error.left_out
            rest = query.questions.keys() & presence.present().keys() - failed.keys()
            if not error.left_out or len(rest) < presence.quorum:
                federation.report_left_out({**unenrolled, **failed}, label)
                presence.wait(f"Too few labs completed {label}.{_advice(failed)}", failures=attempt)
                failed = {}


def _advice(failed: LeftOut) -> str:
    if not failed:
        return " A sum needs three labs, unless all join with --allow-two-labs."
    if Failure.SILENT in failed.values():
        return " If labs need longer, raise --deadline."
    return ""


def _await_quorum(federation: Federation, label: str) -> Failures:
    """Wait until enough labs are here, and return why any newcomer could not be enrolled."""
    presence = federation.presence
    while True:
        unenrolled = registration.enrol_newcomers(federation)
        present = presence.present()
        sharing = [lab for lab in federation.enrolled_labs() if federation.history.shared_by(lab)]
        here = [lab for lab in sharing if lab in present]
        needed = presence.quorum
        if len(here) >= needed:
            return unenrolled
        absent = [lab for lab in sharing if lab not in present]
        remedy = f"Absent: {', '.join(absent)}." if absent else "Invite another lab."
        presence.wait(f"{label.capitalize()} needs {needed} labs, and has {len(here)}. {remedy}")


def _query(
    federation: Federation, round_number: int, without: Collection[str], advance: Callable[[], None]
) -> tuple[Query, messages.Train]:
    """The round's query, and the part of its request that is the same for all labs."""
    history = federation.history
    lr_scale = schedule.lr_scale(round_number, federation.plan.rounds)
    for_all, offsets = federation.weights()
    sampled = federation.job.sample(round_number) if federation.job.sample else history.labs
    request = messages.Train(
        **for_all,
        offsets={},
        number=round_number,
        score=history.latest_score,
        limits={name: reach * lr_scale for name, reach in history.limits.items()},
        levels=updates.levels_for(sum(history.labs[lab].profile.weight for lab in sampled if lab in history.labs)),
    )
    # Labs that can later tune the fusion together are asked side by side, so that their counts are summed together.
    kinds = {lab: (history.labs[lab].profile.noise > 0, history.labs[lab].profile.members) for lab in offsets}
    asked = set(sampled) - set(without)
    labs = [lab for lab in sorted(kinds, key=kinds.__getitem__) if history.shared_by(lab) and lab in asked]
    variants = {tuple(own): request.model_copy(update={"offsets": own}) for own in offsets.values()}
    layout, groups = _arrays_to_sum(federation)
    query = Query(
        label=request.label,
        questions={lab: variants[tuple(offsets[lab])] for lab in labs},
        layout=layout,
        needs=[UpdateKey("projection", name).change for name in history.limits],
        groups=groups,
        quorum=federation.presence.quorum,
        advance=advance,
        keep_each=federation.rule.needs_each_update,
    )
    return query, request


def _arrays_to_sum(federation: Federation) -> tuple[Layout, dict[str, list[str]]]:
    """The type and shape of each array in a round's sum, and the labs that have each of those that are no counts."""
    history = federation.history
    layout: Layout = {**rollback.health_layout(federation), updates.TRAINED: (np.int16, (names.SKETCH_SLOTS,))}
    groups = rollback.health_groups(federation)
    for key in history.update_keys:
        span = history.pins[key.backbone].parts[key.part]
        layout[key.change] = (updates.INTEGER, (span.stop - span.start,))
        layout[key.energy] = (np.int64, (1,))
        groups[key.change] = groups[key.energy] = history.holders(key)
    return layout, groups


def _check_and_apply(federation: Federation, sent: RoundUpdates) -> RoundSummary:
    """Decide a round's fate: discard its sum, roll back, or take the strategy's step."""
    total = sent.total
    round_number = sent.request.number
    energies = {key.energy for key in sent.keys}
    summary = RoundSummary(
        number=round_number,
        left_out={},
        server_steps={},
        validation=(0, 0),
        fate="oversized",
        after=sent.request.after,
        summed={array: labs for array, labs in total.summed.items() if array not in energies},
    )
    if not sent.are_plausible():
        federation.progress.warn(f"Round {round_number} is discarded: its sum is larger than clipping allows.")
        return summary
    summary = summary.model_copy(update={"validation": rollback.score_of(total), "counted": total.counted})
    if rollback.roll_back_if_collapsed(federation, total):
        return summary.model_copy(update={"fate": "undone", "collapsed": True})
    current = federation.state.current
    step = federation.rule.step(sent, current)
    if sent.keys and not step.offsets:
        federation.progress.warn(f"Round {round_number} is skipped: the strategy gave no new weights.")
        federation.state.advance(Backbones(current.offsets, current.trained, step.strategy_state))
        return summary.model_copy(update={"fate": "skipped"})
    trained = _classes_trained(sent, current)
    federation.state.advance(Backbones(current.offsets | step.offsets, trained, step.strategy_state))
    return summary.model_copy(update={"fate": "kept", "server_steps": step.server_steps})


def _classes_trained(sent: RoundUpdates, current: Backbones) -> Integers:
    """The Bloom filter of trained classes, with this round's if it trained every backbone that the filter covers."""
    trained = current.trained.copy()
    if sent.total.counted and {key.backbone for key in sent.keys} >= set(sent.request.naming):
        trained[sent.total.arrays[updates.TRAINED] != 0] = 1
    return trained
