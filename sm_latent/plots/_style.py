"""Colours, axes, points, and labels that appear as they were typed."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

BLUE, GREEN, ORANGE = "#0072B2", "#009E73", "#D55E00"  # Distinct to colour-blind readers too.
MARGIN = 0.15  # The room around what is drawn, as a share of its extent.
VERBATIM: dict = {"parse_math": False, "usetex": False}  # So a `$` in a name is not mathematics.
_POINTS, _POINT_AREA = 4000, 6  # The most rows that are shown as points, which would else merge.


def axes(ax: Axes | None) -> Axes:
    """`ax`, or the axes of a new figure."""
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    return ax


def draw_data(ax: Axes, points: np.ndarray) -> None:
    """Rows of two coordinates, or a fixed random choice of them."""
    x, y = np.random.default_rng(0).permutation(points)[:_POINTS].T
    ax.scatter(x, y, _POINT_AREA, BLUE, alpha=0.5, linewidths=0, label="data", zorder=2)


def name_axes(ax: Axes, across: str, up: str) -> None:
    ax.set_xlabel(across, **VERBATIM)
    ax.set_ylabel(up, **VERBATIM)


def name_point(
    ax: Axes, name: str, point: np.ndarray, direction: ArrayLike, size: str = "medium"
) -> None:
    """Put a name beside a point, about half a letter's height away in this direction."""
    x, y = np.divide(direction, 2)
    across, up = np.sign(np.round([x, y], 1)).astype(int)
    ax.annotate(
        name,
        tuple(point),
        (x, y),
        textcoords="offset fontsize",
        ha=("center", "left", "right")[across],
        va=("center", "bottom", "top")[up],
        size=size,
        **VERBATIM,
    )
