"""Compositions in a triangle, and directions on a globe."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.ndimage import gaussian_filter

from sm_latent._numbers import precision
from sm_latent.errors import DataError, ModelError
from sm_latent.plots._contours import levels_holding
from sm_latent.plots._rows import complete_rows, named_sources
from sm_latent.plots._style import BLUE, GREEN, axes, verbatim
from sm_latent.density import Density

_CELLS = 160  # Along the height of a picture.
_POINTS = 3000  # The most rows that are shown.
_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_RIM, _APART = 2**0.5, 3.1  # A hemisphere's radius on an equal-area map, and the next one's place.
_GRID: dict[str, Any] = {"color": "0.88", "linewidth": 0.7, "zorder": 0}


@precision()
def ternary(
    learned: Density,
    true: Any = None,
    *,
    columns: Sequence[Hashable] | None = None,
    masses: Sequence[float] = (0.5, 0.75, 0.95),
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Three shares of a simplex in a triangle, with the smallest regions that hold `masses`.

    A point is nearer to a corner the more it has of that share. If the simplex has further shares,
    the three are scaled to sum to 1. Contours are those of smoothed draws.

    Args:
        learned: A `Fit` or a `Density` with columns on a simplex.
        true: Rows of data, which are shown as points, another `Density`, or None.
        columns: Three columns of one simplex, by label or by position. By default, its first.
        masses: The probability inside each contour.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    sources = named_sources(learned, true, masses)
    chosen, points = _three(learned, "simplex", columns), {}
    for name, source in sources.items():
        rows = complete_rows(learned, source, true, chosen, seed)
        rows = rows[rows.sum(1) > 0]
        points[name] = rows / rows.sum(1, keepdims=True) @ _CORNERS

    ax = axes(ax)
    for corner, name in enumerate(learned._bound.layout.names[i] for i in chosen):
        here, first, second = np.roll(_CORNERS, -corner, 0)
        for share in (0.2, 0.4, 0.6, 0.8):
            ends = share * here + (1 - share) * np.array([first, second])
            ax.plot(*ends.T, **_GRID)
            x, y = ends[0] + 0.04 * (first - second)
            ax.text(x, y, f"{share:g}", ha="center", va="center", size="x-small", color="0.4")
        x, y = here + np.array([0, 0.04 if corner == 2 else -0.07])
        ax.text(x, y, name, ha="center", **verbatim([name]))
    ax.plot(*_CORNERS[[0, 1, 2, 0]].T, color="black", linewidth=1)
    edges = np.linspace(0, 1, _CELLS + 1)
    x, y = np.meshgrid(*[(edges[1:] + edges[:-1]) / 2] * 2, indexing="ij")
    _draw(ax, points, [edges, edges], y < 3**0.5 * np.minimum(x, 1 - x), masses)
    ax.set(xlim=(-0.1, 1.1), ylim=(-0.1, 0.97))
    return ax


@precision()
def sphere(
    learned: Density,
    true: Any = None,
    *,
    columns: Sequence[Hashable] | None = None,
    masses: Sequence[float] = (0.5, 0.75, 0.95),
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Directions on an equal-area map, with the smallest regions that hold `masses`.

    The map is centred on the directions' main axis. It shows both hemispheres from outside or, if
    one holds nearly all, only the part that is used. Grid lines are 15° apart, about the third
    column's axis. Contours are those of smoothed draws.

    Args:
        learned: A `Fit` or a `Density` with columns on a sphere.
        true: Rows of data, which are shown as points, another `Density`, or None.
        columns: Three columns of one sphere, by label or by position. By default, its first. If
            it has more, the three are scaled to unit length.
        masses: The probability inside each contour.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    sources = named_sources(learned, true, masses)
    chosen, rows = _three(learned, "sphere", columns), {}
    for name, source in sources.items():
        own = complete_rows(learned, source, true, chosen, seed)
        own = own[own.any(1)]
        rows[name] = own / np.linalg.norm(own, axis=1, keepdims=True)
    frame = _view(next(iter(rows.values())))
    depth = min(np.quantile(one @ frame[2], 0.002) for one in rows.values())
    rim = _RIM if depth < 0 else min(1.15 * np.sqrt(2 - 2 * depth), _RIM)
    centres = [0, _APART] if depth < 0 else [0]

    def mapped(x: np.ndarray) -> np.ndarray:
        """Lambert's projection. What is not shown is NaN."""
        across, up, front = frame @ x.T
        plane = np.sqrt(2 / (1 + abs(front))) * np.array([np.where(front < 0, -across, across), up])
        shown = (np.hypot(*plane) <= rim + 1e-9) & ((front >= 0) | (depth < 0))
        return np.where(shown, plane + np.outer([_APART, 0], front < 0), np.nan).T

    ax, turn = axes(ax), np.linspace(0, 2 * np.pi, 721)
    for angle in np.radians(np.arange(-90, 90, 15)):
        for latitude, longitude in ((angle + 0 * turn, turn), (turn, angle + 0 * turn)):
            around = np.cos(latitude) * np.array([np.cos(longitude), np.sin(longitude)])
            line = mapped(np.vstack([around, np.sin(latitude)]).T)
            line[1:][np.diff(line[:, 0] > _APART / 2)] = np.nan
            ax.plot(*line.T, **_GRID)
    for centre in centres:
        ax.plot(centre + rim * np.cos(turn), rim * np.sin(turn), color="black", linewidth=1)
    names = [learned._bound.layout.names[i] for i in chosen]
    for label, place in zip(
        [sign + name for sign in "+−" for name in names],
        mapped(np.vstack([np.eye(3), -np.eye(3)])),
        strict=True,
    ):
        if not np.isnan(place).any():
            ax.plot(*place, "k+", zorder=4)
            style = {"textcoords": "offset points", "zorder": 4, **verbatim([label])}
            ax.annotate(label, tuple(place), (4, 4), **style)
    middle = ", ".join(f"{name} {value:.2f}" for name, value in zip(names, frame[2], strict=True))
    captions = f"centre: {middle}", "the far side"
    for centre, caption in zip(centres, captions, strict=False):
        style = {"ha": "center", "va": "top", "size": "small", **verbatim([caption])}
        ax.text(centre, -1.05 * rim, caption, **style)

    step = 2 * rim / _CELLS
    edges = [np.arange(-rim, end + rim + step / 2, step) for end in (centres[-1], 0)]
    x, y = np.meshgrid(*(one[1:] - step / 2 for one in edges), indexing="ij")
    inside = np.any([np.hypot(x - centre, y) < rim for centre in centres], 0)
    _draw(ax, {name: mapped(one) for name, one in rows.items()}, edges, inside, masses)
    ax.set(xlim=(-1.05 * rim, centres[-1] + 1.05 * rim), ylim=(-1.2 * rim, 1.3 * rim))
    return ax


