"""Which runs a model's weights descend from, and which labs' work they hold."""

from pydantic import Field

from fedleaf_common.storage.files import Record


class Generation(Record):
    """One run in a lineage. `work` gives, for each lab whose work is in the weights, the rounds that hold it.

    `number` is the run's number at its server, or in a simulation its place in the chain of `--from`.
    `folder` is the name of a simulation's folder, once a later run has started from it.
    """

    number: int = Field(ge=1)
    work: dict[str, int]
    folder: str | None = None


class Lineage(Record):
    """The runs that some weights descend from, the oldest first.

    It is not `whole` if those began from a still earlier run, of which no record is left.
    """

    runs: tuple[Generation, ...] = ()
    whole: bool = True

    def followed_by(self, run: Generation) -> "Lineage":
        """Return the lineage of a run that began from these weights."""
        return Lineage(runs=(*self.runs, run), whole=self.whole)

    def runs_of(self, lab: str) -> list[int]:
        """Return the numbers of the runs in which a lab's work entered the weights."""
        return [run.number for run in self.runs if lab in run.work]

    def rounds_of(self, lab: str) -> int:
        """Return the rounds of a lab's work in the weights, over all runs."""
        return sum(run.work.get(lab, 0) for run in self.runs)

    def may_hold(self, lab: str) -> bool:
        """Return whether the weights hold a lab's work, or nothing shows that they do not."""
        return not self.whole or bool(self.runs_of(lab))
