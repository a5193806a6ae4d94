"""Data that have no density: rows on a surface, and values that repeat."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import (
    INVOLVED,
    MOST_CELLS,
    ROWS_PER_TERM,
    some,
    some_columns,
    standardised,
    thinned,
)
from sm_latent.objectives import Objective

_MOST_COLUMNS = 1000  # The time grows as the cube of their number.
# Deviations from a surface, in units of the columns' own. Below the first, the rows are on it.
# Up to the second, they are if rounding explains as much.
_EXACT, _ROUNDED = 1e-5, 0.08
_ROUNDING_ERROR = 0.36  # In steps. It is 1/√12, and a quarter more for chance.
_DIGITS = 7  # Those of single precision, in which the data may have been stored.
_WHOLE = 0.05  # A number that is further than this from a whole one is never taken for it.
_READ = 32  # The values whose digits are read. So many do not all end in zero by chance.
_COARSE = 0.13  # The most common value has this share, on a grid of a third of a deviation.
_SPIKE, _STANDS_OUT = 0.05, 5  # A spike has this share, and so many times any other value's rows.
_LEAST_TIES = 10  # Fewer are too few to pull a fit.


def tied_columns(bound: BoundModel) -> Iterator[Finding]:
    """Columns of which a weighted sum, or a weighted sum of squares, is constant."""
    linear = np.flatnonzero(bound.columns.support.linear)[:_MOST_COLUMNS]
    if len(linear) < 2:
        return
    x = bound.sample.rows()[:, linear]
    x = x[~np.isnan(x).any(1)]
    x = thinned(x, max(MOST_CELLS // len(linear), ROWS_PER_TERM * len(linear)))
    if len(x) < 2 * len(linear) + ROWS_PER_TERM:  # So few rows lie near some surface by chance.
        return
    step = _rounding(x)
    if len(tied := _tie(x, step)) > 1:
        fault = "a weighted sum of them is constant, as for shares"
        remedy = "Leave one out or, for shares, give them the support constraints.simplex"
    elif len(tied := _tie(x**2, 2 * np.sqrt((x**2).mean(0)) * step)) > 1:
        fault = "a sum of their squares is constant, as for rows of unit length"
        remedy = "Give them the support constraints.sphere"
    else:
        return
    names = some_columns(bound.layout, linear[tied])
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
    allowed = np.clip(_ROUNDING_ERROR * np.linalg.norm(errors), _EXACT, _ROUNDED)
    return np.flatnonzero((deviation < allowed) & (weights > INVOLVED * weights.max()))


def _rounding(x: np.ndarray) -> np.ndarray:
    """The last decimal place that each column's largest values use, or 0."""
    # Rounding to significant digits is coarsest in the largest quarter.
    largest = thinned(np.sort(np.abs(x), axis=0)[-len(x) // 4 :], _READ)
    steps = np.logspace(-_DIGITS, 3, _DIGITS + 4)[:, None]
    multiples = largest[:, None] / steps
    slack = np.minimum(steps.min() * multiples, _WHOLE)
    return (steps * (np.abs(multiples - multiples.round()) <= slack).all(0)).max(0)


def tied_values(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    """Columns on a grid coarser than about 0.4 deviations, or with one value that stands out."""
    tied, whole = [], False
    for column in np.flatnonzero(bound.columns.support.kind == 0):
        counts = np.unique_counts(rows[~np.isnan(rows[:, column]), column]).counts
        *_, second, most = np.sort(np.append(counts, 0))
        share = most / counts.sum()
        coarse = share * (1 - 2 / np.sqrt(most)) > _COARSE  # By two standard errors.
        if most >= _LEAST_TIES and (coarse or (share > _SPIKE and most > _STANDS_OUT * second)):
            tied.append(f"{share:.0%} of {bound.layout.describe(column)}")
            whole |= not (bound.sample.rows()[:, column] % 1 > 0).any()
    if tied:
        remedy = "Give whole numbers a discrete support, such as nonnegative_integer. " * whole
        yield Finding(
            "ties",
            f"The data are tied or coarsely rounded: one value makes up {some(tied)}. A density "
            f"gives that no chance, and a flexible one can put a spike there. {remedy}Model "
            "rounding with IntervalCensoredDistribution, and true zeros with HurdleDistribution.",
        )


def zero_shares(bound: BoundModel, objective: Objective, rows: np.ndarray) -> Iterator[Finding]:
    """Exact zeros on a simplex, to which a density gives no chance, unless a margin hides them."""
    zeros = bound.columns.together & bound.columns.support.bounded & (rows <= 0)
    margins = bound.layout.each(getattr(objective, "margin", None), None, "margin")
    zeros &= pd.isna(margins)
    if zeros.any():
        names = some_columns(bound.layout, np.flatnonzero(zeros.any(0)))
        yield Finding(
            "zeros",
            f"{zeros.any(1).sum():,} of {len(rows):,} rows have a share of exactly 0, in {names}. "
            "Each is taken as a share too small to record, so what is estimated is a density with "
            "no mass on the zeros themselves. If they are true zeros, that is biased: use "
            "Implicit(margin=...), which estimates the shape where all shares exceed the margin.",
        )
