"""A linear Gaussian state-space model, and exact answers for it at double precision.

A row is one series of any length T, with a latent for each column:

    z₁ is stationary,   zₜ = rho·zₜ₋₁ + innovation·εₜ,   xₜ = mean + zₜ + noise·ηₜ
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import linalg, optimize

from tests.closed_forms import Array, Params, Seed

TRUTH = {"rho": 0.9, "innovation": 0.5, "noise": 0.7, "mean": 1.0}


def model(x: Array) -> None:
    """The model of one row. Its starting values know nothing of `TRUTH`."""
    rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
    innovation = numpyro.param("innovation", 1.0, constraint=constraints.positive)
    noise = numpyro.param("noise", 1.0, constraint=constraints.positive)
    mean = numpyro.param("mean", 0.0)
    z = numpyro.sample("z", dist.ImproperUniform(constraints.real, (), x.shape))
    numpyro.factor("first", dist.Normal(0, innovation / jnp.sqrt(1 - rho**2)).log_prob(z[0]))
    numpyro.factor("steps", dist.Normal(rho * z[:-1], innovation).log_prob(z[1:]).sum())
    numpyro.sample("x", dist.Normal(mean + z, noise).to_event(1), obs=x)


def simulate(params: Params, rows: int, length: int, seed: Seed = 0) -> Array:
    """Exact draws, as rows × length."""
    rho, innovation, noise, mean = _vector(params)
    rng = np.random.default_rng(seed)
    z = innovation * rng.standard_normal((rows, length))
    z[:, 0] /= np.sqrt(1 - rho**2)
    for t in range(1, length):
        z[:, t] += rho * z[:, t - 1]
    return mean + z + noise * rng.standard_normal(z.shape)


def objective(params: Params, x: Array) -> float:
    """The score-matching objective J, from the dense covariance of a row."""
    rho, innovation, noise, mean = _vector(params)
    steps = np.arange(x.shape[1])
    latent = innovation**2 / (1 - rho**2) * rho ** np.abs(steps[:, None] - steps)
    precision = np.linalg.inv(latent + noise**2 * np.eye(len(steps)))
    return float((((x - mean) @ precision) ** 2).sum(axis=1).mean() / 2 - np.trace(precision))


def row_objectives(params: Params, x: Array) -> Array:
    """Each row's term of `objective`, in time linear in the length, which must be at least 2.

    A row's precision is (I − A⁻¹) / noise², where A = I + noise²·Q and Q is the latents'
    tridiagonal precision. The diagonal of A⁻¹ follows from A's pivots, taken from both ends.
    """
    rho, innovation, noise, mean = _vector(params)
    ratio, length = (noise / innovation) ** 2, x.shape[1]
    diagonal = 1 + ratio * np.pad(np.full(length - 2, 1 + rho**2), 1, constant_values=1)
    root = linalg.cholesky_banded([np.full(length, -ratio * rho), diagonal])
    pivots, centred = root[1] ** 2, (x - mean).T
    score = (linalg.cho_solve_banded((root, False), centred) - centred) / noise**2
    curvature = (1 / (pivots + pivots[::-1] - diagonal) - 1) / noise**2
    return (score**2).sum(axis=0) / 2 + curvature.sum()


def minimiser(x: Array, start: Params = TRUTH) -> dict[str, float]:
    """The minimiser of J that BFGS finds from `start`."""

    def constrain(free: Array) -> dict[str, float]:
        return _named(np.array([np.tanh(free[0]), *np.exp(free[1:3]), free[3]]))

    def loss(free: Array) -> float:
        return row_objectives(constrain(free), x).mean() / x.shape[1]

    rho, *scales, mean = _vector(start)
    first = [np.arctanh(rho), *np.log(scales), mean]
    end = optimize.minimize(loss, first, method="BFGS", jac="3-point", options={"gtol": 1e-8})
    return constrain(end.x)


def standard_errors(params: Params, x: Array) -> dict[str, float]:
    """The sandwich H⁻¹VH⁻¹ / rows at the minimiser `params`, as a deviation for each parameter."""

    def row_gradients(theta: Array) -> Array:
        return _derivatives(lambda at: row_objectives(_named(at), x), theta)

    theta = _vector(params)
    hessian = _derivatives(lambda at: row_gradients(at).mean(axis=1), theta)
    influence = np.linalg.solve(hessian, row_gradients(theta))
    return _named(influence.std(axis=1) / np.sqrt(len(x)))


def _derivatives(function: Callable[[Array], Array], theta: Array, step: float = 1e-4) -> Array:
    """Central differences, with the entries of θ along the first axis."""
    rises = [function(theta + h) - function(theta - h) for h in step * np.eye(len(theta))]
    return np.array(rises) / (2 * step)


def _vector(params: Params) -> Array:
    return np.array([params[name] for name in TRUTH], float)


def _named(theta: Array) -> dict[str, float]:
    return dict(zip(TRUTH, theta.tolist(), strict=True))
