"""The scale b in a positive latent's map, b · softplus(u / b), that makes its posterior round."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers
from sm_latent.geometry import softplus

_NEAR, FAR = np.array([0.5, 1, 1.5]), np.array([4.0, 12, 20])
STRAIGHT = 1 / 200  # Below this `log_curvature`, a bend is so wide that the map is the exponential.


def choose_bend(
    bent: Numbers, log_density: Callable[[Array, Array], Array], mean: Array, bend: Array
) -> Array:
    """The bend that suits a row: 0.6 of each latent's conditional deviation.

    That is measured near the posterior and far above it, and the wider is taken. A Gamma-like
    latent is straight far out, so it gets a wide bend, which is the exponential map.
    """
    measure = partial(log_curvature, bent, log_density, mean, bend)
    near, far = jax.vmap(jax.vmap(measure, (0, None)), (None, 0))(
        np.eye(len(mean)), np.array([_NEAR, FAR])
    )
    typical = bend * softplus(mean / bend)
    return jnp.where(bent, 0.6 * typical * jax.lax.rsqrt(jnp.fmin(near, far).clip(STRAIGHT)), bend)


def log_curvature(
    bent: Numbers,
    log_density: Callable[[Array, Array], Array],
    mean: Array,
    bend: Array,
    axis: Numbers,
    multiples: Numbers,
) -> Array:
    """-z² ∂²ℓ/∂z² for the latent that `axis` marks, by a second difference at `multiples` of z."""
    typical = bend * softplus(mean / bend)

    def at(multiple: Array) -> Array:
        z = typical * (1 + (multiple - 1) * axis * bent)
        return log_density(
            jnp.where(bent, z * np.log(np.e - 1), mean), z
        )  # The softplus is then 1.

    log_densities = jax.vmap(at)(jnp.asarray(multiples, float))
    return (2 * log_densities[1] - log_densities[0] - log_densities[2]) / (
        multiples[1] - multiples[0]
    ) ** 2
