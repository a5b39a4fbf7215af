"""Summing validation counts of the delivered backbones, and tuning the fusion on them."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedleaf_common.arrays import Integers
from fedleaf_common.fusion import selection, tuning
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.protocol import messages
from fedleaf_common.protocol.messages import Question, Receipt
from fedleaf_common.results import Tuning
from fedleaf_common.updates import COUNTS
from fedleaf_server import rollback
from fedleaf_server.aggregation.plain import Aggregate, Layout, LostError, Query, TooFewError
from fedleaf_server.checkpoint import History
from fedleaf_server.federation import Federation
from fedleaf_server.labs.exchange import LeftOut, explained

_COUNT_ATTEMPTS = 3


def sum_counts(
    federation: Federation,
    question: Question,
    labs: Collection[str],
    layout: Layout,
    *,
    groups: Mapping[str, Collection[str]] | None = None,
    advance: Callable[[], None] = lambda: None,
) -> tuple[Aggregate | None, LeftOut]:
    """Return a sum of counts, or None if too few labs give them, and the labs not to ask again.

    The run can go on without the sum, so absent labs get little time. `Query` explains `groups` and `advance`.
    """
    if not labs:
        return None, {}
    groups = groups or {name: group for name, group in rollback.health_groups(federation).items() if name in layout}
    query = Query(question.label, dict.fromkeys(sorted(labs), question), layout, layout.keys(), groups, advance=advance)
    left_out: LeftOut = {}
    for _ in range(_COUNT_ATTEMPTS):
        federation.presence.gather(set(labs))
        try:
            total = federation.aggregator.sum(query)
            return total, total.left_out
        except LostError as error:
            return None, error.left_out
        except TooFewError as error:
            left_out = error.left_out
            if not left_out:
                break
    return None, left_out


def tune(federation: Federation, delivered: str) -> Tuning:
    """Return the fusion that does best on the summed validation counts, with all that were tried.

    It is tuned over the labs that have the most common list of members. The others choose a fusion by themselves.
    One member leaves nothing to tune.
    """
    receipt, labs = _commonest_ensemble(federation.history)
    if len(receipt.members) == 1:
        return _untuned(receipt.members)
    with federation.progress.bar("Tuning the fusion", tuning.MAX_EXCHANGES) as advance:
        scorer = _Scorer(federation, delivered, labs, advance)
        fixed = selection.fixed_candidates(receipt.members, scorer.score_members(len(receipt.members)))
        trials = selection.trials_of(fixed, scorer.score_fusions(list(fixed.values())))
        trials += tuning.tune_weights(trials, scorer.score_comparably, receipt.fusion, federation.plan.seed)
    federation.report_left_out(scorer.left_out, "fusion tuning")
    return Tuning(
        trials=trials,
        chosen=selection.choose(trials, receipt.fusion.rule).name,
        exchanges=len(scorer.counted),
        candidates=sum(scorer.batch_sizes),
        left_out=explained(scorer.left_out),
        backbones=list(receipt.members),
    )


def _untuned(members: Sequence[str]) -> Tuning:
    """The soft vote, for which no lab was asked anything."""
    fixed = selection.fixed_candidates(members, np.zeros((len(members), selection.MEMBER_COLUMNS), np.int64))
    soft_vote, *_ = selection.trials_of(fixed, np.zeros((len(fixed), len(selection.COUNT_COLUMNS)), np.int64))
    return Tuning(
        trials=[soft_vote], chosen=soft_vote.name, exchanges=0, candidates=0, left_out={}, backbones=list(members)
    )


def _commonest_ensemble(history: History) -> tuple[Receipt, list[str]]:
    """The receipt that most labs gave, and those of them that have validation counts to give."""
    given = {lab: receipt.model_copy(update={"calibrates": False}) for lab, receipt in sorted(history.receipts.items())}
    able = {lab: receipt for lab, receipt in given.items() if receipt.tunes}
    receipts = list((able or given).values()) or [Receipt(tunes=False, members=tuple(history.limits))]
    commonest = Counter(receipts).most_common(1)[0][0]
    return commonest, [lab for lab, receipt in able.items() if receipt == commonest]


@dataclass
class _Scorer:
    """Asks labs for the counts of one tuning. `counted` names the labs behind each sum so far."""

    federation: Federation
    delivered: str
    labs: list[str]
    advance: Callable[[], None]
    counted: list[list[str]] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)
    left_out: LeftOut = field(default_factory=dict)

    def score_members(self, members: int) -> Integers:
        """Return a row of counts for each member. Only the labs in this sum are asked again."""
        counts = self._sum(messages.ScoreMembers(delivered=self.delivered), members, selection.MEMBER_COLUMNS)
        self.labs = self.counted[-1]
        return counts

    def score_fusions(self, candidates: list[Fusion]) -> Integers:
        """Return a row of counts for each candidate."""
        self.batch_sizes.append(len(candidates))
        question = messages.ScoreFusions(
            delivered=self.delivered, number=len(self.batch_sizes), candidates=tuple(candidates)
        )
        return self._sum(question, len(candidates), len(selection.COUNT_COLUMNS))

    def score_comparably(self, candidates: list[Fusion]) -> Integers | None:
        """Return the candidates' counts, or None if they come from other labs than the last sum did."""
        counts = self.score_fusions(candidates)
        return counts if self.counted[-1] == self.counted[-2] else None

    def _sum(self, question: Question, *shape: int) -> Integers:
        """The summed counts, or zeros if there are none to use."""
        asked = [lab for lab in self.labs if lab not in self.left_out]
        total, left_out = sum_counts(self.federation, question, asked, {COUNTS: (np.int64, shape)})
        self.left_out |= left_out
        self.advance()
        if total is None or not total.counted or total.arrays[COUNTS].min() < 0:
            self.counted.append([])
            return np.zeros(shape, np.int64)
        self.counted.append(total.counted)
        return total.arrays[COUNTS]
