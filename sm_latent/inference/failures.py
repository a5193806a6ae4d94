"""Situations in which score matching itself goes wrong, judged after a fit.

`rows` are the training rows and `draws` are those of the fitted density, both in the model's
units. The draws are NaN if it cannot be sampled.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings import hard_edges
from sm_latent.objectives import Context, Objective

_BINS = 24
_WIDEST = 200  # Checks that look at pairs of columns take this many.


def data_failures(bound: BoundModel, objective: Objective, draws: np.ndarray) -> Iterator[Finding]:
    rows = bound.units.encode(bound.sample.rows())
    if objective._needs_curvature and not objective._noisy:
        yield from _low_edges(bound, rows, draws)
        if not getattr(objective, "regularization", 0):
            yield from _ties(bound, rows)
    yield from _informative_holes(bound, rows)
    yield from _separated_modes(bound, objective, rows, draws)
    yield from _unequal_units(bound, objective, rows)


def local_optima(restarts: np.ndarray) -> Iterator[Finding]:
    """From each run's objective and log-likelihood. A run that failed is no optimum."""
    objective, likelihood = restarts[np.isfinite(restarts).all(1)].T
    if len(objective):
        worse = likelihood < likelihood.max() - 0.05
    else:
        objective = restarts[np.isfinite(restarts[:, 0]), 0]
        lowest = objective.min(initial=np.inf)
        worse = objective - lowest > 0.05 * abs(lowest)
    if worse.any():
        yield Finding(
            "local optima",
            f"The objective has local optima: {worse.sum()} of {len(worse)} starts ended worse "
            f"than the best, with objectives from {objective.min():.4g} to {objective.max():.4g}. "
            "The best was kept, but a better one may exist. Raise `restarts=`, or start from the "
            "data with `init=`.",
        )


def _low_edges(bound: BoundModel, rows: np.ndarray, draws: np.ndarray) -> Iterator[Finding]:
    """Cliffs too low to be sure of from the data alone, which count if the model spills over."""
    beyond = np.stack([draws < np.nanmin(rows, axis=0), draws > np.nanmax(rows, axis=0)]).mean(1)
    if np.isnan(draws).any() or (beyond > 0.005 + 8 / np.isfinite(rows).sum(0)).any():
        yield from hard_edges(bound, height=0.4)


