"""A run's rounds as flat rows of numbers, which `pandas.DataFrame` and TensorBoard's `add_scalar` take as they are."""

from collections.abc import Mapping
from statistics import fmean

from fedleaf_common.results import CurvePoint, Results, RoundSummary

RoundFigures = dict[str, float]
"""One round. A figure that was not measured has no key; `docs/python.md` lists the keys."""

Curves = Mapping[str, Mapping[int, CurvePoint]]


def of_round(summary: RoundSummary, curves: Curves) -> RoundFigures:
    """The figures that are known as a round ends, from each lab's curve. The next round scores this one's result."""
    trained = {lab for labs in summary.summed.values() for lab in labs}
    losses = {lab: curves[lab].get(summary.number, CurvePoint()).loss for lab in curves if lab in trained}
    row: RoundFigures = {"round": summary.number, "labs": len(trained), "kept": int(summary.fate == "kept")}
    row |= _with_mean("loss", losses)
    row |= _with_mean("accuracy_before", _accuracies(curves, summary.after))
    return row | {f"server_step/{backbone}": step for backbone, step in summary.server_steps.items()}


def of_run(results: Results) -> list[RoundFigures]:
    """A row for each round of a finished run, which also holds the accuracy after that round."""
    curves = {name: lab.curves["federated"] for name, lab in results.labs.items()}
    return [
        of_round(summary, curves) | _with_mean("accuracy", _accuracies(curves, summary.number))
        for summary in results.rounds
    ]


def _accuracies(curves: Curves, round_number: int) -> dict[str, float | None]:
    return {lab: curve.get(round_number, CurvePoint()).accuracy for lab, curve in curves.items()}


def _with_mean(figure: str, by_lab: Mapping[str, float | None]) -> RoundFigures:
    measured = {f"{figure}/{lab}": value for lab, value in by_lab.items() if value is not None}
    return {figure: fmean(measured.values()), **measured} if measured else {}
