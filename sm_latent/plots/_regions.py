"""The smallest regions that hold given probabilities, from a density on a grid or from points.

A picture's `limits` have a line for each of its two axes, with the lower and the upper end.
"""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter

from sm_latent.plots._style import BLUE, GREEN

MASSES = 0.25, 0.5, 0.75, 0.95
OUTLYING = 0.002  # The share of points that may lie beyond each end of a picture.
_CELLS = 160  # Along each axis. Contours through so many look smooth.


def cell_centres(limits: np.ndarray) -> np.ndarray:
    """With the axes (across, up, coordinate)."""
    edges = np.linspace(limits[:, 0], limits[:, 1], _CELLS + 1)
    return np.dstack(np.meshgrid(*(edges[1:] + edges[:-1]).T / 2, indexing="ij"))


def smoothed(
    points: np.ndarray,
    limits: np.ndarray,
    spread: np.ndarray,
    count: int,
    circular: Iterable[bool] = (False, False),
    inside: np.ndarray | bool = True,
) -> np.ndarray:
    """A kernel estimate, with Scott's bandwidth for `count` points of this `spread`.

    It is divided by the share of the kernel that lies in cells which are `inside`, so that it does
    not fade towards a boundary. The other cells are masked.
    """
    widths = np.maximum(spread * count ** (-1 / 6) * _CELLS / np.ptp(limits, axis=1), 1)
    modes = ["wrap" if one else "constant" for one in circular]
    counts = np.histogramdd(points, _CELLS, limits.tolist())[0]
    mass, reach = (
        gaussian_filter(one, widths, mode=modes) for one in (counts, inside * np.ones_like(counts))
    )
    return np.ma.array(mass, mask=np.logical_not(inside)) / reach


def draw_regions(ax: Axes, name: str, limits: np.ndarray, density: np.ndarray) -> None:
    """The contours that hold each of `MASSES`, and their key for the legend."""
    descending = np.sort(np.ma.compressed(density))[::-1]
    levels = np.unique(np.interp(MASSES, descending.cumsum() / descending.sum(), descending))
    colour, dashes = (GREEN, "--") if name == "learned" else (BLUE, "-")
    ax.contour(*cell_centres(limits).T, density.T, levels, colors=colour, linestyles=[dashes])
    ax.plot([], [], dashes, color=colour, label=name)