def _ties(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    """Columns on a grid coarser than about 0.4 deviations, or with one value that stands out."""
    tied = []
    for column, values in enumerate(rows.T):
        counts = np.sort(np.unique(values[~np.isnan(values)], return_counts=True)[1])
        share = counts[-1] / counts.sum()
        coarse = counts[-1] - 2 * np.sqrt(counts[-1]) > 0.13 * counts.sum()
        if counts[-1] >= 10 and (coarse or (share > 0.05 and counts[-1] > 5 * counts[-2:][0])):
            tied.append(f"{share:.0%} of {bound.layout.describe(column)}")
    if tied:
        yield Finding(
            "ties",
            f"The data are tied or coarsely rounded: one value makes up {_some(tied)}. A flexible "
            "model can lower the objective without limit by a spike there. Use Denoising with "
            "noise as wide as the rounding, or Implicit(regularization=...).",
        )


def _informative_holes(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    """Whether one column's level or spread differs between rows with and without another."""
    if not bound.sample.incomplete:
        return
    from scipy.stats import rankdata

    rows = rows[:, :_WIDEST]
    holes, seen = np.isnan(rows).astype(float), np.isfinite(rows).astype(float)
    ranks = (rankdata(rows, axis=0, nan_policy="omit") - 0.5) / np.maximum(seen.sum(0), 1) - 0.5
    lacking = holes.T @ seen  # Rows that lack the first column and hold the second.
    variance = lacking * (1 - lacking / np.maximum(seen.sum(0), 1))
    scores = np.zeros_like(variance)
    for feature in (ranks, np.abs(ranks)):
        centred = np.ma.masked_invalid(feature).anom(axis=0)
        standard = (centred / centred.std(axis=0)).filled(0)
        scores = np.maximum(scores, np.abs(holes.T @ standard) / np.sqrt(np.maximum(variance, 1)))
    if scores.max() > -ndtri(0.001 / (4 * scores.size)):
        lost, other = map(int, np.unravel_index(scores.argmax(), scores.shape))
        yield Finding(
            "missing entries",
            f"Entries are not missing completely at random: whether {bound.layout.describe(lost)} "
            f"is missing depends on {bound.layout.describe(other)}. Marginalising them then biases "
            "score matching. Fit groups of rows within which the holes are random, or refit on "
            "tables that a model of the holes has imputed.",
        )


class _Valley(NamedTuple):
    place: float
    share: float  # Of the rows below it.


def _valley(values: np.ndarray) -> _Valley | None:
    """A place with a twentieth of the values on each side, and far fewer than either peak."""
    values = values[~np.isnan(values)]
    if len(np.unique(values)) < 3 * _BINS:  # Rounding leaves bins empty too.
        return None
    counts, edges = np.histogram(values, _BINS, tuple(np.quantile(values, [0.01, 0.99])))
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    centres = (edges[1:] + edges[:-1]) / 2
    shares = np.searchsorted(np.sort(values), centres) / len(values)
    depth = (counts + 2 * np.sqrt(counts + 1)) / np.maximum(peaks, 1)
    depth[np.abs(shares - 0.5) > 0.45] = np.inf
    best = depth.argmin()
    return _Valley(centres[best], shares[best]) if depth[best] < 0.2 else None


def _separated_modes(
    bound: BoundModel, objective: Objective, rows: np.ndarray, draws: np.ndarray
) -> Iterator[Finding]:
    """A gap along a column or a principal axis. Under added noise, only if the weights are off."""
    columns = bound.columns
    linear = np.flatnonzero(~columns.support.circular)[:_WIDEST]
    rows, draws = (((x - columns.centre) / columns.spread)[:, linear] for x in (rows, draws))
    views = [(bound.layout.describe(c), rows[:, i], draws[:, i]) for i, c in enumerate(linear)]
    filled = np.nan_to_num(rows)
    for axis in np.linalg.eigh(filled.T @ filled)[1].T[::-1][:4] if len(linear) > 1 else []:
        views.append(("a combination of columns", rows @ axis, draws @ axis))
    for name, seen, drawn in views:
        if valley := _valley(seen):
            modelled = np.nan if np.isnan(drawn).any() else (drawn < valley.place).mean()
            if objective._noisy and abs(modelled - valley.share) < 0.05 + 1.5 / np.sqrt(len(seen)):
                continue
            weight = "" if np.isnan(modelled) else f" and {modelled:.0%} of the model's draws"
            yield Finding(
                "separated modes",
                f"The data have well separated modes along {name}, with {valley.share:.0%} of the "
                f"rows{weight} on one side. The score says almost nothing of their weights. Use "
                "Denoising with several `levels`, the largest as wide as the gap.",
            )
            return


def _unequal_units(bound: BoundModel, objective: Objective, rows: np.ndarray) -> Iterator[Finding]:
    context = Context(bound.layout, bound.columns, np.zeros(0), False, lambda: rows)
    pull = context.weights(getattr(objective, "scale", None)) / bound.columns.spread**2
    if pull.max() > 100 * pull.min():
        narrow, wide = (bound.layout.describe(int(i)) for i in (pull.argmax(), pull.argmin()))
        yield Finding(
            "units",
            f"The columns are in different units: {narrow} weighs {pull.max() / pull.min():,.0f} "
            f"times as much in the objective as {wide}, which is then fitted loosely. Give the "
            'objective scale="data", or use transform="standardize".',
        )


def _some(items: list[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