def _three(density: Density, noun: str, columns: Sequence[Hashable] | None) -> list[int]:
    """The places of three columns of one sphere or simplex."""
    geometry, layout = density._bound.columns, density._bound.layout
    blocks = np.where(geometry.noun == noun, geometry.support.block, -1)
    wide = [one for one in np.unique(blocks[blocks >= 0]) if (blocks == one).sum() >= 3]
    if not wide:
        raise ModelError(f"This plot needs three columns or more on a {noun}. See `support=`.")
    if columns is None:
        return np.flatnonzero(blocks == wide[0])[:3].tolist()
    places: dict[Hashable, int] = {i: i for i in range(layout.width)}
    places |= {label: i for i, label in enumerate(layout.labels or ())}
    chosen = [places.get(column, -1) for column in columns]
    if (
        len(chosen) != 3
        or len({*chosen} - {-1}) != 3
        or {*blocks[chosen]} not in [{b} for b in wide]
    ):
        names = [name for name, block in zip(layout.names, blocks, strict=True) if block in wide]
        raise DataError(f"`columns` must be three of one {noun}, among {names}, not {columns!r}.")
    return chosen


def _view(x: np.ndarray) -> np.ndarray:
    """Axes to the right, up and towards the viewer, who faces the main axis with north up."""
    front = np.linalg.eigh(x.T @ x)[1][:, -1]
    front = front * (1 if x.mean(0) @ front >= 0 else -1)
    right = np.cross(np.eye(3)[2 if abs(front[2]) < 0.99 else 1], front)
    right /= np.linalg.norm(right)
    return np.array([right, np.cross(front, right), front])


def _draw(
    ax: Axes,
    points: dict[str, np.ndarray],
    edges: list[np.ndarray],
    inside: np.ndarray,
    masses: Sequence[float],
) -> None:
    """Data as points, and draws as contours of a kernel estimate that stays `inside`."""
    handles, step = [], edges[1][1] - edges[1][0]
    for name, own in points.items():
        own = own[~np.isnan(own).any(1)]
        if name == "data":
            shown = np.random.default_rng(0).permutation(own)[:_POINTS]
            ax.scatter(shown[:, 0], shown[:, 1], 6, BLUE, alpha=0.45, linewidths=0)
            handles.append(Line2D([], [], color=BLUE, marker=".", linestyle="", label=name))
            continue
        # Scott's bandwidth, from the narrower side.
        spread = np.subtract(*np.quantile(own, [0.84, 0.16], axis=0)).min() / 2
        width = max(spread * len(own) ** (-1 / 6) / step, 1)
        smooth, reach = (
            gaussian_filter(one, width, mode="constant")
            for one in (np.histogramdd(own, edges)[0], 1.0 * inside)
        )
        density = np.where(inside, smooth / np.maximum(reach, 1e-9), 0)
        colour = GREEN if name == "learned" else BLUE
        style: Literal["dashed", "solid"] = "dashed" if name == "learned" else "solid"
        centres, levels = [one[1:] - step / 2 for one in edges], levels_holding(density, masses)
        ax.contour(
            *centres, np.ma.array(density, mask=~inside).T, levels, colors=colour, linestyles=style
        )
        handles.append(Line2D([], [], color=colour, linestyle=style, label=name))
    ax.legend(handles=handles, frameon=False, loc="upper right")
    ax.set_aspect("equal")
    ax.set_axis_off()
