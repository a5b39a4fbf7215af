"""The report's charts, each as an SVG data address. Users' names are drawn as plain text."""

import base64
import io
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from fedleaf_common import schedule
from fedleaf_common.display import visible
from fedleaf_common.results import Comparison, Evaluation, LabResult, Results

_COLOURS = {"federated": "#1f7a4d", "alone": "#b5651d"}
_LINES = {"federated": "-", "alone": "--"}
_OUR_COLOURS = ("#1f7a4d", "#2b7bba", "#6a51a3", "#444444")
_PEER_COLOURS = ("#b5651d", "#c0334d")
_MAX_NAMED_CURVES = 10
_LAB_MARGINS = {"left": 0.14, "right": 0.97, "bottom": 0.16, "top": 0.9}
"""For the charts that every lab gets. Fitting margins to the text would take as long as all the rest."""
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedleaf",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e4",
    "legend.frameon": False,
}

TimedAccuracy = tuple[list[float], list[float]]
"""The seconds, and the accuracy, after each round."""


def differences(results: Results) -> str | None:
    """Each lab's gain over training alone, with its interval."""
    gains = {name: lab.test.difference for name, lab in results.labs.items() if lab.test.difference}

    def draw(axes: Axes) -> None:
        for row, gain in enumerate(gains.values()):
            axes.plot(100 * np.array(gain.interval), [row, row], color="#9db8a8", linewidth=3)
            axes.plot(100 * gain.accuracy, row, "o", color=_COLOURS["federated"])
        axes.axvline(0, color="#555", linewidth=1)
        axes.set_yticks(range(len(gains)), list(map(visible, gains)))
        axes.set(
            ylim=(len(gains) - 0.4, -0.6), xlabel="Federated minus alone, in points of test accuracy (95% interval)"
        )

    return _chart(draw, 8, 0.9 + 0.26 * len(gains)) if gains else None


def holdings(results: Results) -> str | None:
    """Who holds what: each lab's training and validation photos of each class."""

    def named(lab: LabResult, label: str) -> str:
        return label if "___" in label else f"{' + '.join(lab.crops)}: {label}"

    held = [
        {named(lab, label): info.train + info.validation for label, info in lab.classes.items()}
        for lab in results.labs.values()
    ]
    classes = list(dict.fromkeys(name for own in held for name in own))
    counts = np.array([[own.get(name, 0) for name in classes] for own in held])

    def draw(axes: Axes) -> None:
        rows, columns = counts.nonzero()
        axes.scatter(
            columns, rows, 6 + 150 * counts[rows, columns] / counts.max(), _COLOURS["federated"], lw=0, zorder=2
        )
        labels = [visible(name)[-36:] for name in classes]
        axes.set_xticks(range(len(classes)), labels, rotation=60, ha="right", rotation_mode="anchor")
        axes.set_yticks(
            range(len(held)),
            [f"{visible(name)} ({total})" for name, total in zip(results.labs, counts.sum(1), strict=True)],
        )
        axes.set(xlim=(-0.7, len(classes) - 0.3), ylim=(len(held) - 0.3, -0.7))
        axes.set_title(f"The largest dot is {counts.max()} photos", fontsize=9)

    return _chart(draw, max(5, 3 + 0.27 * len(classes)), 2.6 + 0.23 * len(held)) if len(held) > 1 else None


def accuracy_over_time(ours: Mapping[str, TimedAccuracy], peers: Mapping[str, TimedAccuracy]) -> bytes:
    """Accuracy against processor time, as an SVG file. A thin line marks each peer's best."""

    def draw(axes: Axes) -> None:
        for (name, curve), colour in zip(ours.items(), itertools.cycle(_OUR_COLOURS)):
            axes.plot(*curve, marker=".", color=colour, label=f"fedleaf: {visible(name)}")
        for (name, curve), colour in zip(peers.items(), itertools.cycle(_PEER_COLOURS)):
            axes.plot(*curve, marker="x", markersize=4, linestyle="--", color=colour, label=f"Stock Flower: {name}")
            axes.axhline(max(curve[1]), color=colour, linewidth=0.6, linestyle=":")
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(
            xlabel="Processor seconds from the start (log scale), a mark for each round", ylabel="Mean test accuracy"
        )
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    return _svg(draw, 8, 3.4)


