"""What the covariates explain of other columns, with no help from the model."""

import numpy as np

from sm_latent.data import Table
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import ROUNDING, ROWS_PER_TERM, WIDEST, standardised

_PIECES = 7  # Of a spline, each with as many rows. They can follow a few bends.


def unexplained(bound: BoundModel) -> np.ndarray:
    """What the covariates leave of the sample's columns that lie on a line. The others are 0."""
    x, linear = bound.rows(bound.sample).x, bound.columns.support.linear
    left = residuals(covariate_basis(bound.sample), bound.padded(x))
    return np.where(linear, left + 0 * x, 0)


def covariate_basis(table: Table) -> np.ndarray:
    """Orthonormal columns for a constant, each level, and a linear spline of each number."""
    c, extra = standardised(table.covariates()), []
    for values, covariate in zip(c.T, table.layout.given.columns, strict=True):
        if covariate.levels:
            extra += [values == level for level in np.unique(values)[:WIDEST]]
        else:
            knots = np.unique(np.quantile(values, np.arange(1, _PIECES) / _PIECES))
            extra += [np.maximum(values - knot, 0) for knot in knots]
    most = min(WIDEST, len(c) // ROWS_PER_TERM)
    design = np.column_stack([np.ones(len(c)), c, *extra[:most]])
    sizes, axes = np.linalg.eigh(design.T @ design)
    kept = sizes > ROUNDING * sizes[-1]
    return design @ (axes[:, kept] / np.sqrt(sizes[kept]))


def residuals(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What least squares on the `basis` leaves of the values."""
    return values - basis @ (basis.T @ values)
