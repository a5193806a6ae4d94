"""The exchange algorithm (Murray, Ghahramani and MacKay 2006) for the Ising ring, compiled.

Its auxiliary table comes from a few Gibbs sweeps that start at the data (Liang 2010), so it is only
approximate. It is given every advantage: sweeps that update half the ring at once, single
precision, a start in the posterior, and the true covariance for its proposals.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tests.bayes.problems import SPIN_PRIOR, SPINS


def _statistics(spins: Array) -> Array:
    return jnp.append(spins.sum(0), (spins * jnp.roll(spins, -1, 1)).sum(0))


def _swept(key: Array, theta: Array, spins: Array, sweeps: int) -> Array:
    fields, ties = theta.reshape(2, SPINS)

    def sweep(spins: Array, uniforms: Array) -> tuple[Array, None]:
        for half in range(2):
            pull = fields + ties * jnp.roll(spins, -1, 1) + jnp.roll(ties * spins, 1, 1)
            drawn = jnp.where(uniforms < jax.nn.sigmoid(2 * pull), 1.0, -1.0)
            spins = jnp.where(np.arange(SPINS) % 2 == half, drawn, spins)
        return spins, None

    return jax.lax.scan(sweep, spins, jax.random.uniform(key, (sweeps, *spins.shape)))[0]


@partial(jax.jit, static_argnames=("sweeps", "draws", "thinning"))
def chain(
    key: Array, x: Array, start: Array, root: Array, sweeps: int, draws: int, thinning: int
) -> Array:
    """Draws of the fields and then the ties. A proposal adds `root` times a standard normal."""
    spins = 2 * x - 1
    seen = _statistics(spins)

    def step(theta: Array, key: Array) -> tuple[Array, None]:
        move, table, coin = jax.random.split(key, 3)
        other = theta + root @ jax.random.normal(move, theta.shape)
        gain = (other - theta) @ (seen - _statistics(_swept(table, other, spins, sweeps)))
        gain += (SPIN_PRIOR.log_prob(other) - SPIN_PRIOR.log_prob(theta)).sum()
        return jnp.where(jnp.log(jax.random.uniform(coin)) < gain, other, theta), None

    def kept(theta: Array, key: Array) -> tuple[Array, Array]:
        theta = jax.lax.scan(step, theta, jax.random.split(key, thinning))[0]
        return theta, theta

    return jax.lax.scan(kept, start, jax.random.split(key, draws))[1]
