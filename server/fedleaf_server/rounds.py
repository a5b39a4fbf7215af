"""One round: sum the labs' updates, check the sum, then take the strategy's step or go back to good weights."""

from collections.abc import Callable, Collection

import numpy as np

from fedleaf_common import schedule, updates
from fedleaf_common.arrays import Integers
from fedleaf_common.classes import names
from fedleaf_common.protocol import messages
from fedleaf_common.results import RoundSummary
from fedleaf_common.updates import UpdateKey
from fedleaf_server import quorum, rollback
from fedleaf_server.aggregation.decoding import RoundUpdates
from fedleaf_server.aggregation.plain import Layout, LostError, Query
from fedleaf_server.checkpoint import Backbones
from fedleaf_server.federation import Federation
from fedleaf_server.labs.exchange import explained


def run_round(federation: Federation, round_number: int, advance: Callable[[], None]) -> None:
    """Train one round and store it. `advance` is called as each lab's update arrives."""
    label = f"round {round_number}"

    def query_without(failed: Collection[str]) -> Query:
        query = _query(federation, round_number, failed, advance)
        federation.rule.begin_round(round_number, federation.state.current, list(query.questions))
        return query

    try:
        total, left_out = quorum.collect(federation, label, query_without)
    except LostError as error:
        federation.progress.warn(f"Round {round_number} is lost: too few of its labs could unmask it.")
        left_out = error.left_out
        summary = RoundSummary(number=round_number, left_out={}, server_steps={}, validation=(0, 0), fate="lost")
    else:
        summary = _check_and_apply(
            federation, RoundUpdates(_request(federation, round_number), total, federation.history)
        )
    federation.report_left_out(left_out, label)
    federation.history.record_round(
        summary.model_copy(update={"left_out": explained(left_out), "strategy": federation.rule.description})
    )
    federation.save()
    federation.aggregator.forget(label)
    federation.job.on_round(round_number, federation.state.current.offsets)


def _sampled(federation: Federation, round_number: int) -> Collection[str]:
    return federation.job.sample(round_number) if federation.job.sample else federation.history.labs


def _request(federation: Federation, round_number: int) -> messages.Train:
    """The part of a round's request that is the same for all labs. Solving has no learning rate to fall."""
    history = federation.history
    lr_scale = schedule.lr_scale(round_number, federation.plan.rounds)
    sampled = [lab for lab in _sampled(federation, round_number) if lab in history.labs]
    weights = {lab: history.labs[lab].profile.weight for lab in sampled}
    solutions = [key for key in history.update_keys if key.part == "solution"]
    return messages.Train(
        **federation.state.weights()[0],
        offsets={},
        number=round_number,
        score=history.latest_score,
        limits={n: reach if history.pins[n].is_solved else reach * lr_scale for n, reach in history.limits.items()},
        levels=updates.levels_for(sum(weights.values())),
        solving={key.backbone: sum(weights.get(lab, 0) for lab in history.holders(key)) for key in solutions},
    )


def _query(federation: Federation, round_number: int, without: Collection[str], advance: Callable[[], None]) -> Query:
    history = federation.history
    request = _request(federation, round_number)
    offsets = federation.weights()[1]
    asked = (offsets.keys() & set(_sampled(federation, round_number))) - set(without)
    labs = [lab for lab in quorum.in_circle_order(federation, asked) if history.shared_by(lab)]
    variants = {tuple(own): request.model_copy(update={"offsets": own}) for own in offsets.values()}
    layout, groups = _arrays_to_sum(federation)
    return Query(
        label=request.label,
        questions={lab: variants[tuple(offsets[lab])] for lab in labs},
        layout=layout,
        needs=[UpdateKey(history.pins[name].last_part, name).change for name in history.limits],
        groups=groups,
        quorum=federation.presence.quorum,
        advance=advance,
        keep_each=federation.rule.needs_each_update,
    )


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
