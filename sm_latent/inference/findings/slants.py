"""Rows that end at an edge which no column has by itself."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.spatial import ConvexHull, QhullError

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import some_columns, standardised, thinned
from sm_latent.inference.findings.cliffs import LEAST_ROWS, find_cliff, is_own_edge

_MOST_ROWS = 4000  # A cliff is judged by a few hundred of the lowest, so more would add little.
_PAIRED = 6  # With up to this many columns, each pair is searched for an edge,
_SIDES = 6  # along so many of the most crowded sides of its convex hull.
_CROWD = 40  # A side is crowded if this many rows lie near it.
_FITTED = 3  # The lowest sums that are left out, as the direction was chosen to pass through them.
_CORNER = 0.1  # An edge whose rows lie in this outer share of one column is that column's own.
_PERCENT = 100  # Shares are of this whole, or of 1.
_CLOSE, _ROUNDED = 0.85, 1.015  # Their largest sum lies between these fractions of it.
_SPILLED = 15  # So many rows would pass the whole if the columns were independent. None may.


def slanted_edges(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    """Shares with one left out, or else a cliff in some weighted sum of columns."""
    linear = np.flatnonzero(bound.columns.support.linear)
    complete = np.flatnonzero(~np.isnan(rows[:, linear]).any(1))
    if len(linear) < 2 or len(complete) < LEAST_ROWS:
        return
    complete = thinned(complete, _MOST_ROWS)
    found = _shares(bound, complete) or _cliff(bound, rows, linear, complete)
    if found:
        yield Finding(
            "slanted edge",
            f"The rows end at a slanted edge in {some_columns(bound.layout, found)}, "
            "as shares do when one is left out. A support bounds each column by itself, so the "
            "model does not end there. Add the last share and declare constraints.simplex, or "
            "model columns that are free of the edge, such as the log ratios of the shares or the "
            "difference of two ordered columns.",
        )


def _shares(bound: BoundModel, positions: np.ndarray) -> list[int]:
    """Columns, declared positive, whose sum comes close to a whole and never passes it."""
    x, rng = bound.sample.rows(positions), np.random.default_rng(0)
    support = bound.columns.support
    bounded = support.linear & np.isfinite(support.lower) & (x >= 0).all(0)
    for whole in (1, _PERCENT):
        columns = np.flatnonzero(bounded & (x <= whole).all(0) & (x > whole / _PERCENT).any(0))
        if len(columns) < 2 or not _CLOSE < x[:, columns].sum(1).max() / whole < _ROUNDED:
            continue
        if (rng.permuted(x[:, columns], axis=0).sum(1) > _ROUNDED * whole).sum() >= _SPILLED:
            return columns.tolist()
    return []


def _cliff(
    bound: BoundModel, rows: np.ndarray, columns: np.ndarray, positions: np.ndarray
) -> list[int]:
    """The first columns in which some weighted sum has a cliff, if there are any."""
    support, rows = bound.columns.support, rows[positions]
    for chosen, weights in _directions(rows, columns.tolist()):
        x = rows[:, chosen]
        sums = x @ weights
        corner = np.where(weights > 0, support.lower[chosen], support.upper[chosen])
        if cliff := find_cliff(np.sort(sums)[_FITTED:], weights @ corner):
            # Rows that crowd into a corner, or against one column's own end, are not at a slant.
            below = (x < np.median(x[np.argsort(sums)[: cliff.rows]], axis=0)).mean(0)
            slanted = np.minimum(below, 1 - below).min() >= max(_CORNER, cliff.rows / len(x))
            if slanted and is_own_edge(sums, bound.sample.take(positions)):
                return chosen
    return []


def _directions(x: np.ndarray, columns: list[int]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Columns and weights: the sum of all, and normals to crowded sides of each pair's hull."""
    for sign in (1, -1):
        yield columns, np.full(len(columns), sign)
    for pair in map(list, itertools.combinations(columns if len(columns) <= _PAIRED else [], 2)):
        points = standardised(x[:, pair])
        try:
            normals = ConvexHull(points).equations[:, :2]
        except QhullError:  # They lie on a line.
            continue
        depths = -points @ normals.T
        nearest = np.partition(depths, _CROWD, axis=0)[_CROWD] - depths.min(0)
        for normal in normals[np.argsort(nearest / depths.std(0))[:_SIDES]]:
            if normal.all():
                yield pair, -normal / x[:, pair].std(axis=0)
