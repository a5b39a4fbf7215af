"""The line charts of a run's report, laid out for `parts.html.jinja` to draw as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedleaf_common.results import Evaluation, LabResult, Results

_COLOURS = {"federated": "#1f7a4d", "alone": "#b5651d"}
_CLASS_COLOURS = ("#c0334d", "#2b7bba", "#1f7a4d", "#b5651d", "#6a51a3", "#444444")
_UNNAMED_COLOUR = "#cccccc"
_QUARTERS = (0, 0.25, 0.5, 0.75, 1)
_SHARES = {share: f"{share:.0%}" for share in _QUARTERS}
_MOST_ROUND_TICKS = 8


class Line(NamedTuple):
    """Points to join. Only a line with a `name` is in the legend."""

    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    dashed: bool = False


@dataclass(frozen=True)
class Plot:
    """A line chart. Each axis runs from 0 to its last tick, and each tick has its label."""

    title: str
    x_label: str
    x_ticks: Mapping[float, str]
    y_ticks: Mapping[float, str]
    lines: Sequence[Line]

    left = 40
    right = 324
    top = 8
    bottom = 168

    def x(self, value: float) -> float:
        """Return a value's place across the picture."""
        return round(self.left + (self.right - self.left) * value / max(self.x_ticks), 1)

    def y(self, value: float) -> float:
        """Return a value's place down the picture."""
        return round(self.bottom - (self.bottom - self.top) * value / max(self.y_ticks), 1)

    def path(self, line: Line) -> str:
        """Return a line's points as SVG lists them, without those in the middle of a level stretch."""
        points = line.points
        last = len(points) - 1
        bends = (p for i, p in enumerate(points) if i in (0, last) or not points[i - 1][1] == p[1] == points[i + 1][1])
        return " ".join(f"{self.x(x):g},{self.y(y):g}" for x, y in bends)


def learning_curve(lab: LabResult, rounds: int, figure: Literal["loss", "accuracy"]) -> Plot | None:
    """Return a lab's curves by round. Solved members need no rounds alone, so their one point is a level line."""
    lines = []
    for mode, curve in lab.curves.items():
        points = [(number, value) for number, point in curve.items() if (value := getattr(point, figure)) is not None]
        if points and mode == "alone" and len(curve) == 1 < rounds:
            lines.append(Line("alone, in one step", _COLOURS[mode], [(0, points[0][1]), (rounds, points[0][1])], True))
        elif points:
            lines.append(Line(mode, _COLOURS[mode], points, dashed=mode == "alone"))
    if not lines:
        return None
    if figure == "accuracy":
        return Plot("Validation accuracy", "Round", _round_ticks(rounds), _SHARES, lines)
    highest = max(1, math.ceil(max(loss for line in lines for _, loss in line.points)))
    ticks = {highest * share: f"{highest * share:g}" for share in _QUARTERS}
    return Plot("Training loss", "Round", _round_ticks(rounds), ticks, lines)


def summed_scores(results: Results) -> Plot | None:
    """Return the validation accuracy over all labs by round. Noise can push it past 0 or 1.

    A round scores the weights that it starts from, so the last point is that of the comparison with training alone.
    """
    rounds = results.rounds
    counts = {summary.after: summary.validation for summary in rounds if summary.validation[1] > 0}
    if results.gain:
        counts[len(rounds)] = results.gain.right, results.gain.photos
    points = [(after, min(max(right / scored, 0), 1)) for after, (right, scored) in sorted(counts.items())]
    if not points:
        return None
    line = Line("", _COLOURS["federated"], points)
    return Plot("Validation photos right, over all labs", "After round", _round_ticks(len(rounds)), _SHARES, [line])


def roc_curves(evaluation: Evaluation, title: str) -> Plot | None:
    """Return a curve for each class. The legend names those with the smallest areas."""
    found = [(label, figures.roc) for label, figures in evaluation.per_class.items() if figures.roc]
    named = sorted(found, key=lambda curve: curve[1].auc)[: len(_CLASS_COLOURS)]
    colours = dict(zip((label for label, _ in found if label in dict(named)), _CLASS_COLOURS, strict=False))
    lines = [
        Line(
            f"{label} ({roc.auc:.3f})" if label in colours else "",
            colours.get(label, _UNNAMED_COLOUR),
            [(0, 0), *((step / (len(roc.tpr) - 1), rate) for step, rate in enumerate(roc.tpr))],
        )
        for label, roc in sorted(found, key=lambda curve: curve[0] in colours)
    ]
    return Plot(f"{title}: true-positive rate", "False-positive rate", _SHARES, _SHARES, lines) if lines else None


def _round_ticks(rounds: int) -> dict[float, str]:
    step = math.ceil(rounds / _MOST_ROUND_TICKS)
    return {number: str(number) for number in range(0, rounds + step, step)}
