"""Models that do not state their normaliser, each with its exact log-likelihood in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, param, sample
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml
from tests import closed_forms as exact
from tests.example_models import as_closed_form, rectified

ROWS = 500


class Problem(NamedTuple):
    model: Callable
    log_likelihood: Callable  # Of each row.
    simulate: Callable
    options: dict = {}  # noqa: RUF012


def positive(name, value=1.0):
    return param(name, value, constraint=constraints.positive)


def case(name):
    return Problem(
        rectified,
        lambda p, x: exact.rectified_marginal(as_closed_form(p), x).log_density,
        lambda rng: exact.rectified_simulate(exact.CASES[name], ROWS, rng),
    )


def boltzmann(x):
    W, b = param("W", np.array([[1.0, 0.1], [-0.1, 1], [0.3, 0.2]])), param("b", np.zeros(3))
    c, sigma = param("c", np.zeros(2)), positive("sigma")
    h = sample("h", dist.Bernoulli(0.5).expand([2]).to_event(1))
    factor("energy", c @ h + (x @ W @ h - ((x - b) ** 2).sum() / 2) / sigma**2)


RBM = {"W": [[2.0, 0], [0, 2], [1, -1]], "b": [-1.0, -1, 0], "c": [-0.8, -1.5], "sigma": 0.6}


def student(x):
    m, s, nu = param("m", 0.0), positive("s"), positive("nu", 8.0)
    z = sample("z", dist.ImproperUniform(constraints.positive, (), ()))
    factor("joint", (nu - 1) / 2 * jnp.log(z) - z * (nu + ((x - m) / s) ** 2) / 2)


def frontier(x, c):
    """A regression whose residual is noise plus a positive latent."""
    a, b, s, t = param("a", 0.0), param("b", 0.0), positive("s"), positive("t")
    z = sample("z", dist.ImproperUniform(constraints.positive, (), ()))
    factor("joint", -((z / t) ** 2 + ((x - a - b * c[0] - z) / s) ** 2) / 2)


def frontier_rows(rng):
    c = rng.normal(size=ROWS)
    return np.column_stack(
        [1 + 0.7 * c + abs(rng.normal(0, 2, len(c))) + rng.normal(0, 0.6, len(c)), c]
    )


def gaussian(x):
    m, s = param("m", np.zeros(2)), positive("s", np.ones(2))
    r, u = param("r", 0.0, constraint=constraints.interval(-1, 1)), (x - m) / s
    factor("energy", -(u @ u - 2 * r * u[0] * u[1]) / (2 * (1 - r**2)))


def gaussian_log_likelihood(p, x):
    u = (x - p["m"]) / p["s"]
    second = stats.norm.logpdf(u[:, 1], p["r"] * u[:, 0], np.sqrt(1 - p["r"] ** 2))
    return stats.norm.logpdf(x[:, 0], p["m"][0], p["s"][0]) + np.nan_to_num(
        second - np.log(p["s"][1])
    )


def rows_missing_at_random(rng):
    x = rng.multivariate_normal([1, -2], [[1, 1.2], [1.2, 4]], ROWS)
    x[rng.random(ROWS) < stats.norm.cdf(2 * (x[:, 0] - 1.3)), 1] = np.nan
    return x


def laplace(x, c):
    factor("energy", -jnp.abs(x - param("a", 0.0) - param("b", 0.0) * c[0]) / positive("s"))


def laplace_rows(rng):
    c = rng.normal(size=ROWS)
    return np.column_stack([3 - c + rng.laplace(0, 0.5, len(c)), c])


def gamma(x):
    a, b = positive("a"), positive("b")
    sample("x", dist.ImproperUniform(constraints.positive, (), ()), obs=x)
    factor("energy", (a - 1) * jnp.log(x) - b * x)


def spread(x, c):
    m, log_s = param("m", np.zeros(2)), param("log_s", np.zeros(2))
    factor("energy", -(((x - m[0] - m[1] * c[0]) / jnp.exp(log_s[0] + log_s[1] * c[0])) ** 2) / 2)


def spread_rows(rng):
    c = rng.uniform(-1, 1, ROWS)
    return np.column_stack([2 + c + np.exp(0.5 * c) * rng.standard_t(8, len(c)), c])


PROBLEMS = {
    **{f"case {name}": case(name) for name in "abc"},
    "RBM": Problem(
        boltzmann, exact.rbm_log_likelihood, lambda rng: exact.rbm_simulate(RBM, ROWS, rng)
    ),
    "Student": Problem(
        student,
        lambda p, x: stats.t.logpdf(x, p["nu"], p["m"], p["s"]),
        lambda rng: 1 + 2 * rng.standard_t(4, ROWS),
    ),
    "regression with a latent": Problem(
        frontier,
        lambda p, x: stats.skewnorm.logpdf(
            x[:, 0], p["t"] / p["s"], p["a"] + p["b"] * x[:, 1], np.hypot(p["s"], p["t"])
        ),
        frontier_rows,
        {"given": [1]},
    ),
    "missing at random": Problem(
        gaussian, gaussian_log_likelihood, rows_missing_at_random, {"missing": "marginalize"}
    ),
    "gamma": Problem(
        gamma,
        lambda p, x: stats.gamma.logpdf(x, p["a"], scale=1 / p["b"]),
        lambda rng: rng.lognormal(2, 1.5, ROWS),
    ),
    "changing spread": Problem(
        spread,
        lambda p, x: stats.norm.logpdf(
            x[:, 0], p["m"][0] + p["m"][1] * x[:, 1], np.exp(p["log_s"] @ [x[:, 0] ** 0, x[:, 1]])
        ),
        spread_rows,
        {"given": [1]},
    ),
}


def climb(problem, x, **options):
    options = {"objective": sml.Likelihood(), "progress": False} | problem.options | options
    return sml.fit(problem.model, x, **options)


def against_exact(problem, params, x):
    """Each entry's distance to the exact maximum in standard errors, and the errors there.

    Newton's method runs on central differences. Away from the maximum, the sandwich would depend on
    the form of the parameters: on case b it changes threefold within a tenth of a standard error.
    """
    names = list(params)
    start = np.concatenate([np.ravel(params[name]) for name in names]).astype(float)
    cuts = np.cumsum([np.size(params[name]) for name in names])[:-1]

    def rows(v):
        parts = zip(names, np.split(v, cuts), strict=True)
        return problem.log_likelihood({n: a.reshape(np.shape(params[n])) for n, a in parts}, x)

    def slopes(function, v):
        steps = 1e-4 * np.diag(np.maximum(np.abs(v), 0.01))
        return np.array([(function(v + h) - function(v - h)) / (2 * h.max()) for h in steps])

    best = start
    for _ in range(12):
        scores, hessian = slopes(rows, best), slopes(lambda v: slopes(rows, v).sum(1), best)
        best = best - np.linalg.solve(hessian, scores.sum(1))
    errors = np.linalg.norm(np.linalg.solve(hessian, scores), axis=1)
    assert np.linalg.eigvalsh(hessian + hessian.T).max() < 0
    return (start - best) / errors, errors
