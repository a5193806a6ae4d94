"""The edges of a graphical model."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from sm_latent.errors import DataError, ModelError
from sm_latent.plots._style import BLUE, ORANGE, axes, verbatim
from sm_latent.density import Density


def graph(
    fit: Any, *, threshold: float = 0.0, fdr: float | None = None, ax: Axes | None = None
) -> Axes:
    """Columns on a circle, with a line as wide as each edge whose size exceeds `threshold`.

    Args:
        fit: A `Fit` or `Density` of a graph family, or a symmetric matrix of weights.
        threshold: Edges no larger than this are left out.
        fdr: A false discovery rate, such as 0.05. Only edges that pass `edge_tests` are drawn.
        ax: The axes to draw on. By default, those of a new figure.
    """
    adjacency = _adjacency(fit) if fdr is None else _passing(fit, fdr)
    weights, count = adjacency.to_numpy(np.float64), len(adjacency)
    angles = np.pi / 2 - 2 * np.pi * np.arange(count) / count
    nodes = np.column_stack([np.cos(angles), np.sin(angles)])
    ends = np.argwhere(np.triu(np.abs(weights) > max(threshold, 0), 1))
    edges = weights[ends[:, 0], ends[:, 1]]

    ax = axes(ax)
    widths = 0.4 + 4 * np.abs(edges) / np.abs(edges).max(initial=0)
    colours = [BLUE if edge > 0 else ORANGE for edge in edges]
    ax.add_collection(LineCollection(list(nodes[ends]), linewidths=widths, colors=colours))
    ax.scatter(nodes[:, 0], nodes[:, 1], s=70, facecolor="white", edgecolor="black", zorder=3)
    options = verbatim(adjacency.columns)
    for label, (x, y) in zip(adjacency.columns, nodes, strict=True):
        side = "center" if abs(x) < 0.2 else "left" if x > 0 else "right"
        ax.text(1.12 * x, 1.14 * y, str(label), ha=side, va="center", **options)
    if (edges < 0).any():
        keys = [Line2D([], [], color=colour) for colour in (BLUE, ORANGE)]
        ax.legend(keys, ["positive", "negative"], loc="lower center", ncols=2, frameon=False)
    ax.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.3), aspect="equal")
    ax.set_axis_off()
    return ax


def _passing(fit: Any, fdr: float) -> pd.DataFrame:
    """The strengths of the edges that pass, above the diagonal."""
    if not (isinstance(fdr, float | np.floating) and 0 < fdr < 1):
        raise ModelError(f"`fdr` must lie between 0 and 1, such as 0.05, not {fdr!r}.")
    if not (isinstance(fit, Density) and hasattr(fit._bound.model, "edge_tests")):
        raise ModelError("`fdr` needs the Fit of a graph family, whose edges can be tested.")
    tests, labels = fit._bound.model.edge_tests(fit), _adjacency(fit).columns
    weights = np.zeros((len(labels),) * 2)
    weights[np.triu_indices(len(labels), 1)] = tests.strength.where(tests.q_value <= fdr, 0)
    return pd.DataFrame(weights, labels, labels)


def _adjacency(fit: Any) -> pd.DataFrame:
    if isinstance(fit, Density):
        model = fit._bound.model
        if not hasattr(model, "adjacency"):
            raise ModelError("This model has no graph. Pass a square matrix of weights instead.")
        return model.adjacency(fit)
    frame = pd.DataFrame(fit)
    weights = frame.to_numpy(np.float64)
    if weights.shape != weights.T.shape or not np.allclose(weights, weights.T, rtol=1e-4, atol=0):
        raise DataError("A graph's weights must be a symmetric matrix with no missing values.")
    return frame
