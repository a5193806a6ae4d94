"""The edges of a graphical model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike

from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError
from sm_latent.plots._style import BLUE, ORANGE, axes, name_point

_WIDTHS = 0.5, 4.5  # Of the lines for an edge near zero and for the strongest, in points.
_LIMITS = -1.5, 1.5  # The nodes lie on the unit circle, and this leaves room for their names.
_SYMMETRY = 1e-4  # The relative difference that rounding may leave between the matrix's halves.


def graph(fit: Density | ArrayLike, *, fdr: float | None = None, ax: Axes | None = None) -> Axes:
    """Columns on a circle, with a line as wide as each edge is strong.

    Args:
        fit: A `Fit` or `Density` of a graph family, or a symmetric matrix of weights.
        fdr: A false discovery rate, such as 0.05. Only edges that pass `edge_tests` are drawn.
        ax: The axes to draw on. By default, those of a new figure.
    """
    adjacency = _ask(fit, "adjacency") if isinstance(fit, Density) else _symmetric(fit)
    pairs = np.column_stack(np.triu_indices(len(adjacency), 1))
    edges = adjacency.to_numpy(float)[*pairs.T]
    if fdr is not None:
        if not (isinstance(fdr, float | np.floating) and 0 < fdr < 1):
            raise ModelError(f"`fdr` must lie between 0 and 1, such as 0.05, not {fdr!r}.")
        tests = _ask(fit, "edge_tests")
        edges = np.where(tests.q_value <= fdr, tests.strength, 0)
    pairs, edges = pairs[edges != 0], edges[edges != 0]
    angles = np.linspace(0, 2 * np.pi, len(adjacency), endpoint=False)
    nodes = np.column_stack([np.sin(angles), np.cos(angles)])

    ax = axes(ax)
    widths = np.interp(abs(edges), (0, abs(edges).max(initial=0)), _WIDTHS)
    colours = [BLUE if edge > 0 else ORANGE for edge in edges]
    ax.add_collection(LineCollection(list(nodes[pairs]), linewidths=widths, colors=colours))
    ax.scatter(nodes[:, 0], nodes[:, 1], facecolor="white", edgecolor="black", zorder=3)
    for label, node in zip(adjacency.columns, nodes, strict=True):
        name_point(ax, str(label), node, node)
    if (edges < 0).any():
        keys = ax.plot([], [], BLUE, [], [], ORANGE)
        ax.legend(keys, ["positive", "negative"], loc="lower center", ncols=2, frameon=False)
    ax.set(xlim=_LIMITS, ylim=_LIMITS, aspect="equal")
    ax.set_axis_off()
    return ax


def _ask(fit: Density | ArrayLike, method: str) -> pd.DataFrame:
    """What a method of the fit's graph family says of it."""
    if not (isinstance(fit, Density) and hasattr(fit._bound.model, method)):
        raise ModelError(
            "This has no graph family, whose edges can be tested. Pass the Fit of one or, without "
            "`fdr`, a square matrix of weights."
        )
    return getattr(fit._bound.model, method)(fit)


def _symmetric(matrix: ArrayLike) -> pd.DataFrame:
    frame = pd.DataFrame(matrix)
    weights = frame.to_numpy(np.float64)
    if weights.shape != weights.T.shape or not np.allclose(
        weights, weights.T, rtol=_SYMMETRY, atol=0
    ):
        raise DataError("A graph's weights must be a symmetric matrix with no missing values.")
    return frame
