"""A rough score-matching loss, with no draws, for a joint that pairs each latent with one number.

Each latent is held at its posterior's mode, so log p̃ ≈ max ℓ. That is exact where the posterior
only shifts as the row changes, as a normal latent's does, and the logarithm of a Gamma precision's.
It guides a search, and never decides where that ends.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.model.split import Mixed, Split

_WIDE = 1e4  # With this bend, a positive latent's map is the exponential.
_LONGEST = 2.0  # Of Newton's steps towards a mode.
_STEPS, _NEAR = 30, 0.03  # The most of them, and the length of the last. Its square is the error.


def modal_losses(joint: Joint, params: Params, rows: Row, weights: Array) -> tuple[Array, Array]:
    """Σ wᵢ(½sᵢ² + cᵢ) for each row, with one weight for each column, and the scores s."""
    split, zeros = joint.split, jnp.zeros(joint.size)
    assert split and split.paired is not None
    own = slice(split.paired, split.paired + joint.size)

    def mix(params: Params, row: Row) -> Mixed:
        return split.mix(joint.given(row.c).inputs(params, row.x, zeros, zeros + 1))

    def loss(row: Row, v: Array) -> tuple[Array, Array]:
        mixed, rates = mix(params, row), partial(_rates, split, joint, params, row)
        (_, slope), (_, bend) = rates(mixed.y, v, along_y=False)
        v = v - slope / stop_gradient(bend)  # This step lets the mode follow θ.
        (score, _), (direct, crossed) = rates(mixed.y, v, along_y=True)
        bend = rates(mixed.y, v, along_y=False)[1][1]
        curvature = direct - jnp.pad(crossed**2 / bend, (own.start, len(score) - own.stop))
        score = mixed.gradient(score)
        return weights @ score**2 / 2 + mixed.total_curvature(curvature, weights), score

    fixed = stop_gradient(params)
    y = jax.vmap(lambda row: mix(fixed, row).y)(rows)

    def newton(row: Row, y: Array, v: Array) -> Array:
        (_, slope), (_, bend) = _rates(split, joint, fixed, row, y, v, along_y=False)
        return slope / jnp.maximum(-bend, jnp.abs(slope) / _LONGEST + 1e-30)

    def climb(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step = jax.vmap(newton)(rows, y, state[2])
        return state[0] + 1, jnp.abs(step).max(), state[2] + step

    start = jnp.array(0), jnp.array(np.inf, y.dtype), jnp.zeros((len(y), joint.size))
    with jax.disable_jit(False):
        modes = jax.lax.while_loop(lambda s: (s[0] < _STEPS) & (s[1] > _NEAR), climb, start)[2]
    return jax.vmap(loss)(rows, modes)


def _rates(
    split: Split, joint: Joint, params: Params, row: Row, y: Array, v: Array, along_y: bool
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """ℓ's gradients in y and v, and their rates as all of y or all of v grows.

    v is a real latent itself, and the logarithm of a positive one.
    """
    bend = jnp.asarray(np.where(joint.bent, _WIDE, 1), v.dtype)

    def log_joint(y: Array, v: Array) -> Array:
        u = bend * (v - jnp.log(bend))
        return split.log_joint(joint.given(row.c).inputs(params, row.x, u, bend), y)

    gradients = jax.grad(log_joint, (0, 1))
    if along_y:
        return jax.jvp(lambda y: gradients(y, v), (y,), (jnp.ones_like(y),))
    return jax.jvp(partial(gradients, y), (v,), (jnp.ones_like(v),))
