"""Compositions in a triangle, and directions on a globe."""

from collections.abc import Hashable, Sequence
from itertools import cycle

import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.path import Path
from scipy.spatial.transform import Rotation

from sm_latent._numbers import precision
from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError
from sm_latent.inference.held_out import Rows
from sm_latent.plots._regions import OUTLYING, cell_centres, draw_regions, smoothed
from sm_latent.plots._rows import column_places, complete_rows, named_sources
from sm_latent.plots._style import MARGIN, axes, draw_data, name_point

_CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]])
_TICKS = np.arange(1, 5) / 5  # The shares at which a triangle has grid lines.
_TURN = np.linspace(0, 2 * np.pi, 721)  # A circle, in steps of half a degree.
_GRATICULE = 30  # The steps between a globe's grid lines.
_RIM, _APART = np.sqrt(2), 3  # A hemisphere's radius on the map, and the next one's place.


@precision()
def ternary(
    learned: Density,
    true: Density | Rows | None = None,
    *,
    columns: Sequence[Hashable] | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Three shares of a simplex in a triangle, with the regions that `contours` would draw.

    A point is nearer to a corner the more it has of that share. If the simplex has further shares,
    the three are scaled to sum to 1. Contours are those of smoothed draws.

    Args:
        learned: A `Fit` or a `Density` with columns on a simplex.
        true: Rows of data, which are shown as points, another `Density`, or None.
        columns: Three columns of one simplex, by label or by position. By default, its first.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    names, shares = _three(learned, true, "simplex", columns, seed)
    ax, grid = axes(ax), []
    for corner, name in enumerate(names):
        here, first, second = np.roll(_CORNERS, -corner, 0)
        for share in _TICKS:
            grid.append(share * here + (1 - share) * np.array([first, second]))
            name_point(ax, f"{share:g}", grid[-1][0], first - second, "x-small")
        name_point(ax, name, here, (0, 2 if here[1] else -2))
    points = {name: one @ _CORNERS for name, one in shares.items()}
    return _draw(ax, points, [_CORNERS[[0, 1, 2, 0]]], grid)


@precision()
def sphere(
    learned: Density,
    true: Density | Rows | None = None,
    *,
    columns: Sequence[Hashable] | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Directions on an equal-area map, with the regions that `contours` would draw.

    The map is centred on the directions' main axis. It shows both hemispheres from outside or, if
    one holds nearly all, only the part that is used. Grid lines are 15° apart, about the third
    column's axis. Contours are those of smoothed draws. If the sphere has further columns, the
    three are scaled to unit length.

    Args:
        learned: A `Fit` or a `Density` with columns on a sphere.
        true: Rows of data, which are shown as points, another `Density`, or None.
        columns: Three columns of one sphere, by label or by position. By default, its first.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    names, directions = _three(learned, true, "sphere", columns, seed)
    view = _view(next(iter(directions.values())))
    # The height towards the viewer above which nearly all directions lie.
    depth = min(np.quantile(one @ view[2], OUTLYING) for one in directions.values())
    rim = min((1 + MARGIN) * np.sqrt(2 - 2 * depth), _RIM)
    caption = "centre: " + ", ".join(map("{} {:.2f}".format, names, view[2]))
    # For each hemisphere that is shown: 1 for the near one or -1, its place and its caption.
    sides = [(1, 0, caption), (-1, _APART, "the far side")][: 2 if depth < 0 else 1]

    def mapped(x: np.ndarray) -> np.ndarray:
        """Lambert's projection of the directions on each side in turn. What is hidden is NaN."""
        across, up, front = view @ x.T
        across, up = np.sqrt(2 / (1 + abs(front))) * [across, up]
        front[np.hypot(across, up) > rim] = np.nan
        parts = [
            np.where(sign * front >= 0, [centre + sign * across, up], np.nan)
            for sign, centre, _ in sides
        ]
        return np.hstack(parts).T

    ax = axes(ax)
    ends = mapped(np.vstack([np.eye(3), -np.eye(3)]))  # Matplotlib leaves out those at NaN.
    ax.plot(*ends.T, "k+")
    for point, name in zip(ends, cycle(sign + name for sign in "+−" for name in names)):
        name_point(ax, name, point, (1, 1))
    cosine, sine, outlines = np.cos(_TURN), np.sin(_TURN), []
    for _, centre, caption in sides:
        name_point(ax, caption, np.array([centre, -rim]), (0, -1), "small")
        outlines.append(np.column_stack([centre + rim * cosine, rim * sine]))
    # With the axes (longitude, latitude, coordinate), and so a meridian on each line.
    globe = np.dstack(
        [np.outer(cosine, cosine), np.outer(sine, cosine), np.tile(sine, (len(sine), 1))]
    )
    grid = [*globe[::_GRATICULE], *globe.swapaxes(0, 1)[::_GRATICULE]]
    points = {name: mapped(one) for name, one in directions.items()}
    return _draw(ax, points, outlines, list(map(mapped, grid)))


def _three(
    learned: Density,
    true: Density | Rows | None,
    noun: str,
    columns: Sequence[Hashable] | None,
    seed: int,
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The names of three columns of one sphere or simplex, and each source's rows of them.

    The rows are scaled to lie on such a surface by themselves.
    """
    sources = named_sources(learned, true)
    geometry, layout = learned._bound.columns, learned._bound.layout
    blocks = geometry.support.block
    members = (np.flatnonzero(blocks == one) for one in np.unique(blocks[geometry.noun == noun]))
    if not (wide := [one.tolist() for one in members if len(one) >= 3]):
        raise ModelError(f"This plot needs three columns or more on a {noun}. See `support=`.")
    chosen = wide[0][:3] if columns is None else column_places(layout, columns, 3)
    if not (chosen and any(set(chosen) <= set(one) for one in wide)):
        names = [layout.names[column] for one in wide for column in one]
        raise DataError(f"`columns` must be three of one {noun}, among {names}, not {columns!r}.")
    scaled = {}
    for name, rows in complete_rows(learned, sources, chosen, seed).items():
        rows = rows[rows.any(1)]
        scaled[name] = rows / np.linalg.norm(rows, 2 if noun == "sphere" else 1, 1, keepdims=True)
    return [layout.names[column] for column in chosen], scaled


def _view(x: np.ndarray) -> np.ndarray:
    """Axes to the right, up and towards the viewer, who faces the main axis with north up."""
    front = np.linalg.eigh(x.T @ x)[1][:, -1]
    front = front * np.copysign(1, x.mean(0) @ front)
    _, y, z = np.eye(3)
    return Rotation.align_vectors([z, y], [front, z], [np.inf, 1])[0].as_matrix()


def _draw(
    ax: Axes, points: dict[str, np.ndarray], outlines: list[np.ndarray], grid: list[np.ndarray]
) -> Axes:
    """Data as points, and draws as contours of a kernel estimate that stays within the outlines."""
    for colour, lines in ("gainsboro", grid), ("black", outlines):
        for line in lines:
            ax.plot(*line.T, color=colour, linewidth=1, zorder=0)
    limits = np.quantile(np.vstack(outlines), [0, 1], axis=0).T
    cells = cell_centres(limits)
    inside = np.any([Path(one).contains_points(np.concatenate(cells)) for one in outlines], 0)
    for name, own in points.items():
        own = own[~np.isnan(own).any(1)]
        if name == "data":
            draw_data(ax, own)
        else:  # The narrower spread is used, as the gap between two hemispheres is none.
            spread = scipy.stats.iqr(own, 0, scale="normal").min()
            density = smoothed(own, limits, spread, len(own), inside=inside.reshape(len(cells), -1))
            draw_regions(ax, name, limits, density)
    ax.use_sticky_edges = False
    ax.margins(y=MARGIN / 2)
    ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), ncols=2)
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax
