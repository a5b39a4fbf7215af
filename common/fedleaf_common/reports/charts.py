"""The charts that matplotlib draws, for a server, `compare` and `bench`. Users' names are drawn as plain text."""

import base64
import io
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from fedleaf_common.display import visible
from fedleaf_common.results import Comparison

_GREEN = "#1f7a4d"
_OUR_COLOURS = ("#1f7a4d", "#2b7bba", "#6a51a3", "#444444")
_PEER_COLOURS = ("#b5651d", "#c0334d")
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
            axes.errorbar(row.accuracy, place, xerr=row.deviation, fmt="o", color=_GREEN, ecolor="#9db8a8")
            axes.plot(row.accuracies, [place] * len(row.accuracies), "|", color="#555")
        axes.set_yticks(range(len(rows)), list(map(visible, rows)))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="Test accuracy: runs, mean and deviation")

    return _chart(draw, 5.5, 0.9 + 0.3 * len(rows))


def summed_scores(scores: Mapping[int, float], rounds: int) -> str | None:
    """The summed validation accuracy by round."""

    def draw(axes: Axes) -> None:
        axes.plot(list(scores), list(scores.values()), marker=".", color=_GREEN)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlim=(min(scores) - 0.5, rounds + 0.5), ylim=(0, 1.03), xlabel="After round")

    return _chart(draw, 4.4, 2.6) if scores else None


def _chart(draw: Callable[[Axes], None], width: float, height: float) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(_svg(draw, width, height)).decode()}"


def _svg(draw: Callable[[Axes], None], width: float, height: float) -> bytes:
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
