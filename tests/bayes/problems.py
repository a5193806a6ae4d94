"""Posteriors that are known by other means: each normaliser is written out for NumPyro's NUTS."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.scipy.special import gammaln, log_ndtr, logsumexp, ndtr
from numpyro import deterministic, factor, param, plate, sample
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS, init_to_value

import sm_latent as sml


class Problem(NamedTuple):
    """`fit` gives the library's fit, and `exact` is the same posterior as a NumPyro model."""

    fit: Callable
    exact: Callable
    start: dict | None = None  # For a posterior that has mirror images.

    def reference(self, draws):
        with jax.enable_x64():
            strategy = init_to_value(values=self.start or {})
            kernel = NUTS(
                self.exact, target_accept_prob=0.95, dense_mass=True, init_strategy=strategy
            )
            run = MCMC(kernel, num_warmup=1000, num_samples=draws, progress_bar=False)
            run.run(jax.random.key(0))
            return jax.device_get(run.get_samples())


def errors(result, reference):
    """The worst error of a mean in deviations, and the worst relative error of a deviation."""
    shifts, ratios = [], []
    for name, ours in result.posterior.data_vars.items():
        mean, deviation = reference[name].mean(0), reference[name].std(0)
        free = deviation > 1e-9  # Not the diagonal of a correlation matrix.
        shifts += [*np.abs(ours.values.mean((0, 1)) - mean)[free] / deviation[free]]
        ratios += [*ours.values.std((0, 1))[free] / deviation[free]]
    return max(shifts), np.abs(np.subtract(ratios, 1)).max()


# Rubin (1981). The model is in the centred form, whose funnel defeats NUTS.
SCHOOLS = pd.DataFrame(
    {"y": [28, 8, -3, 7, -1, 1, 18, 12], "sigma": [15, 10, 16, 11, 9, 11, 10, 18]}
)


def schools_model(sigma, y=None):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", 8):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def schools():
    def exact():
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        sample("y", dist.Normal(mu, jnp.hypot(tau, SCHOOLS.sigma.values)), obs=SCHOOLS.y.values)

    given = {"sigma": "sigma"}
    return Problem(lambda: sml.fit(schools_model, SCHOOLS, given=given, progress=False), exact)


def truncated():
    x = np.abs(np.random.default_rng(0).normal(0.5, 1, 25))
    prior = {"mu": dist.Normal(0, 3), "sigma": dist.HalfNormal(3)}

    def model(x):
        factor("x", -(((x - param("mu", 0.0)) / param("sigma", 1.0)) ** 2) / 2)

    def exact():
        mu, sigma = (sample(name, law) for name, law in prior.items())
        factor("x", (dist.Normal(mu, sigma).log_prob(x) - log_ndtr(mu / sigma)).sum())

    bounded = sml.Model.from_numpyro(model, support=constraints.positive)
    return Problem(lambda: sml.fit(bounded, x, prior=prior, progress=False), exact)


SPINS, SPIN_PRIOR = 20, dist.Normal(0, 0.5)


def ring_energy(params, x, z=None):
    """An Ising network in which each of 20 items is tied to the next. It has a million states."""
    spins = 2 * x - 1
    return spins @ params["fields"] + spins * jnp.roll(spins, -1, -1) @ params["ties"]


def ring_log_normaliser(params):
    """The trace of a product of transfer matrices."""
    signs = jnp.array([-1.0, 1.0])
    fields, ties = (params[name][:, None, None] for name in ("fields", "ties"))
    matrices = jnp.exp(signs[:, None] * (fields + ties * signs))
    return jnp.log(jnp.trace(jax.lax.associative_scan(jnp.matmul, matrices)[-1]))


def ring_rows(rows):
    """By Gibbs sampling, at parameters from the prior."""
    rng = np.random.default_rng(0)
    fields, ties = rng.normal(0, SPIN_PRIOR.scale, (2, SPINS))
    spins = np.ones((rows, SPINS))
    for item in np.tile(np.arange(SPINS), 200):
        pull = ties[item] * spins[:, (item + 1) % SPINS] + ties[item - 1] * spins[:, item - 1]
        spins[:, item] = np.sign(2 * (fields[item] + pull) + rng.logistic(size=rows))
    return (spins + 1) / 2


