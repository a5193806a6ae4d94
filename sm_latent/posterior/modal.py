"""A rough score-matching loss, with no draws, for a joint that pairs each latent with one number.

Each latent is held at its posterior's mode, so log p̃ ≈ max ℓ. That is exact where the posterior
only shifts as the row changes, as a normal latent's does, and the logarithm of a Gamma precision's.
It guides a search, and never decides where that ends.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.model.split import Mixed

_WIDE = 1e4  # With this bend, a positive latent's map is the exponential.
_LONGEST = 2.0  # Of Newton's steps towards a mode.
_STEPS, _NEAR = 30, 0.03  # The most of them, and the length of the last. Its square is the error.


def modal_losses(joint: Joint, params: Params, rows: Row, weights: Array) -> tuple[Array, Array]:
    """Σ wᵢ(½sᵢ² + cᵢ) for each row, with one weight for each column, and the scores s."""

    def loss(row: Row) -> tuple[Array, Array]:
        mixed, derivatives = _in_y_and_v(joint, params, row)
        v = _mode(_in_y_and_v(joint, stop_gradient(params), row)[1], jnp.zeros(joint.size))
        (_, gradient), (_, second) = derivatives(v, along_y=False)
        v -= gradient / stop_gradient(second)  # This step lets the mode follow θ.
        (score, _), (direct, crossed) = derivatives(v, along_y=True)
        # The mode moves with y too, which adds to the curvature of the entry that is its partner.
        gain = -(crossed**2) / derivatives(v, along_y=False)[1][1]
        curvature = direct + jax.lax.dynamic_update_slice(0 * direct, gain, [joint.paired or 0])
        score = mixed.gradient(score)
        return weights @ (score**2 / 2 + mixed.curvature(curvature)), score

    return jax.vmap(loss)(rows)


def _in_y_and_v(joint: Joint, params: Params, row: Row) -> tuple[Mixed, Callable]:
    """The row as y, and a function of v for ℓ's gradients in y and in v, and for their rates.

    v is a real latent itself, and the logarithm of a positive one. The rates are those as all of y
    or else all of v grows, which give the diagonals of the Hessian's blocks.
    """
    bend = jnp.where(np.array(joint.bent), _WIDE, 1.0)
    mixed = joint.given(row.c).mixed(params, row.x, bend, bend)
    gradients = jax.grad(lambda y, v: mixed.log_joint(y, bend * (v - jnp.log(bend)), bend), (0, 1))

    def derivatives(v: Array, along_y: bool) -> tuple:
        if along_y:
            return jax.jvp(lambda y: gradients(y, v), (mixed.y,), (jnp.ones_like(mixed.y),))
        return jax.jvp(lambda v: gradients(mixed.y, v), (v,), (jnp.ones_like(v),))

    return mixed, derivatives


def _mode(derivatives: Callable, start: Array) -> Array:
    """Each latent's, by Newton's steps of limited length."""

    def climb(state: tuple) -> tuple:
        count, _, v = state
        (_, gradient), (_, second) = derivatives(v, along_y=False)
        step = gradient / jnp.maximum(-second, jnp.abs(gradient) / _LONGEST + 1e-30)
        return count + 1, (count + 1 < _STEPS) & (jnp.abs(step).max() > _NEAR), v + step

    with jax.disable_jit(False):  # `inlined` would unroll the loop.
        return jax.lax.while_loop(lambda state: state[1], climb, (0, True, start))[2]