def contest(comparison: Comparison) -> str:
    """Each fold's or seed's accuracy, with their mean and deviation."""
    rows = comparison.rows

    def draw(axes: Axes) -> None:
        for place, row in enumerate(rows.values()):
            axes.errorbar(
                row.accuracy, place, xerr=row.deviation, fmt="o", color=_COLOURS["federated"], ecolor="#9db8a8"
            )
            axes.plot(row.accuracies, [place] * len(row.accuracies), "|", color="#555")
        axes.set_yticks(range(len(rows)), list(map(visible, rows)))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="Test accuracy: each run, and the mean with its deviation")

    return _chart(draw, 9, 0.9 + 0.3 * len(rows))


def learning_curve(lab: LabResult, rounds: int, figure: str) -> str | None:
    """A lab's curves by round, federated and alone. `figure` is "loss" or "accuracy"."""
    curves = {
        kind: [(number, value) for number, point in curve.items() if (value := getattr(point, figure)) is not None]
        for kind, curve in lab.curves.items()
    }

    def draw(axes: Axes) -> None:
        for kind, curve in curves.items():
            axes.plot(*zip(*curve, strict=True), linestyle=_LINES[kind], marker=".", color=_COLOURS[kind], label=kind)
        if lab.trained_on_validation:
            axes.axvspan(schedule.held_out_rounds(rounds) + 0.5, rounds + 0.5, color="#f0f0ea", label="finishing")
        if figure == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.set_ylim(0, 1.03)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlim=(0.5, rounds + 0.5), xlabel="Round")
        axes.set_title("Training loss" if figure == "loss" else "Validation accuracy (soft vote)")
        axes.legend()

    return _chart(draw, 4.4, 2.8, _LAB_MARGINS) if any(curves.values()) else None


def summed_scores(scores: Mapping[int, float], rounds: int) -> str | None:
    """The summed validation accuracy by round."""

    def draw(axes: Axes) -> None:
        axes.plot(list(scores), list(scores.values()), marker=".", color=_COLOURS["federated"])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlim=(min(scores) - 0.5, rounds + 0.5), ylim=(0, 1.03), xlabel="After round")

    return _chart(draw, 8, 2.8) if scores else None


def roc_curves(evaluation: Evaluation, title: str) -> str | None:
    """One curve per class. The legend names those with the smallest areas."""
    found = [(name, figures.roc) for name, figures in evaluation.per_class.items() if figures.roc]
    curves = sorted(found, key=lambda curve: curve[1].auc)[:_MAX_NAMED_CURVES]
    colours = {name: f"C{i}" for i, name in enumerate(name for name, _ in found if name in dict(curves))}

    def draw(axes: Axes) -> None:
        lines = {
            name: axes.plot([0, *np.linspace(0, 1, len(roc.tpr))], [0, *roc.tpr], color=colours.get(name, "#ccc"))[0]
            for name, roc in found
        }
        axes.set(title=visible(title), xlabel="False-positive rate", ylabel="True-positive rate")
        labels = [f"{visible(name)} ({roc.auc:.3f})" for name, roc in curves]
        axes.legend([lines[name] for name, _ in curves], labels, loc="lower right", fontsize=7).set_in_layout(False)

    return _chart(draw, 4.4, 3.4, _LAB_MARGINS) if curves else None


def _chart(draw: Callable[[Axes], None], width: float, height: float, margins: dict[str, float] | None = None) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(_svg(draw, width, height, margins)).decode()}"


def _svg(draw: Callable[[Axes], None], width: float, height: float, margins: dict[str, float] | None = None) -> bytes:
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        figure = Figure((width, height), layout=None if margins else "constrained")
        draw(figure.subplots(gridspec_kw=margins))
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
