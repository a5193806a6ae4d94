"""Predictions and their bands, against one covariate."""

from collections.abc import Hashable

import numpy as np
from matplotlib.axes import Axes

from sm_latent._numbers import precision
from sm_latent.data import Table
from sm_latent.data.covariates import find_column
from sm_latent.data.frames import as_pandas
from sm_latent.density import Density
from sm_latent.errors import DataError, ModelError
from sm_latent.geometry import wrap
from sm_latent.inference._shared import covariate_names
from sm_latent.inference.held_out import Rows
from sm_latent.inference.total_variation import MODEL_DRAWS
from sm_latent.integrals.views import mean_rows
from sm_latent.plots._style import GREEN, VERBATIM, axes, draw_data, name_axes

_CURVE, _BINS = 100, 20  # The most places along a curve, and the most bins of pooled rows.
_BIN_ROWS = 10, 200  # The fewest rows that make a bin, and the most that stand for it.
# The probability within each band, whose tails are equal, and its opacity.
_BANDS = {0.95: 0.2, 0.5: 0.4}
_BAR = 0.7  # The width of a level's band, where levels are 1 apart.


@precision()
def predictions(
    fit: Density,
    table: Rows,
    covariate: Hashable,
    *,
    column: Hashable | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The mean of a modelled column, and 50% and 95% bands for new values, against a covariate.

    If other covariates vary in `table`, the predictions for its rows are pooled in bins along
    this one, so that they compare with the data. For a curve with the others held still, pass a
    table in which they are constant. The bands take the parameters as known, and any group as new.

    Args:
        fit: A `Fit` or a `Density` with covariates.
        table: The rows to predict. If it has the modelled columns, they are shown as points.
        covariate: The label, or for an array the position, of the covariate.
        column: That of the modelled column. By default, the first.
        seed: Fixes the random draws.
        ax: The axes to draw on. By default, those of a new figure.
    """
    if not (isinstance(fit, Density) and fit._bound.layout.given):
        raise ModelError("`fit` must be a Fit or a Density with covariates. See `given=` in `fit`.")
    bound, layout = fit._bound, fit._bound.layout
    bound.require_no_atoms("A plot of draws beside rows", hurdles=False)
    if bound.grouped and not bound.known.normalised:
        raise ModelError("Unless the model is normalised, rows need their groups. Use `predict`.")
    across = _place(fit, covariate, layout.given.keys, "covariate")
    up = 0 if column is None else _place(fit, column, list(layout.keys), "column")
    rows, rng = _read(fit, table).sample(), np.random.default_rng(seed)
    c, levels = rows.covariates(), layout.given.columns[across].levels
    bins = [rng.permutation(one)[: _BIN_ROWS[1]] for one in _bins(c, across, levels is not None)]
    # Each bin is filled to one size by repeating all its rows in turn.
    size = max(map(len, bins))
    chosen = np.concatenate([np.resize(one, size) for one in bins])
    found = fit._replicate(rows.take(chosen), -(-MODEL_DRAWS // size), seed, means=True).told()
    means = bound.units.encode(found.means).reshape(len(bins), size, -1)
    mean = mean_rows(bound, np.full(means.shape[:2], 1 / size), means)[:, up]
    offsets = found.draws[..., up].reshape(-1, len(bins), size) - mean[:, None]
    places = c[chosen, across].reshape(len(bins), size).mean(1)

    ax, seen = axes(ax), rows.rows()[:, up]
    if bound.columns.support.circular[up]:  # Each angle is shown on the turn nearest to the mean.
        offsets, mean = wrap(offsets), np.unwrap(mean)
        nearest = np.interp(c[:, across], places, mean)
        seen = nearest + wrap(seen - nearest)
    if not np.isnan(seen).all():
        jitter = bool(levels) * rng.uniform(-_BAR, _BAR, len(c)) / 3
        draw_data(ax, np.column_stack([c[:, across] + jitter, seen]))
    apart = levels or len(bins) == 1  # Then each place gets a bar, and no line joins them.
    for mass, alpha in _BANDS.items():
        low, high = mean + np.quantile(offsets, [0.5 - mass / 2, 0.5 + mass / 2], (0, 2))
        style: dict = {"facecolor": GREEN, "alpha": alpha, "label": f"{mass:.0%} band"}
        if apart:
            ax.bar(places, high - low, _BAR, low, **style)
        else:
            ax.fill_between(places, low, high, **style)
    ax.plot(places, mean, "kD" if apart else "k-", label="mean", zorder=3)
    ax.use_sticky_edges = False
    if levels:
        names = [str(levels[round(code)]) for code in places]
        ax.set_xticks(places, names, **VERBATIM)
    name_axes(ax, covariate_names(layout)[across], layout.names[up])
    ax.legend(frameon=False)
    return ax


def _place(fit: Density, key: Hashable, keys: list[Hashable], argument: str) -> int:
    layout = fit._bound.layout
    if (found := find_column(key, layout.header, bool(layout.labels), argument)) not in keys:
        raise DataError(f"`{argument}` must be one of {keys}, not {key!r}.")
    return keys.index(found)


def _read(fit: Density, table: Rows) -> Table:
    """The table, with its modelled columns if it has them."""
    layout, source = fit._bound.layout, as_pandas(table)
    if layout.labels and hasattr(source, "columns"):
        whole = all(label in source.columns for label in layout.labels)
    else:
        whole = np.ndim(source) == 2 and np.shape(source)[1] > len(layout.given)
    return fit._bound.read(table, missing=True) if whole else fit._bound.read_covariates(table)


def _bins(c: np.ndarray, across: int, categorical: bool) -> list[np.ndarray]:
    """The rows that stand for each place along the axis."""
    values, first, which, counts = np.unique(c[:, across], True, True, True)
    if not (categorical or np.ptp(np.delete(c, across, 1), axis=0).any()):  # A row at each place.
        grid = np.linspace(values[0], values[-1], _CURVE)
        return list(first[np.unique(np.searchsorted(values, grid)), None])
    count = int(np.clip(len(c) // _BIN_ROWS[0], 2, _BINS))
    if not categorical and len(values) > count:
        which = (count * (counts.cumsum() - counts / 2) // len(c))[which]
    return [np.flatnonzero(which == one) for one in np.unique(which)]
