"""Sums over discrete latents, against sums written out."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special

import sm_latent as sml
from tests import closed_forms as exact
from tests.example_models import Z_LIMIT, flat, z_scores

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 2))


def binary_model(joint, units, scale=1.0):
    params = {"W": scale * RNG.normal(size=(2, units)) / np.sqrt(units)}
    latents = {"h": sml.Latent(units, constraints.boolean)}
    return sml.Model.from_log_joint(
        lambda p, x, z: joint(p["W"], x, z["h"]), params, latents=latents
    )


def interacting(W, x, h):
    return -0.5 * ((x - W @ h) ** 2).sum()


@pytest.mark.parametrize(
    "joint",
    [lambda W, x, h: x @ W @ h - x @ x / 2, lambda W, x, h: x @ W @ h**2 - x @ x / 2],
    ids=["linear", "squared"],
)
def test_hundreds_of_independent_units(joint):
    W = RNG.normal(size=(2, 200)) / 14
    expected = exact.rbm_marginal(
        {"W": W, "b": np.zeros(2), "c": np.zeros(200), "sigma": 1.0}, X
    ).objective
    assert sml.value_and_grad(binary_model(joint, 200), {"W": W}, X)[0] == pytest.approx(
        expected, rel=1e-4
    )


def test_units_that_interact_are_enumerated_even_if_they_start_apart():
    W = RNG.normal(size=(2, 4))
    means = np.array(list(itertools.product((0, 1), repeat=4))) @ W.T
    offsets = means - X[:, None]
    weights = special.softmax(-0.5 * (offsets**2).sum(2), 1)[..., None]
    score = (weights * offsets).sum(1)
    expected = ((weights * offsets**2).sum(1) - 1 - score**2 / 2).sum(1).mean()
    value, _ = sml.value_and_grad(binary_model(interacting, 4, scale=0), {"W": W}, X)
    assert value == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_discrete_and_continuous_latents_together():
    def model(x):
        means, a = numpyro.param("means", np.zeros(3)), numpyro.param("a", 1.0)
        group = numpyro.sample("group", dist.Categorical(jnp.array([0.2, 0.3, 0.5])))
        on = numpyro.sample("on", dist.Bernoulli(0.4))
        z = numpyro.sample("z", dist.Normal())
        numpyro.sample("x", dist.Normal(means[group] + on + a * z, 0.8), obs=x)

    def objective(p):
        weights = np.outer([0.2, 0.3, 0.5], [0.6, 0.4]).ravel()
        variance = p["a"] ** 2 + 0.64
        slopes = ((p["means"][:, None] + [0, 1]).ravel() - X[:, :1]) / variance
        posterior = special.softmax(np.log(weights) - slopes**2 * variance / 2, 1)
        return (
            (posterior * slopes**2).sum(1) - 1 / variance - (posterior * slopes).sum(1) ** 2 / 2
        ).mean()

    params = {"means": np.array([-1.5, 0.0, 1.0]), "a": np.array(0.5)}
    truth = flat(objective(params), exact.central_differences(objective, params))
    assert z_scores(model, params, np.tile(X[:, 0], 16), truth)[0].max() < Z_LIMIT


def test_a_sum_too_large_is_refused_with_its_limit():
    with pytest.raises(sml.ModelError, match=r"\['h'\] have 2\^40.*limit is 4096"):
        sml.fit(binary_model(interacting, 40), X)


def test_enumerate_refuses_a_model_with_nothing_to_sum():
    model = sml.Model.from_log_joint(
        lambda p, x, z: p["a"] * x @ z["z"], {"a": 1.0}, latents={"z": sml.Latent(2)}
    )
    with pytest.raises(sml.ModelError, match=r"continuous latents \['z'\]"):
        sml.fit(model, X, posterior=sml.Enumerate())
