"""Judging the current weights by the labs' summed validation score, and going back if they have collapsed."""

import numpy as np

from fedleaf_common.updates import FALL, VALIDATION
from fedleaf_server import collapse
from fedleaf_server.aggregation.plain import Aggregate, Layout
from fedleaf_server.federation import Federation


def health_layout(federation: Federation) -> Layout:
    """Return the type and shape of the arrays by which weights are judged."""
    layout: Layout = {VALIDATION: (np.int64, (2,))}
    if FALL in health_groups(federation):
        layout[FALL] = (np.int64, (1,))
    return layout


def health_groups(federation: Federation) -> dict[str, list[str]]:
    """Return the labs that say how far their accuracy fell. Under masks or a privacy budget, none does."""
    if federation.job.masked:
        return {}
    return {FALL: [lab for lab, enrolled in federation.history.labs.items() if not enrolled.profile.noise]}


def score_of(total: Aggregate) -> collapse.Score:
    """Return the summed (right, scored) validation count, or zeros if no lab gave one."""
    if not total.counted:
        return 0, 0
    right, scored = total.arrays[VALIDATION].tolist()
    return right, scored


def roll_back_if_collapsed(federation: Federation, total: Aggregate) -> bool:
    """Go back to the last good weights if the current ones have collapsed, and return whether that happened.

    Weights that are judged good become those to go back to.
    """
    state = federation.state
    history = federation.history
    if history.after == history.good_after:
        return False
    health = _health(federation, total)
    if health == "good":
        state.mark_good()
    if health != "collapsed" or state.good is None:
        return False
    state.roll_back()
    back = f"after round {history.good_after}" if history.good_after else "that the run began with"
    federation.progress.warn(f"The summed validation score collapsed. Going back to the weights {back}.")
    return True


def _health(federation: Federation, total: Aggregate) -> collapse.Health:
    """Judge the weights by the same labs' earlier counts, or else by any labs'.

    The counts of sampled labs differ with the labs, however good the weights. So they are judged by each lab's own
    fall, or where labs give none, against the same labs only.
    """
    history = federation.history
    sampled = federation.job.sample is not None
    if sampled and (falls := total.summed.get(FALL)):
        return collapse.judge_fall(int(total.arrays[FALL][0]) / len(falls))
    sound = [summary for summary in history.rounds if summary.validation[1] > 0 and not summary.collapsed]
    by_same_labs = [summary for summary in sound if summary.counted == total.counted]
    if not total.counted or (sampled and sound and not by_same_labs):
        return "doubtful"
    noise = sum(history.labs[lab].profile.noise ** 2 for lab in total.counted)
    return collapse.judge(score_of(total), [summary.validation for summary in by_same_labs or sound], noise)
