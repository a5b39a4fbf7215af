"""Summing validation counts of the delivered backbones, and tuning the fusion on them."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from fedleaf_common.arrays import Integers
from fedleaf_common.fusion import selection, tuning
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Question, Receipt
from fedleaf_common.results import Tuning
from fedleaf_server import rounds
from fedleaf_server.aggregation.plain import Aggregate, Layout, LostError, Query, TooFewError
from fedleaf_server.federation import Federation

_COUNT_ATTEMPTS = 3


def sum_counts(
    federation: Federation, question: Question, labs: Collection[str], layout: Layout, left_out: dict[str, str]
) -> Aggregate | None:
    """A sum of counts over the labs that give them. The run goes on without it, so absent labs get little time."""
    groups = {name: group for name, group in rounds.health_groups(federation).items() if name in layout}
    for _ in range(_COUNT_ATTEMPTS):
        asked = {lab: question for lab in sorted(labs) if lab not in left_out}
        if not asked:
            break
        query = Query(question.label, asked, layout, layout.keys(), groups)
        federation.presence.gather(set(asked))
        try:
            total = federation.aggregator.sum(query)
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


def tune(federation: Federation, delivered: str) -> Tuning:
    """Over the labs that have the most common list of members. The others choose a fusion by themselves."""
    history, batches = federation.history, []
    able = {lab: receipt for lab, receipt in sorted(history.receipts.items()) if receipt.tunes}
    kinds = Counter((able or history.receipts).values()) or Counter(
        [Receipt(tunes=False, members=tuple(history.limits))]
    )
    kind = kinds.most_common(1)[0][0]
    backbones, labs = kind.members, [lab for lab, receipt in able.items() if receipt == kind]
    left_out: dict[str, str] = {}
    counted: list[list[str]] = []

    def summed(question: Question, *shape: int) -> Integers:
        asked = counted[0] if counted else labs
        total = sum_counts(federation, question, asked, {"counts": (np.int64, shape)}, left_out)
        advance()
        usable = total is not None and bool(total.counted) and total.arrays["counts"].min() >= 0
        counted.append(total.counted if total and usable else [])
        return total.arrays["counts"] if total and usable else np.zeros(shape, np.int64)

    def score(candidates: list[Fusion]) -> Integers:
        batches.append(len(candidates))
        question = messages.ScoreFusions(delivered=delivered, number=len(batches), candidates=tuple(candidates))
        return summed(question, len(candidates), len(selection.COUNT_COLUMNS))

    def score_over_same_labs(candidates: list[Fusion]) -> Integers | None:
        counts = score(candidates)
        return counts if counted[-1] == counted[-2] else None

    with federation.progress.bar("Tuning the fusion", tuning.MAX_EXCHANGES) as advance:
        sums = summed(messages.ScoreMembers(delivered=delivered), len(backbones), selection.MEMBER_COLUMNS)
        fixed = selection.fixed_candidates(backbones, sums)
        trials = selection.trials_of(fixed, score(list(fixed.values())))
        trials += tuning.tune_weights(trials, score_over_same_labs, kind.fusion, federation.plan.seed)
    federation.name(left_out, "fusion tuning")
    return Tuning(
        trials=trials,
        chosen=selection.choose(trials, kind.fusion.rule).name,
        exchanges=1 + len(batches),
        candidates=sum(batches),
        left_out=left_out,
        backbones=list(backbones),
    )
