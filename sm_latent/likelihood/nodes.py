"""Fixed points in x that cover a density of few columns, at each value of its covariates.

They follow from the data alone, so that their sum is a smooth function of θ.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from sm_latent.frontends import BoundModel
from sm_latent.sampling.quadrature import Grid

# Nodes along each axis, and their reach and finest spacing in deviations of the data. Given its
# covariates a column may be far narrower than that, so its nodes crowd about the row's own value.
_ONE, _TWO, _GIVEN = (8192, 1e6, 1.0), (320, 300.0, 0.5), (384, 1e4, 0.01)


class Nodes(NamedTuple):
    """Arrays with the axes (rows, nodes, …). `hidden` marks those within rounding of a boundary."""

    x: np.ndarray
    log_volumes: np.ndarray
    hidden: np.ndarray
    grid: Grid

    def integrate(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log Z and its error, from the sum of each node's log density and `log_volumes`."""
        with np.errstate(all="ignore"):
            log_z, errors = self.grid.integrate(terms - self.grid.log_volumes)
            return log_z, errors + 10 * (softmax(terms, 1) * self.hidden).sum(1)


def place_nodes(bound: BoundModel, near: np.ndarray) -> Nodes | None:
    """Those for the covariates of each row of `near`, or None if there are too many columns."""
    columns, given = bound.columns, bool(bound.layout.given)
    periodic = columns.coordinates == "periodic"
    if bound.joint().size or len(periodic) > (1 if given else 2):
        return None
    points, reach, scale = _GIVEN if given else _ONE if len(periodic) == 1 else _TWO
    grid, scales = Grid.of(periodic, points, reach / scale), np.where(periodic, 1, scale)
    with np.errstate(all="ignore"):
        centres = given * np.nan_to_num(columns.to_free(columns.interior(near, xp=np)))
        x, log_jacobian = columns.from_free(centres[:, None] + scales * grid.nodes, xp=np)
        hidden = columns.unresolved(columns.natural(x)).any(2)
    return Nodes(x, grid.log_volumes + np.log(scales).sum() + log_jacobian.sum(2), hidden, grid)
