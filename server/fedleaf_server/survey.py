"""Before the first round of a solved member: the centre and the scale of its features, over all labs together."""

from collections.abc import Collection
from functools import partial

import numpy as np

from fedleaf_common import moments
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol import messages
from fedleaf_common.updates import UpdateKey
from fedleaf_server import quorum
from fedleaf_server.aggregation.plain import Aggregate, Layout, LostError, Query
from fedleaf_server.federation import Federation


def standardise(federation: Federation) -> None:
    """Give each solved member its moments. One that goes on from an earlier run keeps those that it was solved on."""
    state = federation.state
    for number in range(1, messages.MAX_SURVEYS + 1):
        if not state.unsurveyed:
            return
        request = messages.Survey(number=number, pins={name: state.digests[name] for name in state.unsurveyed})
        try:
            total, left_out = quorum.collect(federation, request.label, partial(_query, federation, request))
        except LostError as error:
            left_out = error.left_out
        else:
            _apply(federation, total)
        federation.report_left_out(left_out, request.label)
    if state.unsurveyed:
        raise FedleafError(
            f"Too few labs surveyed the features of {', '.join(state.unsurveyed)}, in {messages.MAX_SURVEYS} tries. "
            "Start a new run (a server: --start-over, with another --seed)."
        )


def _query(federation: Federation, request: messages.Survey, without: Collection[str]) -> Query:
    history = federation.history
    groups = {moments.array_name(name): history.holders(UpdateKey("solution", name)) for name in request.pins}
    widths = {name: history.pins[name].moments.stop // 2 for name in request.pins}
    layout: Layout = {moments.array_name(name): (np.int64, (moments.size(width),)) for name, width in widths.items()}
    labs = (set[str]().union(*groups.values()) & set(federation.enrolled_labs())) - set(without)
    questions = dict.fromkeys(quorum.in_circle_order(federation, labs), request)
    return Query(request.label, questions, layout, layout.keys(), groups, min(federation.presence.quorum, len(labs)))


def _apply(federation: Federation, total: Aggregate) -> None:
    state = federation.state
    for name in state.unsurveyed:
        array = moments.array_name(name)
        if labs := total.summed.get(array):
            weight = sum(state.history.labs[lab].profile.weight for lab in labs)
            state.standardise(name, moments.standardisation(total.arrays[array], weight), labs)
    federation.save()
