"""Sums over labs. Each contribution's form is checked; its values are only ever seen in the total."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fedleaf_common.arrays import Integers
from fedleaf_common.protocol.messages import Contribution, Failure, LabError, Question, expect
from fedleaf_server.labs.exchange import Exchange, explained

Layout = dict[str, tuple[type[np.integer[Any]], tuple[int, ...]]]


@dataclass(frozen=True)
class Query:
    """One question for each lab, and the type and shape of each array to sum.

    `groups` names the labs that have each array that is new in every sum. The other arrays in `layout` hold counts.
    A sum is worth taking if it has at least one of the arrays in `needs`.
    """

    label: str
    questions: Mapping[str, Question]
    layout: Layout
    needs: Collection[str]
    groups: Mapping[str, Collection[str]] = field(default_factory=dict)
    quorum: int = 1
    advance: Callable[[], None] = lambda: None

    @property
    def counts(self) -> tuple[str, ...]:
        return tuple(name for name in self.layout if name not in self.groups)


@dataclass(frozen=True)
class Aggregate:
    """`summed` names the labs behind each array that has a group, and `counted` those behind the counts.

    Arrays that no lab is behind are absent.
    """

    arrays: dict[str, Integers]
    summed: dict[str, list[str]]
    counted: list[str]
    left_out: dict[str, str]


class TooFewError(Exception):
    """Too few labs answered, and nothing was revealed. The query may be asked again."""

    def __init__(self, left_out: Mapping[str, str]) -> None:
        super().__init__()
        self.left_out = dict(left_out)


class LostError(TooFewError):
    """The labs have answered this query once, and will not again."""


class Aggregator(Protocol):
    def sum(self, query: Query) -> Aggregate: ...

    def begun(self, label: str) -> bool:
        """Whether labs have already been asked to unmask this query, so that it must be asked unchanged."""

    def forget(self, label: str) -> None:
        """Drop what is kept of a query, once its total is safely in the checkpoint."""


class Adder:
    def __init__(self, layout: Layout) -> None:
        self.arrays: dict[str, Integers] = {name: np.zeros(shape, dtype) for name, (dtype, shape) in layout.items()}
        self.labs: list[str] = []

    def add(self, lab: str, contribution: Contribution, names: Collection[str]) -> None:
        """Add all of the named arrays, or raise LabError and add none."""
        if contribution.arrays.keys() != set(names):
            raise LabError(Failure.MALFORMED)
        for name, array in contribution.arrays.items():
            expect(array, self.arrays[name].dtype.type, *self.arrays[name].shape)
        for name, array in contribution.arrays.items():
            self.arrays[name] += array
        self.labs = sorted([*self.labs, lab])


def aggregate_of(
    arrays: Mapping[str, Integers],
    groups: Mapping[str, Collection[str]],
    labs: Sequence[str],
    counted: list[str],
    left_out: dict[str, str],
) -> Aggregate:
    summed = {name: added for name, group in groups.items() if (added := [lab for lab in labs if lab in group])}
    usable = {name: array for name, array in arrays.items() if (name in summed if name in groups else counted)}
    return Aggregate(usable, summed, counted, left_out)


class PlainAggregator:
    """For simulations, where one machine holds all photos anyway. It adds the same integers as the masked sum."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def sum(self, query: Query) -> Aggregate:
        return self._sum(query, Adder(query.layout))

    def _sum(self, query: Query, adder: Adder) -> Aggregate:
        def add(lab: str, contribution: Contribution) -> None:
            query.advance()
            adder.add(lab, contribution, [*query.counts, *(name for name, labs in query.groups.items() if lab in labs)])

        left_out = explained(self._exchange.ask(query.questions, Contribution, add))
        if len(adder.labs) < query.quorum:
            raise TooFewError(left_out)
        return aggregate_of(adder.arrays, query.groups, adder.labs, adder.labs, left_out)

    def begun(self, label: str) -> bool:
        return False

    def forget(self, label: str) -> None:
        """Nothing is kept."""
