"""Fixed points in x that cover a density of few columns, at each value of its covariates.

They follow from the data alone, so that their sum is a smooth function of θ.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_latent.frontends import BoundModel
from sm_latent.sampling.quadrature import Grid

# Nodes along each axis, and their reach and finest spacing in deviations of the data. Given its
# covariates a column may be far narrower than that, so its nodes crowd about the row's own value.
_ONE, _TWO, _GIVEN = (8192, 1e6, 1.0), (320, 300.0, 0.5), (384, 1e4, 0.01)
_STATES = 1 << 16, 1024  # The most that are summed: in all, and at each value of the covariates.


class Nodes(NamedTuple):
    """Arrays with the axes (rows, nodes, …). `hidden` marks those that should have no mass.

    They lie within rounding of a boundary, or at the far end of a sum over counts.
    """

    x: np.ndarray
    log_volumes: np.ndarray
    hidden: np.ndarray
    grid: Grid | None  # None if the nodes are the states of discrete columns.

    def integrate(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log Z and its error, from the sum of each node's log density and `log_volumes`."""
        with np.errstate(all="ignore"):
            log_z, errors = logsumexp(terms, 1), np.zeros(len(terms))
            if self.grid:
                log_z, errors = self.grid.integrate(terms - self.grid.log_volumes)
            return log_z, errors + 10 * (softmax(terms, 1) * self.hidden).sum(1)


def place_nodes(bound: BoundModel, near: np.ndarray) -> Nodes | None:
    """Those for the covariates of each row of `near`, or None if there are too many columns."""
    columns, given = bound.columns, bool(bound.layout.given)
    periodic = columns.coordinates == "periodic"
    if columns.discrete.any():
        return _states(bound, len(near))
    if bound.joint().size or len(periodic) > (1 if given else 2):
        return None
    points, reach, scale = _GIVEN if given else _ONE if len(periodic) == 1 else _TWO
    grid, scales = Grid.of(periodic, points, reach / scale), np.where(periodic, 1, scale)
    with np.errstate(all="ignore"):
        centres = given * np.nan_to_num(columns.to_free(columns.interior(near, xp=np)))
        x, log_jacobian = columns.from_free(centres[:, None] + scales * grid.nodes, xp=np)
        hidden = columns.unresolved(columns.natural(x)).any(2)
    return Nodes(x, grid.log_volumes + np.log(scales).sum() + log_jacobian.sum(2), hidden, grid)


def _states(bound: BoundModel, copies: int) -> Nodes | None:
    """Every row of discrete columns. A search may stretch a count, so its list is doubled."""
    columns = bound.columns
    whole = columns.support.upper - columns.support.lower + 1
    sizes = np.minimum(2 * columns.reach, whole)
    if bound.joint().size or not columns.discrete.all():
        return None
    if np.log(sizes).sum() > np.log(_STATES[bool(bound.layout.given)] + 0.5):
        return None
    codes = np.indices(sizes.astype(int)).reshape(len(sizes), -1).T
    hidden = ((sizes < whole) & (codes >= 0.875 * sizes)).any(1)
    parts = codes + columns.support.lower, np.zeros(len(codes)), hidden
    x, log_volumes, hidden = (np.broadcast_to(one, (copies, *one.shape)) for one in parts)
    return Nodes(x, log_volumes, hidden, None)
