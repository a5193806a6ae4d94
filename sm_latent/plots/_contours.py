"""Contours of a density beside those of the truth."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.ndimage import gaussian_filter

from sm_latent._numbers import precision
from sm_latent.data import Layout
from sm_latent.errors import DataError, ModelError
from sm_latent.plots._rows import complete_rows, labelled, named_sources
from sm_latent.plots._style import BLUE, GREEN, axes, verbatim
from sm_latent.density import Density

_CELLS = 64


@precision()
def contours(
    learned: Density,
    true: Any = None,
    *,
    columns: Sequence[Hashable] | None = None,
    masses: Sequence[float] = (0.25, 0.5, 0.75, 0.95),
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The smallest regions that hold each of `masses`, under `learned` and under `true`.

    Densities of two columns and no continuous latents are evaluated on a grid. Otherwise both
    sides are samples under the same smoothing, which stays within the support and wraps around
    the circle. With covariates, draws are at those of the data if `true` is data, and otherwise at
    those of each density's training rows.

    Args:
        learned: A `Fit` or a `Density`.
        true: Another `Density`, rows of data, or None.
        columns: Two columns, by label or by position. By default, the first two.
        masses: The probability inside each contour.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    sources = named_sources(learned, true, masses)
    layout = learned._bound.layout
    pair = _positions(layout, columns)
    _require_area(learned, pair)
    samples = {name: complete_rows(learned, one, true, pair, seed) for name, one in sources.items()}
    pooled = np.concatenate(list(samples.values()))
    sides = [_Side.of(learned, column, pooled[:, i]) for i, column in enumerate(pair)]
    fewest = min(map(len, samples.values()))
    on_grid = layout.width == 2 and all(
        isinstance(one, Density)
        and not (one._bound.flattened.continuous or one._bound.layout.given)
        for one in sources.values()
    )

    ax, handles = axes(ax), []
    for name, source in sources.items():
        if on_grid:
            density = _evaluated(learned, source, sides, pair, seed)
        else:
            density = _smoothed(samples[name], sides, fewest)
        colour = GREEN if name == "learned" else BLUE
        style: Literal["dashed", "solid"] = "dashed" if name == "learned" else "solid"
        points, levels = [side.centres for side in sides], levels_holding(density, masses)
        ax.contour(*points, density.T, levels, colors=colour, linestyles=style)
        handles.append(Line2D([], [], color=colour, linestyle=style, label=name))
    x_label, y_label = (layout.names[column] for column in pair)
    ax.set_xlabel(x_label, **verbatim([x_label]))
    ax.set_ylabel(y_label, **verbatim([y_label]))
    ax.set(xlim=sides[0].edges[[0, -1]], ylim=sides[1].edges[[0, -1]])
    ax.legend(handles=handles, frameon=False)
    return ax


@dataclass(frozen=True)
class _Side:
    """The cells along one column, and the column's deviation in cells."""

    edges: np.ndarray
    spread: float
    circular: bool

    @classmethod
    def of(cls, density: Density, column: int, values: np.ndarray) -> "_Side":
        units, support = density._bound.units, density._bound.columns.support
        low, first, third, high = np.quantile(values, [0.002, 0.25, 0.75, 0.998])
        spread = min(values.std(), (third - first) / 1.35 or np.inf)
        if support.circular[column]:
            low, high = units.seam[column], units.seam[column] + 2 * np.pi
            spread = min(np.sqrt(-2 * np.log(np.abs(np.exp(1j * values).mean()))), 1.0)
        else:
            ends = np.where(support.circular, 0, np.stack([support.lower, support.upper]))
            margin = 0.15 * (high - low)
            low, high = np.clip([low - margin, high + margin], *units.decode(ends)[:, column])
        edges = np.linspace(low, high, _CELLS + 1)
        return cls(edges, spread * _CELLS / (high - low), bool(support.circular[column]))

    @property
    def centres(self) -> np.ndarray:
        return (self.edges[1:] + self.edges[:-1]) / 2


def _positions(layout: Layout, columns: Sequence[Hashable] | None) -> list[int]:
    places: dict[Hashable, int] = {i: i for i in range(layout.width)}
    if columns is not None:
        places |= {label: i for i, label in enumerate(layout.labels or ())}
    pair = [places.get(column, -1) for column in ((0, 1) if columns is None else columns)]
    if len(set(pair)) != 2 or len(pair) != 2 or -1 in pair:
        raise DataError(f"Contours need two `columns` among {layout.names}, not {columns!r}.")
    return pair


def _require_area(density: Density, pair: list[int]) -> None:
    """Refuse two columns whose values do not fill an area."""
    columns, layout = density._bound.columns, density._bound.layout
    for column in np.array(pair)[columns.discrete[pair]]:
        raise ModelError(f"Contours need continuous columns, unlike {layout.describe(column)}.")
    if np.flatnonzero(columns.support.block == min(pair)).tolist() == sorted(pair):
        raise ModelError(
            f"These two columns make up a {columns.noun[pair[0]]}, so they lie on a curve and have "
            "no contours. Plot a histogram of `sample`."
        )


def _evaluated(
    learned: Density, source: Density, sides: list[_Side], pair: list[int], seed: int
) -> np.ndarray:
    grid = np.empty((_CELLS, _CELLS, 2))
    grid[..., pair] = np.stack(np.meshgrid(*(s.centres for s in sides), indexing="ij"), axis=-1)
    rows = grid.reshape(-1, 2)
    log_density = source.log_prob(labelled(learned, rows), seed=seed)
    return np.exp(log_density - log_density.max()).reshape(_CELLS, _CELLS)


def _smoothed(rows: np.ndarray, sides: list[_Side], count: int) -> np.ndarray:
    """A kernel estimate with Scott's bandwidth for `count` rows, reflected at the grid's ends."""
    counts = np.histogramdd(rows, [side.edges for side in sides])[0]
    widths = [side.spread * count ** (-1 / 6) for side in sides]
    return gaussian_filter(
        counts, widths, mode=["wrap" if s.circular else "reflect" for s in sides]
    )


def levels_holding(density: np.ndarray, masses: Sequence[float]) -> np.ndarray:
    """The densities above which each of `masses` lies."""
    descending = np.sort(density.ravel())[::-1]
    return np.unique(np.interp(masses, descending.cumsum() / descending.sum(), descending))
