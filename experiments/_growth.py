"""The time and peak memory of a fit in a process of its own, and their picture against a size."""

import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import sm_latent as sml

from ._output import new_figure
from .benchmark.worker import peak_bytes

Params = dict[str, Any]


class Cost(NamedTuple):
    """What a cold fit took. `seconds` leaves out the time in which JAX was tracing or compiling."""

    seconds: float
    compiling_seconds: float
    peak_gib: float
    steps: int
    converged: bool
    cut_short: bool

    def __str__(self) -> str:
        end = "converged" if self.converged else "cut short" if self.cut_short else "unconverged"
        return f"{self.seconds:.1f} s, {self.peak_gib:.2f} GiB, {self.steps} steps, {end}"


def apart(function: Callable, *arguments: Any) -> Any:
    """The result of a call in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fit_apart(model: Any, x: np.ndarray, limit: float, **options: Any) -> tuple[Params, Cost]:
    """`fit` in a new process, on `x` as a memory-mapped file, for at most `limit` seconds.

    The model and the options must be able to be pickled.
    """
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), x)
        return apart(_measure, model, path, limit, options)


def _measure(model: Any, path: Path, limit: float, options: dict[str, Any]) -> tuple[Params, Cost]:
    warnings.simplefilter("ignore", sml.FitWarning)
    x, compiling, cut_short = np.load(path, mmap_mode="r"), _compiler_clock(), False

    def watch(*_: object) -> None:
        nonlocal cut_short
        if cut_short := time.perf_counter() - start > limit:
            raise KeyboardInterrupt

    start = time.perf_counter()
    fit = sml.fit(model, x, progress=False, callback=watch, **options)
    total, busy, peak = time.perf_counter() - start, compiling(), peak_bytes() / 2**30
    return fit.params, Cost(total - busy, busy, peak, len(fit.history), fit.converged, cut_short)


def _compiler_clock() -> Callable[[], float]:
    """A function that gives the seconds spent compiling from now on."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, seconds: float, **_: object) -> None:
        if "/compile/" in event:
            spans.append(((now := time.perf_counter()) - seconds, now))

    jax.monitoring.register_event_duration_secs_listener(listen)
    return lambda: covered(spans)


def covered(spans: Sequence[tuple[float, float]]) -> float:
    """The length of the union of intervals, for compilations overlap."""
    total, reached = 0.0, -np.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def draw(times: Axes, memory: Axes, name: str, sizes: Sequence[int], costs: Sequence[Cost]) -> None:
    """Time and memory against the size called `name`. A fit that did not converge is hollow."""
    times.loglog(sizes, [cost.seconds for cost in costs], "-o", label="fitting")
    times.loglog(sizes, [cost.compiling_seconds for cost in costs], ":s", label="compiling")
    (peaks,) = memory.semilogx(sizes, [cost.peak_gib for cost in costs], "-o")
    for size, cost in zip(sizes, costs, strict=True):
        if not cost.converged:
            times.plot(size, cost.seconds, "oC0", markerfacecolor="white", label="not converged")
    times.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    times.yaxis.set_major_formatter("{x:g}")
    times.yaxis.set_minor_formatter(ticker.NullFormatter())
    memory.update_datalim([(sizes[0], 0)])  # The axis starts at zero, and its top follows the data.
    peaks.sticky_edges.y.append(0)
    memory.set_xlabel(name)
    for ax, label in ((times, "seconds"), (memory, "peak memory, GiB")):
        ax.set_ylabel(label)
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
        ax.set_xticks([], minor=True)
        ax.grid(alpha=0.25)


def add_legend(figure: Figure) -> None:
    """One legend above the panels, which names each kind of line once."""
    lines = {line.get_label(): line for ax in figure.axes for line in ax.get_lines()}
    named = [line for label, line in lines.items() if not str(label).startswith("_")]
    figure.legend(handles=named, loc="outside upper center", ncols=len(named), frameon=False)


def against_slope_one(label: str, unit: str, sizes: Sequence[int], costs: Sequence[Cost]) -> Figure:
    """Time and memory against one size, beside a time that is in proportion to its `unit`."""
    figure = new_figure(8.5, 3.7)
    times, memory = figure.subplots(1, 2)
    draw(times, memory, label, sizes, costs)
    linear = costs[-1].seconds * np.divide(sizes, sizes[-1])
    times.plot(sizes, linear, "--", color="grey", zorder=1, label=f"slope one: time ∝ {unit}")
    times.set_xlabel(label)
    add_legend(figure)
    return figure
