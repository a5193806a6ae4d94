"""What the covariates explain of other columns, with no help from the model."""

import numpy as np

from sm_latent.data import Table
from sm_latent.inference.findings._shared import WIDEST, standardised

_KNOTS = 6


def covariate_basis(table: Table, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Orthonormal columns for a constant, each level, and a linear spline of each number."""
    c = table.covariates(positions)
    features, extra = [np.ones(len(c)), *standardised(c).T], []
    for values, covariate in zip(c.T, table.layout.given.columns, strict=True):
        if covariate.levels:
            extra += [values == code for code in np.unique(values)[:WIDEST]]
        else:
            knots = np.unique(np.quantile(values, np.arange(1, _KNOTS + 1) / (_KNOTS + 1)))
            extra += [np.maximum(values - knot, 0) / (values.std() or 1) for knot in knots]
    design = np.column_stack([*features, *extra[: min(WIDEST, len(c) // 10)]])
    sizes, axes = np.linalg.eigh(design.T @ design)
    kept = sizes > 1e-10 * sizes[-1]
    return design @ (axes[:, kept] / np.sqrt(sizes[kept]))


def residuals(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What least squares on the `basis` leaves of the values."""
    return values - basis @ (basis.T @ values)
