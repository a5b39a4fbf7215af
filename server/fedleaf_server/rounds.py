"""One round: sum the labs' changes, check the sum, and apply it or go back to the last good weights."""

import itertools
from collections.abc import Callable, Collection
from typing import get_args

import numpy as np

from fedleaf_common import schedule, updates
from fedleaf_common.classes import names
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Failure
from fedleaf_common.results import RoundSummary
from fedleaf_server import collapse
from fedleaf_server.aggregation import fedavg
from fedleaf_server.aggregation.plain import Aggregate, Layout, LostError, Query, TooFewError
from fedleaf_server.checkpoint import Backbones
from fedleaf_server.federation import Federation


def run_round(federation: Federation, number: int, advance: Callable[[], None]) -> None:
    """Ask until enough labs answer, then store the round. Labs that failed are not asked again if the rest suffice."""
    history, presence, label = federation.history, federation.presence, f"round {number}"
    failed: dict[str, str] = {}
    for failures in itertools.count(1):
        unenrolled = {} if federation.aggregator.begun(label) else _await_quorum(federation, label)
        query, request = _query(federation, number, failed, advance)
        try:
            with federation.exchange.one_round():
                total = federation.aggregator.sum(query)
            summary = _settle(federation, request, total, unenrolled | failed | total.left_out)
            break
        except LostError as error:
            federation.progress.note(f"Round {number} is lost: too few of its labs could unmask it.")
            summary = RoundSummary(
                number=number, left_out=error.left_out, server_steps={}, validation=(0, 0), fate="lost"
            )
            break
        except TooFewError as error:
            failed |= error.left_out
            rest = query.questions.keys() & presence.present().keys() - failed.keys()
            if not error.left_out or len(rest) < presence.quorum:
                federation.name(unenrolled | failed, label)
                hint = " If labs need longer, raise --deadline." * (Failure.SILENT.explanation in failed.values())
                hint = hint if failed else " A sum needs three labs, unless all join with --allow-two-labs."
                presence.wait(f"Too few labs completed {label}.{hint}", failures=failures)
                failed = {}
    federation.name(summary.left_out, label)
    history.rounds.append(summary)
    federation.save()
    federation.aggregator.forget(label)
    federation.job.on_round(number, federation.state.current.offsets)


def health_layout(federation: Federation) -> Layout:
    """The arrays by which weights are judged."""
    layout: Layout = {"validation": (np.int64, (2,))}
    if "fall" in health_groups(federation):
        layout["fall"] = (np.int64, (1,))
    return layout


def health_groups(federation: Federation) -> dict[str, list[str]]:
    """The labs that give their fall. One that masks its values, or has a privacy budget, gives only its counts."""
    if federation.job.masked:
        return {}
    return {"fall": [lab for lab, enrolled in federation.history.labs.items() if not enrolled.profile.noise]}


def collapsed(federation: Federation, total: Aggregate) -> bool:
    """Judge the current weights by their summed score. Remember them if good, and take them back if they collapsed."""
    state, history = federation.state, federation.history
    if history.after == history.good_after:
        return False
    health = _health(federation, total)
    if health == "good":
        state.good, history.good_after = state.current, history.after
    if health != "collapsed" or state.good is None or history.good_after is None:
        return False
    state.current = state.good
    history.rounds = [
        s.model_copy(update={"fate": "undone"}) if s.number > history.good_after and s.fate == "kept" else s
        for s in history.rounds
    ]
    back = f"after round {history.good_after}" if history.good_after else "that the run began with"
    federation.progress.note(f"The summed validation score collapsed. Going back to the weights {back}.")
    return True


def _health(federation: Federation, total: Aggregate) -> collapse.Health:
    """Judge the weights by the same labs' earlier counts, or else by any labs'.

    The counts of sampled labs differ with the labs, however good the weights. So they are judged by each lab's own
    fall, or where labs give none, against the same labs only.
    """
    history, sampled = federation.history, federation.job.sample is not None
    if sampled and (falls := total.summed.get("fall")):
        return collapse.judge_fall(int(total.arrays["fall"][0]) / len(falls))
    sound = [summary for summary in history.rounds if summary.validation[1] > 0 and not summary.collapsed]
    alike = [summary for summary in sound if summary.counted == total.counted]
    if not total.counted or (sampled and sound and not alike):
        return "doubtful"
    earlier = alike or sound
    noise = sum(history.labs[lab].profile.noise ** 2 for lab in total.counted)
    return collapse.judge(score_of(total), [summary.validation for summary in earlier], noise)


