"""Rows that end at an edge which no column has by itself."""

import itertools
from collections.abc import Iterator

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings._shared import some, standardised, thinned
from sm_latent.inference.findings.cliffs import find_cliff
from sm_latent.inference.findings.regression import covariate_basis, residuals

_PAIRED = 6  # With up to this many columns, each pair is searched for an edge.
_SIDES, _FITTED, _ROWS = 6, 3, 4000
_CROWD = 40  # A side is crowded if this many rows lie near it.
_WHOLES = 1.0, 100.0  # What shares are shares of.
_CLOSE, _ROUNDED = 0.85, 1.015  # Their largest sum lies between these fractions of it.
_SPILLED = 15  # So many rows would pass the whole if the columns were independent. None may.


def slanted_edges(bound: BoundModel, rows: np.ndarray) -> Iterator[Finding]:
    linear = np.flatnonzero(bound.columns.support.linear)
    complete = np.flatnonzero(~np.isnan(rows[:, linear]).any(1))
    if len(linear) < 2 or len(complete) < 100:
        return
    complete = complete[thinned(len(complete), _ROWS)]
    found = _shares(bound, complete) or next(_cliffs(bound, rows, linear, complete), [])
    if found:
        yield Finding(
            "slanted edge",
            f"The rows end at a slanted edge in {some(list(map(bound.layout.describe, found)))}, "
            "as shares do when one is left out. A support bounds each column by itself, so this "
            "edge can bias score matching. Add the last share and declare constraints.simplex, or "
            "model columns that are free of the edge, such as the log ratios of the shares or the "
            "difference of two ordered columns.",
        )


def _shares(bound: BoundModel, positions: np.ndarray) -> list[int]:
    """Columns, declared positive, whose sum comes close to a whole and never passes it."""
    x, rng = bound.sample.rows(positions), np.random.default_rng(0)
    support = bound.columns.support
    bounded = support.linear & np.isfinite(support.lower) & (x >= 0).all(0)
    for whole in _WHOLES:
        columns = np.flatnonzero(bounded & (x <= whole).all(0) & (x > whole / 100).any(0))
        if len(columns) < 2 or not _CLOSE < x[:, columns].sum(1).max() / whole < _ROUNDED:
            continue
        if (rng.permuted(x[:, columns], axis=0).sum(1) > _ROUNDED * whole).sum() >= _SPILLED:
            return columns.tolist()
    return []


def _cliffs(
    bound: BoundModel, rows: np.ndarray, columns: np.ndarray, positions: np.ndarray
) -> Iterator[list[int]]:
    """Sets of columns in which some weighted sum has a cliff."""
    support = bound.columns.support
    for places, weights in _directions(rows[positions][:, columns]):
        chosen = columns[places]
        x = rows[positions][:, chosen]
        sums = x @ weights
        corner = np.where(weights > 0, support.lower[chosen], support.upper[chosen])
        # The lowest few are left out, as the direction was chosen to pass through them.
        cliff = find_cliff(np.sort(sums)[_FITTED:], weights @ corner)
        if not cliff:
            continue
        edge = np.argsort(sums)[: cliff.rows]
        # Rows that crowd into a corner, or against one column's own end, are not at a slant.
        ranks = (x < np.median(x[edge], axis=0)).mean(0)
        if np.abs(ranks - 0.5).max() > 0.5 - max(0.1, cliff.rows / len(x)):
            continue
        scatter = residuals(covariate_basis(bound.sample, positions), sums)[edge]
        if cliff.width < np.abs(scatter).mean():  # Otherwise the cliff may be a covariate's.
            yield chosen.tolist()


def _directions(x: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Columns and weights: the sum of all, and normals to crowded sides of each pair's hull."""
    from scipy.spatial import ConvexHull, QhullError

    width = x.shape[1]
    for sign in (1, -1):
        yield list(range(width)), np.full(width, sign)
    for pair in map(list, itertools.combinations(range(width if width <= _PAIRED else 0), 2)):
        points = standardised(x[:, pair])
        try:
            hull = ConvexHull(points)
        except QhullError:  # They lie on a line.
            continue
        normals = hull.equations[:, :2]
        depths = -points @ normals.T
        nearest = np.partition(depths, _CROWD, axis=0)[_CROWD] - depths.min(0)
        for normal in normals[np.argsort(nearest / depths.std(0))[:_SIDES]]:
            if normal.all():
                yield pair, -normal / x[:, pair].std(axis=0)
