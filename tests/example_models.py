"""Small models that several tests share, so that they also share compiled code."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import sm_latent as sml

W0 = np.array([[0.6, -0.1], [0.1, 0.5]])


def rectified(x):
    W = numpyro.param("W", W0)
    sigma = numpyro.param("sigma", 0.75, constraint=constraints.positive)
    r = numpyro.param("r", 0.0, constraint=constraints.interval(-1, 1))
    z = numpyro.sample("z", dist.ImproperUniform(constraints.positive, (), (2,)))
    numpyro.factor("prior", -0.5 * (z @ z - 2 * r * z[0] * z[1]) / (1 - r**2))
    numpyro.sample("x", dist.Normal(W @ z, sigma).to_event(1), obs=x)


def as_closed_form(params):
    """The parameters of `rectified` as `closed_forms` takes them."""
    r = params["r"]
    return {"W": params["W"], "sigma": params["sigma"], "Sigma": np.array([[1, r], [r, 1]])}


def linear(x):
    W = numpyro.param("W", np.array([[0.5], [0.1]]))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    z = numpyro.sample("z", dist.Normal().expand([1]).to_event(1))
    numpyro.sample("x", dist.Normal(W @ z, sigma).to_event(1), obs=x)


LINEAR = {"W": np.array([[1.0], [-0.6]]), "sigma": np.array(0.5)}


def gaussian(x):
    mean = numpyro.param("mean", np.zeros(2))
    scale = numpyro.param("scale", np.ones(2), constraint=constraints.positive)
    numpyro.sample("x", dist.Normal(mean, scale).to_event(1), obs=x)


def natural_gaussian(columns):
    """Independent Gaussians with log p̃ = θ·(x, -x²/2)."""
    start = np.repeat([0.0, 1.0], columns)
    return sml.Model.from_statistics(lambda x, z: jnp.append(x, -(x**2) / 2), start)


def fit(model, data, **options):
    return sml.fit(model, data, progress=False, **options)


def slow(*values):
    """A case of a parametrised test that `make test` leaves to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def flat(value, gradient):
    return np.concatenate([np.ravel(value), *(np.ravel(gradient[n]) for n in sorted(gradient))])


def z_scores(model, params, data, exact, repeats=10, **options):
    """How many standard errors the mean of `value_and_grad` lies from `exact`, and their size."""
    runs = [
        flat(*sml.value_and_grad(model, params, data, seed=s, **options)) for s in range(repeats)
    ]
    error = np.std(runs, axis=0, ddof=1) / np.sqrt(repeats) + 2e-4 * np.abs(exact).max()
    return np.abs(np.mean(runs, axis=0) - exact) / error, error


# A t statistic with 9 degrees of freedom passes this about once in 5,000.
Z_LIMIT = 6
