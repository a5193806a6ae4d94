"""Fixed points that cover a joint of few dimensions, at each value of its covariates.

They follow from the data alone, so that their sum is a smooth function of θ.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_latent.frontends import BoundModel
from sm_latent.geometry.base import resolution
from sm_latent.model import Joint
from sm_latent.sampling.quadrature import Grid

# Nodes along each axis, and their reach and finest spacing in deviations of the data. Given its
# covariates a column may be far narrower than that, so its nodes crowd about the row's own value.
_ONE, _TWO, _GIVEN = (8192, 1e6, 1.0), (384, 1e4, 0.5), (384, 1e4, 0.01)
LATENT_GRIDS = {1: (128, 100.0), 2: (48, 20.0)}  # Nodes and reach, beside discrete columns.
_STATES = 1 << 18, 4096  # The most nodes of those: in all, and at each value of the covariates.
_FAR_END = 0.875  # The share of a count's list within which its mass must lie.


class Nodes(NamedTuple):
    """Arrays with the axes (rows, nodes, …). `hidden` marks those that should have no mass.

    They lie within rounding of a boundary, or at the far end of a sum over counts. Any latents
    follow the columns in `x`.
    """

    x: np.ndarray
    log_volumes: np.ndarray
    hidden: np.ndarray
    grid: Grid | None  # Each state of discrete columns has a copy of it, if there is one.

    def integrate(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log Z and its error, from the sum of each node's log density and `log_volumes`."""
        with np.errstate(all="ignore"):
            log_z, errors = logsumexp(terms, 1), np.zeros(len(terms))
            if self.grid:
                by_node = logsumexp(terms.reshape(len(terms), -1, len(self.grid.nodes)), 1)
                errors = self.grid.integrate(by_node - self.grid.log_volumes)[1]
            return log_z, errors + 10 * (softmax(terms, 1) * self.hidden).sum(1)


def place_nodes(bound: BoundModel, near: np.ndarray) -> Nodes | None:
    """Those for the covariates of each row of `near`, or None if there are too many dimensions."""
    columns, joint, given = bound.columns, bound.joint(), bool(bound.layout.given)
    if columns.discrete.any():
        return _states(bound, len(near))
    periodic = np.append(columns.coordinates == "periodic", np.array(joint.periodic, bool))
    if len(periodic) > (1 if given else 2):
        return None
    points, reach, scale = _GIVEN if given else _ONE if len(periodic) == 1 else _TWO
    grid, scales = Grid.of(periodic, points, reach / scale), np.where(periodic, 1, scale)
    free, u = np.split(scales * grid.nodes, [near.shape[1]], 1)
    with np.errstate(all="ignore"):
        centres = given * np.nan_to_num(columns.to_free(columns.interior(near, xp=np)))
        x, log_jacobian = columns.from_free(centres[:, None] + free, xp=np)
        hidden = columns.unresolved(columns.natural(x)).any(2)
    hidden |= (np.array(joint.bent, bool) & (u < np.log(resolution(0)))).any(1)
    x = np.dstack([x, np.broadcast_to(u, (len(x), *u.shape))])
    return Nodes(x, grid.log_volumes + np.log(scales).sum() + log_jacobian.sum(2), hidden, grid)


def latent_nodes(joint: Joint) -> Nodes:
    """A grid over the latents alone, with no axis for the rows."""
    if not joint.size:
        return Nodes(np.zeros((1, 0)), np.zeros(1), np.zeros(1, bool), None)
    grid = Grid.of(np.array(joint.periodic), *LATENT_GRIDS[joint.size])
    hidden = (np.array(joint.bent) & (grid.nodes < np.log(resolution(0)))).any(1)
    return Nodes(grid.nodes, grid.log_volumes, hidden, grid)


def _states(bound: BoundModel, copies: int) -> Nodes | None:
    """Every row of discrete columns, at each node of a grid over any latents.

    A search may stretch a count, so its list is doubled.
    """
    columns, joint = bound.columns, bound.joint()
    if not columns.discrete.all() or joint.size > max(LATENT_GRIDS):
        return None
    u, log_volumes, rounded, grid = latent_nodes(joint)
    whole = columns.support.upper - columns.support.lower + 1
    sizes = np.minimum(2 * columns.reach, whole)
    if np.log(sizes).sum() > np.log((_STATES[bool(bound.layout.given)] + 0.5) / len(u)):
        return None
    codes = np.indices(sizes.astype(int)).reshape(len(sizes), -1).T
    x = np.hstack([(codes + columns.support.lower).repeat(len(u), 0), np.tile(u, (len(codes), 1))])
    hidden = ((sizes < whole) & (codes >= _FAR_END * sizes)).any(1)
    parts = x, np.tile(log_volumes, len(codes)), (hidden[:, None] | rounded).ravel()
    x, log_volumes, hidden = (np.broadcast_to(one, (copies, *one.shape)) for one in parts)
    return Nodes(x, log_volumes, hidden, grid)
