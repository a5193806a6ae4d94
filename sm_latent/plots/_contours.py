"""Contours of a density beside those of the truth."""

from collections.abc import Hashable, Sequence

import numpy as np
import scipy
from matplotlib.axes import Axes

from sm_latent._numbers import precision
from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError
from sm_latent.frontends import BoundModel
from sm_latent.inference.held_out import Rows
from sm_latent.plots._regions import OUTLYING, cell_centres, draw_regions, smoothed
from sm_latent.plots._rows import column_places, complete_rows, labelled, named_sources
from sm_latent.plots._style import MARGIN, axes, name_axes


@precision()
def contours(
    learned: Density,
    true: Density | Rows | None = None,
    *,
    columns: Sequence[Hashable] | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The smallest regions that hold 25, 50, 75 and 95%, under `learned` and under `true`.

    Densities of two columns and no continuous latents are evaluated on a grid. Otherwise both
    sides are samples under the same smoothing, which stays within the support and wraps around
    the circle. With covariates, draws are at those of the data if `true` is data, and otherwise at
    those of each density's training rows.

    Args:
        learned: A `Fit` or a `Density`.
        true: Another `Density`, rows of data, or None.
        columns: Two columns, by label or by position. By default, the first two.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    sources, bound = named_sources(learned, true), learned._bound
    pair = _pair(bound, (0, 1) if columns is None else columns)
    samples = complete_rows(learned, sources, pair, seed)
    pooled = np.concatenate(list(samples.values()))
    sides = np.array([_side(bound, *one) for one in zip(pair, pooled.T, strict=True)])
    limits, spread = sides[:, :2], sides[:, 2]
    fewest, circular = min(map(len, samples.values())), bound.columns.support.circular[pair]
    exact = bound.layout.width == 2 and all(
        isinstance(one, Density)
        and not (one._bound.flattened.continuous or one._bound.layout.given)
        for one in sources.values()
    )

    ax = axes(ax)
    for name, source in sources.items():
        if exact and isinstance(source, Density):
            grid = cell_centres(limits)[..., pair]  # Swapping two columns is its own inverse.
            log_density = source.log_prob(labelled(learned, np.concatenate(grid)), seed=seed)
            density = scipy.special.softmax(log_density).reshape(grid.shape[:2])
        else:
            density = smoothed(samples[name], limits, spread, fewest, circular)
        draw_regions(ax, name, limits, density)
    name_axes(ax, *(bound.layout.names[column] for column in pair))
    ax.set(xlim=limits[0], ylim=limits[1])
    ax.legend(frameon=False)
    return ax


def _pair(bound: BoundModel, columns: Sequence[Hashable]) -> list[int]:
    """The places of two columns whose values fill an area."""
    geometry, layout = bound.columns, bound.layout
    if not (pair := column_places(layout, columns, 2)):
        raise DataError(f"Contours need two `columns` among {layout.names}, not {columns!r}.")
    for column in np.array(pair)[geometry.discrete[pair]]:
        raise ModelError(f"Contours need continuous columns, unlike {layout.describe(column)}.")
    if np.flatnonzero(geometry.support.block == min(pair)).tolist() == sorted(pair):
        raise ModelError(
            f"These two columns make up a {geometry.noun[pair[0]]}, so they lie on a curve and "
            "have no contours. Plot a histogram of `sample`."
        )
    return pair


def _side(bound: BoundModel, column: int, values: np.ndarray) -> tuple[float, float, float]:
    """The picture's two ends along a column, and the spread of its values."""
    if np.isfinite(seam := bound.units.seam[column]):
        return seam, seam + 2 * np.pi, min(scipy.stats.circstd(values), 1)
    low, high = np.quantile(values, [OUTLYING, 1 - OUTLYING])
    margin = MARGIN * (high - low)
    ends = bound.ends[:, column]
    spread = min(values.std(), scipy.stats.iqr(values, scale="normal") or np.inf)
    return max(low - margin, ends[0]), min(high + margin, ends[1]), spread
