"""Sums over labs. Each contribution's form is checked on arrival, and its values only in the total."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from fedleaf_common.arrays import Integers
from fedleaf_common.protocol.messages import Contribution, Failure, LabError, Question, expect
from fedleaf_server.labs.exchange import Exchange, Excluded, LeftOut

Layout = dict[str, tuple[type[np.integer[Any]], tuple[int, ...]]]


@dataclass(frozen=True)
class Query:
    """One question for each lab, and the type and shape of each array to sum.

    `groups` names the labs that have each array that is new in every sum. The other arrays in `layout` hold counts.
    A sum is worth taking if it has at least one of the arrays in `needs`. With `keep_each`, which masks rule out,
    each lab's arrays are kept beside the sum. `advance` is called as each answer arrives.
    """

    label: str
    questions: Mapping[str, Question]
    layout: Layout
    needs: Collection[str]
    groups: Mapping[str, Collection[str]] = field(default_factory=dict)
    quorum: int = 1
    advance: Callable[[], None] = lambda: None
    keep_each: bool = False

    @property
    def counts(self) -> tuple[str, ...]:
        """The names of the arrays that hold counts."""
        return tuple(name for name in self.layout if name not in self.groups)


@dataclass(frozen=True)
class Aggregate:
    """A sum over labs. It lacks the arrays that no lab added to.

    `summed` names the labs behind each array that has a group, and `counted` those behind the counts. `each` holds
    each lab's own arrays, if the query kept them.
    """

    arrays: dict[str, Integers]
    summed: dict[str, list[str]]
    counted: list[str]
    left_out: LeftOut
    each: Mapping[str, Mapping[str, Integers]] = field(default_factory=dict)


class TooFewError(Exception):
    """Too few labs answered, and nothing was revealed. The query may be asked again."""

    def __init__(self, left_out: Mapping[str, Failure | Excluded]) -> None:
        super().__init__()
        self.left_out = dict(left_out)


class LostError(TooFewError):
    """The labs have answered this query once, and will not again."""


class Aggregator(Protocol):
    """A way to take a sum over labs."""

    def sum(self, query: Query) -> Aggregate:
        """Ask the labs, and return their sum. Raises TooFewError."""

    def begun(self, label: str) -> bool:
        """Return whether labs have already been asked to unmask this query, so that it must be asked unchanged."""

    def forget(self, label: str) -> None:
        """Drop what is kept of a query, once its total is safely in the checkpoint."""


class Adder:
    """A running total of the labs' contributions."""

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
    left_out: LeftOut,
) -> Aggregate:
    """Return the total of these labs' arrays as an Aggregate."""
    summed = {name: added for name, group in groups.items() if (added := [lab for lab in labs if lab in group])}
    usable = {name: array for name, array in arrays.items() if (name in summed if name in groups else counted)}
    return Aggregate(usable, summed, counted, left_out)


class PlainAggregator:
    """Sums without masks, for simulations. It adds the same integers as the masked sum."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def sum(self, query: Query) -> Aggregate:
        adder = Adder(query.layout)
        each: dict[str, Mapping[str, Integers]] = {}

        def add(lab: str, contribution: Contribution) -> None:
            query.advance()
            adder.add(lab, contribution, [*query.counts, *(name for name, labs in query.groups.items() if lab in labs)])
            if query.keep_each:
                each[lab] = contribution.arrays

        left_out: LeftOut = dict(self._exchange.ask(query.questions, Contribution, add))
        if len(adder.labs) < query.quorum:
            raise TooFewError(left_out)
        return replace(aggregate_of(adder.arrays, query.groups, adder.labs, adder.labs, left_out), each=each)

    def begun(self, label: str) -> bool:
        return False

    def forget(self, label: str) -> None:
        """Nothing is kept."""
