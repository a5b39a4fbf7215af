"""From the labs' offers to the terms of a masked sum.

A circle is a fixed group of labs whose validation counts are only ever summed together.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from fedleaf_common.secure_sum.terms import Offer, Terms
from fedleaf_server.aggregation.plain import Query


def draw_up(offers: Mapping[str, Offer], query: Query) -> Terms | None:
    """Return the terms of a sum, or None if these labs are too few. It lacks any array that too few of them hold."""
    floor = max((offer.min_labs for offer in offers.values()), default=2)
    if len(offers) < floor:
        return None
    holders = {name: tuple(lab for lab in offers if lab in group) for name, group in query.groups.items()}
    groups = {name: labs for name, labs in holders.items() if len(labs) >= floor}
    circles = deal_circles({lab: offer.circle for lab, offer in offers.items()}, floor)
    terms = Terms(offers=dict(sorted(offers.items())), groups=groups, counts=query.counts, circles=circles)
    return terms if worthwhile(terms, query, offers) else None


def worthwhile(terms: Terms, query: Query, survivors: Collection[str]) -> bool:
    """Return whether these labs may be summed, and their sum would hold something that the query needs."""
    summed = [name for name, labs in terms.groups.items() if set(labs) & set(survivors)]
    if terms.counted(survivors):
        summed += terms.counts
    return terms.allows(survivors) and len(survivors) >= query.quorum and any(name in query.needs for name in summed)


def deal_circles(bound: Mapping[str, tuple[str, ...]], floor: int) -> tuple[tuple[str, ...], ...]:
    """Return the circles whose labs are all here, then new ones from the labs that have none, in the order given.

    New circles are as small as the floor allows, so that one absent lab silences few others.
    """
    free = [lab for lab, circle in bound.items() if not circle]
    circles = []
    for circle in sorted(set(bound.values()) - {()}):
        if len(set(circle)) >= floor and all(lab in free or bound.get(lab) == circle for lab in circle):
            circles.append(circle)
            free = [lab for lab in free if lab not in circle]
    count = len(free) // floor
    circles += [tuple(sorted(free[i * len(free) // count : (i + 1) * len(free) // count])) for i in range(count)]
    return tuple(circles)


def without_distrust(distrusted: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Return the labs to leave out, and why, so that each of the rest accepts the keys of all the others."""
    pairs = [(lab, peer) for lab, peers in distrusted.items() for peer in peers if peer in distrusted]
    left_out = {}
    while pairs:
        worst = Counter([*(peer for _, peer in pairs), *(lab for lab, _ in pairs)]).most_common(1)[0][0]
        left_out[worst] = _reason([a for a, b in pairs if b == worst], [b for a, b in pairs if a == worst])
        pairs = [pair for pair in pairs if worst not in pair]
    return left_out


def _reason(doubters: Sequence[str], doubted: Sequence[str]) -> str:
    if doubters:
        return f"its key awaits `fedleaf client trust` at {', '.join(sorted(doubters))}"
    return f"it has not accepted the keys of {', '.join(sorted(doubted))}"
