"""The report's tables with a row for each lab: every model on every test set, and who holds what."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fedleaf_common.reports.wording import crops_named
from fedleaf_common.results import LabResult, Results


class Cell(NamedTuple):
    """A lab's two accuracies on one test set, which may be its `own`."""

    federated: float
    alone: float | None
    own: bool


class Matrix(NamedTuple):
    """The models of some `crops` on their labs' test sets. `columns` are keys of `Results.test_sets`.

    `network` has the accuracy of the network's model in each column, or is empty.
    """

    crops: str
    columns: tuple[str, ...]
    rows: dict[str, list[Cell]]
    network: list[float]


class Holdings(NamedTuple):
    """For each lab of some `crops`, its training and validation photos of each of the `classes`."""

    crops: str
    classes: list[str]
    rows: dict[str, list[int]]


def matrices(results: Results) -> list[Matrix]:
    """Return a matrix for each group of labs that were tested on the same test sets, if those are several."""
    own_sets = {lab: name for name, labs in results.test_sets.items() for lab in labs}
    groups: defaultdict[tuple[str, tuple[str, ...]], dict[str, list[Cell]]] = defaultdict(dict)
    for name, lab in results.labs.items():
        cells = _cells(lab, own_sets.get(name))
        if lab.partners and lab.partners.elsewhere:
            columns = tuple(sorted(cells))
            groups[crops_named(lab.crops).casefold(), columns][name] = [cells[column] for column in columns]
    return [
        Matrix(crops, columns, rows, _network(results, crops, columns)) for (crops, columns), rows in groups.items()
    ]


def holdings(results: Results) -> list[Holdings]:
    """Return who holds what, for each group of labs with the same crops."""
    groups: defaultdict[str, dict[str, LabResult]] = defaultdict(dict)
    for name, lab in results.labs.items():
        groups[crops_named(lab.crops).casefold()][name] = lab
    return [_holdings(crops, labs) for crops, labs in groups.items()]


def _cells(lab: LabResult, own_set: str | None) -> dict[str, Cell]:
    cells = {
        name: Cell(trial.federated.accuracy, trial.alone.accuracy if trial.alone else None, own=False)
        for name, trial in (lab.partners.by_lab if lab.partners else {}).items()
    }
    if own_set and lab.test.federated:
        alone = lab.test.alone.accuracy if lab.test.alone else None
        cells[own_set] = Cell(lab.test.federated.accuracy, alone, own=True)
    return cells


def _network(results: Results, crops: str, columns: Sequence[str]) -> list[float]:
    for crop, model in results.network.items():
        if crops_named([crop]).casefold() == crops and model.labs.keys() >= set(columns):
            return [model.labs[column].accuracy or 0 for column in columns]
    return []


def _holdings(crops: str, labs: dict[str, LabResult]) -> Holdings:
    classes = list(dict.fromkeys(label for lab in labs.values() for label in lab.classes))
    rows = {}
    for name, lab in labs.items():
        held = {label: info.train + info.validation for label, info in lab.classes.items()}
        rows[name] = [held.get(label, 0) for label in classes]
    return Holdings(crops, classes, rows)