def ring(rows=200):
    x, start = ring_rows(rows), dict.fromkeys(("fields", "ties"), np.zeros(SPINS))
    model = sml.Model.from_log_joint(ring_energy, start, support=constraints.boolean)

    def exact():
        params = {name: sample(name, SPIN_PRIOR.expand([SPINS])) for name in start}
        factor("x", (ring_energy(params, x) - ring_log_normaliser(params)).sum())

    prior = dict.fromkeys(start, SPIN_PRIOR)
    return Problem(lambda: sml.fit(model, x, prior=prior, progress=False), exact)


def _log_orthant(first, second, r):
    """log P(u < first, v < second) for standard normals with the correlation r (Sheppard)."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    angles, h, k = jnp.arcsin(r) * (nodes + 1) / 2, first[:, None], second[:, None]
    heights = jnp.exp(-(h**2 + k**2 - 2 * h * k * jnp.sin(angles)) / (2 * jnp.cos(angles) ** 2))
    return jnp.log(ndtr(first) * ndtr(second) + jnp.arcsin(r) * (heights @ weights) / (4 * np.pi))


def poster_log_likelihood(x, W, Sigma, sigma):
    covariance = jnp.linalg.inv(jnp.linalg.inv(Sigma) + W.T @ W / sigma**2)
    widths = jnp.sqrt(jnp.diag(covariance))
    inside = _log_orthant(
        *(x @ W @ covariance / sigma**2 / widths).T, covariance[0, 1] / widths.prod()
    )
    linear = dist.MultivariateNormal(0, W @ Sigma @ W.T + sigma**2 * jnp.eye(2)).log_prob(x)
    return linear + inside - jnp.log(1 / 4 + jnp.arcsin(Sigma[0, 1]) / (2 * np.pi))


def poster_rows(rows):
    rng = np.random.default_rng(0)
    return np.abs(rng.normal(size=(rows, 2))) @ [[2, 0.4], [0.3, 1.5]] + rng.normal(
        0, 0.4, (rows, 2)
    )


def poster(rows=200):
    x, family = poster_rows(rows), sml.families.RectifiedGaussian(2, mean=False, noise="shared")
    # The prior of W tells the two latents apart.
    prior = {
        "W": dist.Normal(1.5 * np.eye(2), 0.5),
        "Sigma": dist.LKJ(2, 4),
        "sigma": dist.HalfNormal(1),
    }

    def exact():
        r = sample("r", dist.Beta(4, 4)) * 2 - 1  # That is LKJ's law.
        Sigma = deterministic("Sigma", jnp.array([[1, r], [r, 1]]))
        W, sigma = (sample(name, prior[name]) for name in ("W", "sigma"))
        factor("x", poster_log_likelihood(x, W, Sigma, sigma).sum())

    start = {"W": 1.5 * np.eye(2), "sigma": 1.0, "r": 0.5}
    return Problem(lambda: sml.fit(family, x, prior=prior, progress=False), exact, start)


def mixed(support=constraints.nonnegative_integer):
    """Conway–Maxwell–Poisson counts with a random intercept, for 12 subjects with 5 rows each."""
    rng, subject, dose = np.random.default_rng(0), np.arange(60) // 5, np.arange(60) % 5 / 2 - 1
    y = rng.binomial(8, 1 / (1 + np.exp(0.8 - dose / 2 - rng.normal(0, 0.5, 12)[subject])))
    table = pd.DataFrame({"y": y, "dose": dose, "subject": subject})

    def priors():
        b = sample("b", dist.Normal(0, 2).expand([2]))
        return b, sample("nu", dist.LogNormal(0, 0.5)), sample("tau", dist.HalfNormal(1))

    def model(dose, subject, y=None):
        b, nu, tau = priors()
        with plate("subjects", 12):
            u = sample("u", dist.Normal(0, tau))
        with plate("rows", len(dose)):
            eta = b[0] + b[1] * dose + u[subject]
            sample("y", sml.Normalized(lambda k: k * eta - nu * gammaln(k + 1.0), support), obs=y)

    def exact():
        b, nu, tau = priors()
        eta = b[0] + b[1] * dose + tau * sample("u", dist.Normal().expand([12]))[subject]
        values = np.arange(getattr(support, "upper_bound", 60) + 1.0)
        terms = values * eta[:, None] - nu * gammaln(values + 1)
        factor("y", (terms[np.arange(60), y] - logsumexp(terms, 1)).sum())

    given = {"dose": "dose", "subject": "subject"}
    return Problem(
        lambda: sml.fit(model, table, given=given, groups="subject", progress=False), exact
    )
