"""The scale b in a positive latent's map, b · softplus(u / b), that makes its posterior round."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers
from sm_latent.geometry import softplus

# The multiples of a latent's typical value at which its width is measured.
_NEAR, FAR = np.array([0.5, 1, 1.5]), np.array([4.0, 12, 20])
_STRAIGHT = 1 / 200  # Below this curvature, a bend is so wide that the map is the exponential.


def choose_bend(bent: Numbers, log_density: Callable, mean: Array, bend: Array) -> Array:
    """The bend that suits a row with this `log_density(u, bend)`: 0.6 of each latent's deviation.

    That is measured near the posterior and far above it, and the wider is taken. A Gamma-like
    latent is straight far out, so it gets a wide bend, which is the exponential map.
    """
    measure = jax.vmap(partial(log_width, bent, log_density, mean, bend), (0, None))
    near, far = jax.vmap(measure, (None, 0))(np.eye(len(mean)), np.array([_NEAR, FAR]))
    return jnp.where(bent, 0.6 * bend * softplus(mean / bend) * jnp.exp(jnp.fmax(near, far)), bend)


def log_width(
    bent: Numbers,
    log_density: Callable,
    mean: Array,
    bend: Array,
    axis: Numbers,
    multiples: Numbers,
) -> Array:
    """The log of the conditional deviation of the latent z that `axis` marks, as a share of z.

    The curvature -z² ∂²ℓ/∂z² comes from a second difference at three `multiples` of z.
    """

    def at(multiple: Array) -> Array:
        z = bend * softplus(mean / bend) * (1 + (multiple - 1) * axis * bent)
        # With z as the bend, this u makes the softplus 1 and so gives z itself.
        return log_density(jnp.where(bent, z * np.log(np.e - 1), mean), z)

    low, middle, high = jax.vmap(at)(jnp.asarray(multiples))
    curvature = (2 * middle - low - high) / (multiples[1] - multiples[0]) ** 2
    return -jnp.log(jnp.maximum(curvature, _STRAIGHT)) / 2
