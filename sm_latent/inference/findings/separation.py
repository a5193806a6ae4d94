"""Discrete columns that the model can predict perfectly, so that an estimate runs to infinity.

That happens if some direction in θ makes no row's neighbour more likely than it was, and some less
(Albert and Anderson 1984). A search follows it until those neighbours have no chance left, so it
is sought among the directions that change only such neighbours.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy.special import expit

from sm_latent._jax import Program, compiled
from sm_latent.data import Row
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import INVOLVED, TINY, some, thinned
from sm_latent.model import Joint
from sm_latent.model.parameters import entry_names

# A candidate direction changes neighbours whose chances over the table sum to less than this.
_UNLIKELY = 1e-1, 1e-4, 1e-7
_SLACK = 0.01  # The share of the largest change that counts as none.
_IDLE = 1e-4  # A direction that does less than this share of the most changes no ratio.
_MOST_ENTRIES, _MOST_NUMBERS = 2000, 2**26  # Of θ, and in one evaluation of all neighbours.


def separation(
    bound: BoundModel, theta: np.ndarray, rows: int, rises: Callable[[np.ndarray], bool]
) -> Iterator[Finding]:
    """It looks at the sample, out of so many `rows`.

    A cell may be certain given the others and the objective still have a minimum, as a likelihood
    of other columns may. So it is asked whether that `rises` along the direction.
    """
    if not bound.columns.discrete.any() or len(theta) > _MOST_ENTRIES:
        return
    joint, rng, (x, c) = bound.joint(), np.random.default_rng(0), bound.rows(bound.sample)
    column, values, exists = bound.columns.neighbours(x, np)
    most = max(_MOST_NUMBERS // (joint.cost * len(column)), 1)
    kept = thinned(np.flatnonzero(~np.isnan(x).any(1)), most)
    if not len(kept):
        return
    cases = Row(x[kept], c[kept]), values[kept], rng.normal(size=(len(kept), joint.size))
    model = Partial(_ratios, joint, bound.space.constrain, column), theta, cases

    ratios = np.asarray(_changes(*model, 0 * theta)[0], float)
    exists = exists[kept] & np.isfinite(ratios)
    ratios, signs = np.where(exists, ratios, 0), exists * rng.choice([-1, 1], exists.shape)
    if ratios.min() > np.log(_UNLIKELY[0] / rows):
        return
    plain, weighted = (
        np.nan_to_num(np.asarray(_gradients(*model, one), float))
        for one in (signs, signs * np.sqrt(expit(ratios)))
    )
    unit = 1 / np.linalg.norm(plain, axis=0).clip(TINY**0.5)
    _, sizes, axes = np.linalg.svd(plain * unit, full_matrices=False)
    used = sizes > _IDLE * sizes[0]
    basis = unit[:, None] * axes[used].T / sizes[used]
    _, roots, turn = np.linalg.svd(weighted @ basis, full_matrices=False)
    for level in _UNLIKELY:
        unlikely = basis @ turn[roots**2 * rows < level].T
        if not unlikely.size:
            return
        # The combination that accounts best for the present ratios is the one that was followed.
        changes = np.array([_changes(*model, one)[1] for one in unlikely.T])[:, exists]
        shares = np.linalg.lstsq(np.nan_to_num(changes.T), ratios[exists])[0]
        change, sizes = shares @ changes, np.abs(unlikely @ shares / unit)
        if change.max() < -_SLACK * change.min() and not rises(unlikely @ shares):
            names = np.array(entry_names(bound.space.free_shapes))[sizes > INVOLVED * sizes.max()]
            yield Finding(
                "separation",
                f"The fit has no finite optimum: {some([repr(str(one)) for one in names])} can "
                "grow without limit, as some values of the discrete columns never occur together, "
                "or are perfectly predicted. Do not read those estimates. Add a `penalty=`, merge "
                "rare categories, or leave a term out.",
            )
            return


def _ratios(joint: Joint, constrain: Program, column: Array, theta: Array, case: tuple) -> Array:
    """ℓ(x′, u) - ℓ(x, u) for each neighbour x′ of a row. A case is the row, their values and u."""
    row, values, u = case
    others = jnp.where(column[:, None] == jnp.arange(len(row.x)), values[:, None], row.x)
    at = jax.vmap(joint.given(row.c), (None, 0, None, None))
    found = at(constrain(theta), jnp.vstack([row.x, others]), u, jnp.ones_like(u))
    return found[1:] - found[0]


@compiled
def _changes(ratios: Partial, theta: Array, cases: tuple, direction: Array) -> tuple:
    """The ratios of all rows, and their derivatives along a direction of θ."""
    return jax.jvp(lambda theta: jax.vmap(partial(ratios, theta))(cases), (theta,), (direction,))


@compiled
def _gradients(ratios: Partial, theta: Array, cases: tuple, weights: Array) -> Array:
    """For each row, the gradient of the weighted sum of its ratios."""

    def total(theta: Array, case: tuple, own: Array) -> Array:
        return jnp.where(own != 0, ratios(theta, case), 0) @ own

    return jax.vmap(partial(jax.grad(total), theta))(cases, weights)
