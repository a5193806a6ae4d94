"""Maximum likelihood with one standard normal latent, written by hand in JAX.

Newton's method finds each row's mode and width. Gauss-Hermite nodes are placed there, and held
fixed under differentiation. Damped Newton steps follow the exact Hessian. It compiles one function,
and needs JAX's 64-bit mode. A row's posterior must be log-concave.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

NODES, WEIGHTS = special.roots_hermitenorm(25)
TOLERANCE = 1e-3  # The length of a last Newton step, in standard errors or a posterior's widths.
MOST_STEPS = 100

GivenLatent = Callable[[dict[str, Array], Array, Array], Array]  # log p(x | z) of one row.
Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Maximum(NamedTuple):
    """The errors are those of the sandwich, like the library's."""

    params: dict[str, np.ndarray]
    standard_errors: dict[str, np.ndarray]
    log_likelihood: float
    converged: bool


def _named(theta: np.ndarray, shapes: Shapes) -> dict[str, np.ndarray]:
    named, start = {}, 0
    for name, shape in shapes:
        end = start + np.prod(shape, dtype=int)
        named[name], start = theta[start:end].reshape(shape), end
    return named


@partial(jax.jit, static_argnums=(0, 1))
def _derivatives(
    given_latent: GivenLatent, shapes: Shapes, theta: Array, table: Array
) -> tuple[Array, Array, Array]:
    """The log-likelihood, each row's gradient, and the Hessian."""

    def log_joint(theta: Array, x: Array, z: Array) -> Array:
        return given_latent(_named(theta, shapes), x, z) - (z**2 + np.log(2 * np.pi)) / 2

    def mode_and_width(x: Array) -> tuple[Array, Array]:
        def newton(state: tuple[Array, ...]) -> tuple[Array, ...]:
            z, _, _, count = state
            slope, curvature = jax.jvp(jax.grad(partial(log_joint, theta, x)), (z,), (1.0,))
            step = jnp.clip(-slope / curvature, -1, 1)
            return z + step, (-curvature) ** -0.5, step, count + 1

        def moving(state: tuple[Array, ...]) -> Array:
            _, width, step, count = state
            return (jnp.abs(step) > TOLERANCE * width) & (count < MOST_STEPS)

        return jax.lax.while_loop(moving, newton, (0.0, 1.0, 1.0, 0))[:2]

    modes, widths = jax.vmap(mode_and_width)(table)
    nodes = modes[:, None] + widths[:, None] * NODES

    def at_nodes(function: Callable, theta: Array) -> Array:
        return jax.vmap(jax.vmap(partial(function, theta), (None, 0)))(table, nodes)

    heights, slopes = at_nodes(jax.value_and_grad(log_joint), theta)
    masses = heights + np.log(WEIGHTS) + NODES**2 / 2 + jnp.log(widths)[:, None]
    values = jax.nn.logsumexp(masses, axis=1)
    posterior = jnp.exp(masses - values[:, None])
    gradients = jnp.einsum("rn,rnp->rp", posterior, slopes)

    # The Hessian is the posterior mean of the joint's, plus the covariance of the joint's gradient.
    mean_slope = jax.grad(lambda theta: (posterior * at_nodes(log_joint, theta)).sum())
    mean = jax.lax.map(lambda axis: jax.jvp(mean_slope, (theta,), (axis,))[1], np.eye(len(theta)))
    squares = jnp.einsum("rn,rnp,rnq->pq", posterior, slopes, slopes)
    return values.sum(), gradients, mean + squares - gradients.T @ gradients


def maximise(given_latent: GivenLatent, start: dict[str, np.ndarray], table: np.ndarray) -> Maximum:
    shapes = tuple((name, value.shape) for name, value in start.items())

    def at(theta: np.ndarray) -> tuple[np.ndarray, ...]:
        return jax.device_get(_derivatives(given_latent, shapes, theta, table))

    theta = np.concatenate([value.ravel() for value in start.values()])
    (value, gradients, hessian), damping = at(theta), 1.0
    for _ in range(MOST_STEPS):
        # With the curvatures' sizes in place of their values, the step leads uphill anywhere.
        curvatures, axes = np.linalg.eigh(-hessian)
        gradient = gradients.sum(0)
        step = axes @ (gradient @ axes / np.abs(curvatures))
        if converged := curvatures[0] > 0 and gradient @ step < TOLERANCE**2:
            break
        trial = theta + damping * step / max(np.abs(step).max(), 1)
        found = at(trial)
        # The nodes move between two points, so the rule's own error may hide a small rise.
        if found[0] > value - TOLERANCE:
            theta, (value, gradients, hessian), damping = trial, found, min(2 * damping, 1)
        else:
            damping /= 2
    errors = np.linalg.norm(np.linalg.solve(hessian, gradients.T), axis=1)
    return Maximum(_named(theta, shapes), _named(errors, shapes), float(value), bool(converged))
