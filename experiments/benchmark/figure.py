"""Error against wall time: a panel for each problem, cold and warm."""

import math

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .methods import METHODS
from .problems import OPTIMA, PROBLEMS
from .results import Run, select
from .targets import NEAR_MINIMISER

STYLES = {
    "cold": {"linestyle": "-", "marker": "o"},
    "warm": {"linestyle": "--", "marker": "o", "markerfacecolor": "white"},
}


def draw(runs: list[Run]) -> Figure:
    """Lines are medians over seeds, and a dot marks where each seed's fit ended."""
    panels = [
        (problem, measure, own)
        for name, problem in PROBLEMS.items()
        if (own := select(runs, problem=name))
        for measure in own[0].errors
    ]
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(3.7 * columns, 7), 3.3 * rows + 0.7), layout="constrained")
    for index, (problem, measure, own) in enumerate(panels, start=1):
        ax = figure.add_subplot(rows, columns, index)
        _panel(ax, own, measure)
        ax.set(title=problem.title, xlabel="wall time (s)", ylabel=problem.error_label)
        if measure in OPTIMA:
            ax.set_ylabel(f"total variation to the\n{OPTIMA[measure]}")
        if measure == "to_minimiser":
            ax.axhline(NEAR_MINIMISER, color="black", linewidth=0.8, linestyle=":")

    shown = [method for name, method in METHODS.items() if select(runs, method=name)]
    handles = [Line2D([], [], color=m.colour, linewidth=3, label=m.label) for m in shown]
    handles += [Line2D([], [], color="black", label=p, **style) for p, style in STYLES.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=columns + 1, frameon=False)
    return figure


def _panel(ax: Axes, runs: list[Run], measure: str) -> None:
    for name, method in reversed(METHODS.items()):
        for phase, style in STYLES.items():
            if own := select(runs, method=name, phase=phase):
                line = style | {"marker": "", "drawstyle": "steps-post"}
                ax.plot(*_median_trace(own, measure), color=method.colour, **line)
                ends = [run.end for run in own], [run.final(measure) for run in own]
                ax.plot(*ends, color=method.colour, markersize=5, **style | {"linestyle": ""})
    ax.set(xscale="log", yscale="log")
    low, high = ax.get_ylim()
    ax.set_ylim(low, min(high, 1))
    subs = (1, 2, 5) if min(high, 1) > 5 * low else (1, 1.5, 2, 3, 4, 5, 6, 8)
    ax.yaxis.set_major_locator(ticker.LogLocator(subs=subs))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)


def _median_trace(runs: list[Run], measure: str) -> tuple[np.ndarray, np.ndarray]:
    """The median of the seeds' latest errors. A seed that has no answer yet counts as infinite."""
    times = np.unique(np.concatenate([run.times for run in runs]))
    latest = [
        np.array([np.inf, *run.errors[measure]])[np.searchsorted(run.times, times, side="right")]
        for run in runs
    ]
    return times, np.median(latest, axis=0)