def _await_quorum(federation: Federation, label: str) -> dict[str, str]:
    presence, history = federation.presence, federation.history
    while True:
        unenrolled, present = federation.enrol(), presence.present()
        sharing = [lab for lab in federation.members() if history.shared_by(lab)]
        here = [lab for lab in sharing if lab in present]
        needed = presence.quorum
        if len(here) >= needed:
            return unenrolled
        absent = [lab for lab in sharing if lab not in present]
        remedy = f"Absent: {', '.join(absent)}." if absent else "Invite another lab."
        presence.wait(f"{label.capitalize()} needs {needed} labs, and has {len(here)}. {remedy}")


def _query(
    federation: Federation, number: int, without: Collection[str], advance: Callable[[], None]
) -> tuple[Query, messages.Train]:
    history, lr_scale = federation.history, schedule.lr_scale(number, federation.plan.rounds)
    alike, offsets = federation.weights()
    sampled = federation.job.sample(number) if federation.job.sample else history.labs
    request = messages.Train(
        **alike,
        offsets={},
        number=number,
        limits={name: reach * lr_scale for name, reach in history.limits.items()},
        levels=updates.levels_for(sum(history.labs[lab].profile.weight for lab in sampled if lab in history.labs)),
    )
    layout: Layout = {**health_layout(federation), "trained": (np.int16, (names.SKETCH_SLOTS,))}
    groups = health_groups(federation)
    for name in history.limits:
        for part, span in history.pins[name].parts.items():
            array = f"{part}/{name}"
            layout |= {array: (updates.INTEGER, (span.stop - span.start,)), f"energy/{array}": (np.int64, (1,))}
            groups[array] = groups[f"energy/{array}"] = history.holders(name, part)
    # Labs that can later tune together are asked side by side, which puts them in the same circles.
    kinds = {lab: (history.labs[lab].profile.noise > 0, history.labs[lab].profile.members) for lab in offsets}
    asked = set(sampled) - set(without)
    labs = [lab for lab in sorted(kinds, key=kinds.__getitem__) if history.shared_by(lab) and lab in asked]
    variants = {tuple(own): request.model_copy(update={"offsets": own}) for own in offsets.values()}
    questions = {lab: variants[tuple(offsets[lab])] for lab in labs}
    needs = [f"projection/{name}" for name in history.limits]
    return Query(request.label, questions, layout, needs, groups, federation.presence.quorum, advance), request


def _settle(
    federation: Federation, request: messages.Train, total: Aggregate, left_out: dict[str, str]
) -> RoundSummary:
    history = federation.history
    sums = {name: parts for name in history.limits if (parts := _parts(federation, total, name))}
    summary = RoundSummary(
        number=request.number,
        left_out=left_out,
        server_steps={},
        validation=(0, 0),
        fate="oversized",
        after=request.after,
        summed={array: labs for array, labs in total.summed.items() if not array.startswith("energy/")},
    )
    sized = ((list(parts.values()), history.pins[name].length) for name, parts in sums.items())
    if not all(fedavg.plausible(parts, levels=request.levels, size=size) for parts, size in sized):
        federation.progress.note(f"Round {request.number} is discarded: its sum is larger than clipping allows.")
        return summary
    summary = summary.model_copy(update={"validation": score_of(total), "counted": total.counted})
    if collapsed(federation, total):
        return summary.model_copy(update={"fate": "undone", "collapsed": True})
    current, steps = federation.state.current, {}
    offsets = dict(current.offsets)
    for name, parts in sums.items():
        steps[name] = fedavg.server_step(list(parts.values()), at_most=federation.plan.max_server_step)
        offsets[name] = offsets[name].copy()
        for part, summed in parts.items():
            mean = fedavg.weighted_mean(summed, levels=request.levels, limit=request.limits[name])
            offsets[name][history.pins[name].parts[part]] += np.float32(steps[name]) * mean
    trained = current.trained.copy()
    if total.counted and sums.keys() >= set(request.naming):
        trained[total.arrays["trained"] != 0] = 1
    federation.state.current = Backbones(offsets, trained)
    return summary.model_copy(update={"fate": "kept", "server_steps": steps})


def _parts(federation: Federation, total: Aggregate, backbone: str) -> dict[messages.Part, fedavg.Summed]:
    return {
        part: fedavg.Summed(
            change=total.arrays[array],
            energy=int(total.arrays[f"energy/{array}"][0]),
            weight=sum(federation.history.labs[lab].profile.weight for lab in total.summed[array]),
        )
        for part in get_args(messages.Part)
        if (array := f"{part}/{backbone}") in total.summed
    }


def score_of(total: Aggregate) -> collapse.Score:
    right, scored = total.arrays["validation"].tolist() if total.counted else (0, 0)
    return right, scored
