"""Discrete columns that the model can predict perfectly, so that an estimate runs to infinity.

That happens if some direction in θ makes no row's neighbour more likely than it was, and some less
(Albert and Anderson 1984). A search follows it until those neighbours have no chance left, so it
is sought among the directions that change only such neighbours.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit

from sm_latent._jax import Program, compiled
from sm_latent.data import Row
from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings._shared import some, thinned
from sm_latent.model import Joint
from sm_latent.model.parameters import entry_names

# A candidate direction changes neighbours whose chances over the table sum to less than this.
_UNLIKELY = 1e-1, 1e-4, 1e-7
_SLACK = 0.01  # The share of the largest change that counts as none.
_MOST_ENTRIES, _MOST_NUMBERS = 2000, 1 << 26  # Of θ, and in one evaluation of all neighbours.


def separation(bound: BoundModel, theta: np.ndarray, rows: int) -> Iterator[Finding]:
    """It looks at the sample, out of so many `rows`."""
    if not bound.columns.discrete.any() or len(theta) > _MOST_ENTRIES:
        return
    joint, rng, (x, c) = bound.joint(), np.random.default_rng(0), bound.rows(bound.sample)
    column, values, exists = bound.columns.neighbours(x, np)
    kept = np.flatnonzero(~np.isnan(x).any(1))
    kept = kept[thinned(len(kept), max(_MOST_NUMBERS // (joint.cost * len(column)), 1))]
    if not len(kept):
        return
    inputs = theta, Row(x[kept], c[kept]), values[kept], rng.normal(size=(len(kept), joint.size))
    model = joint, bound.space.constrain, column, *inputs

    ratios = np.asarray(_changes(*model, 0 * theta)[0], float)
    exists = exists[kept] & np.isfinite(ratios)
    ratios, signs = np.where(exists, ratios, 0), exists * rng.choice([-1, 1], exists.shape)
    if ratios.min() > np.log(_UNLIKELY[0] / rows):
        return
    plain, weighted = (
        np.nan_to_num(np.asarray(_slopes(*model, one), float))
        for one in (signs, signs * np.sqrt(expit(ratios)))
    )
    unit = 1 / np.linalg.norm(plain, axis=0).clip(1e-30)
    _, sizes, axes = np.linalg.svd(plain * unit, full_matrices=False)
    used = sizes > 1e-4 * sizes[0]  # The others change no ratio, but for rounding.
    basis = unit[:, None] * axes[used].T / sizes[used]
    _, roots, turn = np.linalg.svd(weighted @ basis, full_matrices=False)
    for level in _UNLIKELY:
        faint = basis @ turn[roots**2 * rows < level].T
        if not faint.size:
            return
        # The combination that accounts best for the present ratios is the one that was followed.
        changes = np.array([_changes(*model, one)[1] for one in faint.T])[:, exists]
        shares = np.linalg.lstsq(np.nan_to_num(changes.T), ratios[exists])[0]
        change, sizes = shares @ changes, np.abs(faint @ shares / unit)
        if change.max() < -_SLACK * change.min():
            names = np.array(entry_names(bound.space.free_shapes))[sizes > _SLACK * sizes.max()]
            yield Finding(
                "separation",
                f"The fit has no finite optimum: {some([repr(str(one)) for one in names])} can "
                "grow without limit, as some values of the discrete columns never occur together, "
                "or are perfectly predicted. Do not read those estimates. Add a `penalty=`, merge "
                "rare categories, or leave a term out.",
            )
            return


def _ratios(
    joint: Joint, constrain: Program, column: Array, theta: Array, row: Row, values: Array, u: Array
) -> Array:
    """ℓ(x′, u) - ℓ(x, u) for each neighbour x′ of a row."""
    others = jnp.where(column[:, None] == jnp.arange(len(row.x)), values[:, None], row.x)
    at = jax.vmap(joint.given(row.c), (None, 0, None, None))
    found = at(constrain(theta), jnp.vstack([row.x, others]), u, jnp.ones_like(u))
    return found[1:] - found[0]


@compiled
def _changes(joint: Joint, constrain: Program, column: Array, theta: Array, *rest: Any) -> tuple:
    """The ratios of all rows, and their slopes along a direction, which is the last argument."""
    each = jax.vmap(partial(_ratios, joint, constrain, column), (None, 0, 0, 0))
    return jax.jvp(lambda theta: each(theta, *rest[:-1]), (theta,), (rest[-1],))


@compiled
def _slopes(joint: Joint, constrain: Program, column: Array, theta: Array, *rest: Any) -> Array:
    """For each row, the gradient of the sum of its ratios, with the last argument as weights."""

    def total(theta: Array, *own: Any) -> Array:
        ratios = _ratios(joint, constrain, column, theta, *own[:-1])
        return jnp.where(own[-1] != 0, ratios, 0) @ own[-1]

    return jax.vmap(partial(jax.grad(total), theta))(*rest)
