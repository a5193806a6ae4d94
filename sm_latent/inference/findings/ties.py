"""Data that have no density: rows on a surface, and values that repeat."""

from collections.abc import Iterator

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings._shared import some, standardised, thinned
from sm_latent.objectives import Context, Objective

_MOST_COLUMNS, _MOST_CELLS = 1000, 400_000
# Deviations from a surface, in units of the columns' own. Below the first, the rows are on it.
# Up to the second, they are if rounding explains as much.
_EXACT, _ROUNDED = 1e-5, 0.08


def tied_columns(bound: BoundModel) -> Iterator[Finding]:
    """Columns of which a weighted sum, or a weighted sum of squares, is constant."""
    linear = np.flatnonzero(bound.columns.support.linear)[:_MOST_COLUMNS]
    if len(linear) < 2:
        return
    x = bound.sample.rows()[:, linear]
    x = x[~np.isnan(x).any(1)]
    x = x[thinned(len(x), max(_MOST_CELLS // len(linear), 8 * len(linear)))]
    if len(x) < 2 * len(linear) + 10:  # So few rows lie near some surface by chance.
        return
    step = _rounding(x)
    if len(tied := _tie(x, step)) > 1:
        fault = "a weighted sum of them is constant, as for shares"
        remedy = "Leave one out or, for shares, give them the support constraints.simplex"
    elif len(tied := _tie(x**2, 2 * np.sqrt((x**2).mean(0)) * step)) > 1:
        fault = "a sum of their squares is constant, as for rows of unit length"
        remedy = "Give them the support constraints.sphere, or use Denoising"
    else:
        return
    names = some(list(map(bound.layout.describe, linear[tied])))
    yield Finding(
        "tied columns",
        f"The rows have no density in {names}: {fault}. The estimates are then wrong. {remedy}.",
    )


def _tie(x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The columns in a linear relation that is exact, but for rounding to their `steps`."""
    spread, z = x.std(axis=0), standardised(x)
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    weights = np.abs(axes[:, 0])
    errors = weights * steps / np.where(spread > 0, spread, np.inf)
    # The least of many directions is too small by this factor (Marchenko and Pastur 1967).
    deviation = np.sqrt(max(variances[0], 0)) / (1 - np.sqrt(x.shape[1] / len(x)))
    rounded = deviation < min(_ROUNDED, 1.25 * np.sqrt((errors**2).sum() / 12))
    tied = deviation < _EXACT or rounded
    return np.flatnonzero(tied & (weights > 0.02 * weights.max()))


def _rounding(x: np.ndarray) -> np.ndarray:
    """The last decimal place that each column's largest values use, or 0."""
    largest = np.sort(np.abs(x), axis=0)[-max(len(x) // 4, 1) :]
    largest = largest[thinned(len(largest), 32)]
    steps = 10.0 ** np.arange(-7, 4)[:, None, None]
    slack = np.minimum(1e-7 * largest / steps, 0.05) + 1e-9  # They may have been float32.
    fits = (np.abs(largest / steps - np.round(largest / steps)) <= slack).all(1)
    return (fits * steps[:, 0]).max(0)


def tied_values(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    """Columns on a grid coarser than about 0.4 deviations, or with one value that stands out."""
    tied, whole = [], False
    for column in np.flatnonzero(bound.columns.support.kind == 0):
        values = rows[:, column]
        counts = np.sort(np.unique(values[~np.isnan(values)], return_counts=True)[1])
        share = counts[-1] / counts.sum()
        coarse = counts[-1] - 2 * np.sqrt(counts[-1]) > 0.13 * counts.sum()
        if counts[-1] >= 10 and (coarse or (share > 0.05 and counts[-1] > 5 * counts[-2:][0])):
            tied.append(f"{share:.0%} of {bound.layout.describe(column)}")
            whole |= not (bound.sample.rows()[:, column] % 1 > 0).any()
    if tied:
        discrete = whole * (
            "Give whole numbers a discrete support: constraints.boolean, integer_interval(a, b) or "
            "nonnegative_integer. Otherwise use"
        )
        yield Finding(
            "ties",
            f"The data are tied or coarsely rounded: one value makes up {some(tied)}. A flexible "
            f"model can lower the objective without limit by a spike there. {discrete or 'Use'} "
            "Denoising with noise as wide as the rounding, or Implicit(regularization=...).",
        )


def zero_shares(bound: BoundModel, objective: Objective, rows: np.ndarray) -> Iterator[Finding]:
    """Exact zeros on a simplex, to which a density gives no chance, unless a margin hides them."""
    zeros = bound.columns.together & bound.columns.support.bounded & (rows <= 0)
    if (margin := getattr(objective, "margin", None)) is not None:
        context = Context(bound.layout, bound.columns, np.zeros(0), False, lambda: rows)
        zeros &= np.isnan(context.distances("margin", margin))  # type: ignore[arg-type]
    if zeros.any():
        names = some([bound.layout.describe(i) for i in np.flatnonzero(zeros.any(0))])
        yield Finding(
            "zeros",
            f"{zeros.any(1).sum():,} of {len(rows):,} rows have a share of exactly 0, in {names}. "
            "Each is taken as a share too small to record, so what is estimated is a density with "
            "no mass on the zeros themselves. If they are true zeros, that is biased: use "
            "Implicit(margin=...), which estimates the shape where all shares exceed the margin.",
        )
