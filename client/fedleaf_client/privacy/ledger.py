"""A lab's budget: every release of every run, stored before the release leaves."""

from pathlib import Path

from fedleaf_client.privacy.accounting import Cost, epsilon_of, order_for
from fedleaf_common.protocol.messages import Failure, LabError
from fedleaf_common.results import Spend
from fedleaf_common.storage import files

FILE_NAME = "budget.json"


class Entry(files.Record):
    """One paid release.

    `values` are noisy counts, kept so that the same question gets the same answer at no further cost.
    """

    what: str
    cost: Cost
    values: tuple[int, ...] = ()


class _Book(files.Checksummed):
    """The releases in order. The first `inherited` were made under format 1, which fixed no Rényi order; None: all."""

    format: int = 2
    entries: dict[str, Entry]
    inherited: int | None = None


class Ledger:
    """A lab's privacy budget, and the releases that it has paid for."""

    def __init__(self, home: Path, epsilon: float, delta: float) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self._path = home / FILE_NAME
        book = files.load(_Book, self._path) if self._path.exists() else _Book(entries={})
        self.entries = book.entries
        self._inherited = self.costs[: book.inherited]
        self.order = order_for(epsilon, delta, self._inherited)

    @property
    def costs(self) -> list[Cost]:
        return [entry.cost for entry in self.entries.values()]

    def spend(self) -> Spend:
        """How much of the budget is used."""
        return Spend(epsilon=epsilon_of(self.costs, self.delta, self.order), budget=self.epsilon, delta=self.delta)

    def require(self, cost: Cost) -> None:
        """Refuse a release that the budget cannot pay for."""
        if epsilon_of([*self.costs, cost], self.delta, self.order) > self.epsilon:
            raise LabError(Failure.BUDGET, self.spent_message())

    def charge(self, key: str, entry: Entry) -> Entry:
        """Pay for a release once, however often it is sent. Returns the entry that stands under `key`."""
        if key not in self.entries:
            self.require(entry.cost)
            book = _Book(entries=self.entries | {key: entry}, inherited=len(self._inherited))
            files.save(self._path, book, secret=True)
            self.entries[key] = entry
        return self.entries[key]

    def spent_message(self) -> str:
        """What to tell a lab whose budget is used up."""
        return (
            f"This lab's privacy budget is spent: epsilon {self.spend().epsilon:.2f} of {self.epsilon:g}. "
            "It sends nothing more. To go on, accept a larger total with --epsilon."
        )
