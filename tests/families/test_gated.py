"""The gated Gaussian is the mixture that its formula states."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import sm_latent as sml
from sm_latent.families import GatedGaussian

UNITS = np.array([1e-3, 50.0])
PARAMS = {
    "mean": UNITS * [100, -3],
    "precision": np.array([[1, 0.4], [0.4, 0.8]]) / np.outer(UNITS, UNITS),
    "W": np.array([[5.0, -2], [1, 6]]) / UNITS[:, None],
    "F": np.array([[[1.5], [0.5]], [[-1], [1.2]]]) / UNITS[:, None, None],
    "gamma": np.array([1.0, 2]),
    "c": np.array([-2.5, -4.5]),
}


def components(p):
    """The Gaussian of each state of the units, and its weight, by completing the square."""
    laws, logits = [], []
    for h in np.array(list(itertools.product((0, 1), repeat=2))):
        added = sum(on * F @ F.T for on, F in zip(h, p["F"].swapaxes(0, 1), strict=True))
        covariance = np.linalg.inv((1 + h @ p["gamma"]) * p["precision"] + added)
        shift = covariance @ p["W"] @ h
        scaled = covariance / np.outer(UNITS, UNITS)
        laws.append(stats.multivariate_normal((p["mean"] + shift) / UNITS, scaled))
        logits.append(h @ p["c"] + (shift @ p["W"] @ h + np.linalg.slogdet(covariance)[1]) / 2)
    return laws, special.softmax(logits)


def log_density(params, x):
    laws, weights = components(params)
    return np.log(weights @ [law.pdf(x / UNITS) for law in laws] / UNITS.prod())


def simulate(count, seed):
    rng, (laws, weights) = np.random.default_rng(seed), components(PARAMS)
    draws = np.array([law.rvs(count, rng) for law in laws])
    return UNITS * draws[rng.choice(4, count, p=weights), np.arange(count)]


def test_log_prob_is_that_of_the_mixture():
    x = simulate(50, 0)
    found = sml.Density(GatedGaussian(2), PARAMS, like=x).log_prob(x)
    np.testing.assert_allclose(found, log_density(PARAMS, x), atol=1e-3)


@pytest.mark.slow
def test_the_likelihood_fit_is_near_the_truth():
    train, test = simulate(2000, 1), simulate(20_000, 2)
    fit = sml.fit(GatedGaussian(2), train, objective=sml.Likelihood(), progress=False)
    assert log_density(fit.params, train).mean() > log_density(PARAMS, train).mean()
    # 17 parameters cost 17 / (2 × 2000) nats on average.
    assert (log_density(PARAMS, test) - log_density(fit.params, test)).mean() < 3 * 17 / 4000


def test_a_precision_that_is_not_one_is_named():
    with pytest.raises(sml.ModelError, match="'precision' must be positive definite"):
        sml.Density(GatedGaussian(2), PARAMS | {"precision": -np.eye(2)}, like=simulate(50, 0))
