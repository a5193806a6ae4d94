"""The independent answers agree with one another."""

import numpy as np
import pytest
from scipy import special, stats

from tests import closed_forms as exact

WIDE = {
    "W": np.array([[1.0, 0.3], [-0.5, 0.8], [0.2, -0.6]]),
    "Sigma": np.array([[1.5, -0.4], [-0.4, 0.8]]),
    "sigma": np.array([0.4, 0.6, 0.5]),
    "mean": np.array([1.0, -2.0, 0.5]),
}
RBM = {
    "W": np.array([[1.0, -0.5, 0.3], [0.4, 0.9, -0.7]]),
    "b": np.array([0.2, -0.1]),
    "c": np.array([-1.0, -0.5, 0.3]),
    "sigma": np.array([0.6, 0.8]),
}


def gaussian_joint(params):
    prior = stats.multivariate_normal(cov=params["Sigma"])

    def log_joint(x, z):
        centres = params.get("mean", 0) + z @ params["W"].T
        return prior.logpdf(z) + stats.norm.logpdf(x, centres, params["sigma"]).sum(1)

    return log_joint


def assert_close(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("r", [-0.99, -0.5, 0.0, 0.7, 0.99])
def test_bivariate_cdf_adds_up_to_its_margin_far_into_the_tail(r):
    a, b = np.random.default_rng(0).uniform(-40, 5, (2, 500))
    b = np.where(b < -20, r * a + b / 40, b)
    halves = exact.log_bivariate_cdf(a, b, r), exact.log_bivariate_cdf(a, -b, -r)
    np.testing.assert_allclose(np.logaddexp(*halves), special.log_ndtr(a), atol=1e-7)


@pytest.mark.parametrize("params", [*exact.CASES.values(), WIDE])
def test_rectified_marginal_matches_quadrature(params):
    x = exact.rectified_simulate(params, 4)
    x = np.vstack([x, -2 * x, 0 * x[:1]])
    found = exact.quadrature_marginal(gaussian_joint(params), x, [(0, 10)] * 2, points=120)
    mass = 0.25 + np.arcsin(params["Sigma"][0, 1] / np.diag(params["Sigma"]).prod() ** 0.5) / (
        2 * np.pi
    )
    found = found._replace(log_density=found.log_density - np.log(mass))
    assert_close(exact.rectified_marginal(params, x), found)


def test_linear_marginal_matches_quadrature():
    x = exact.linear_simulate(WIDE, 4)
    found = exact.quadrature_marginal(gaussian_joint(WIDE), x, [(-7, 7)] * 2)
    assert_close(exact.linear_marginal(WIDE, x), found)


@pytest.mark.parametrize(
    ("simulate", "marginal", "params"),
    [
        (exact.linear_simulate, exact.linear_marginal, WIDE),
        (exact.rectified_simulate, exact.rectified_marginal, WIDE),
        (exact.rectified_simulate, exact.rectified_marginal, exact.CASES["a"]),
        (exact.rbm_simulate, exact.rbm_marginal, RBM),
    ],
)
def test_simulations_satisfy_steins_identities(simulate, marginal, params):
    x = simulate(params, 50_000)
    _, score, curvature = marginal(params, x)
    terms = np.hstack([score, x * score + 1, score**2 + curvature])
    assert np.all(np.abs(terms.mean(0)) < 5 * stats.sem(terms))


@pytest.mark.parametrize("truth", exact.CASES.values())
def test_minimiser_is_stationary_and_near_the_truth(truth):
    x = exact.rectified_simulate(truth, 2_000)
    best = exact.rectified_minimiser(truth, x)
    assert all(np.abs(g).max() < 1e-3 for g in exact.rectified_gradient(best, x).values())
    assert 0 < exact.rectified_total_variation(best, truth) < 0.06


def test_total_variation_matches_monte_carlo():
    p, q = exact.CASES["a"], exact.CASES["c"]
    x = exact.rectified_simulate(p, 50_000)
    log_p, log_q = (exact.rectified_marginal(one, x).log_density for one in (p, q))
    excess = np.maximum(1 - np.exp(log_q - log_p), 0)
    assert abs(exact.rectified_total_variation(p, q) - excess.mean()) < 5 * stats.sem(excess)


def test_rbm_likelihood_integrates_to_one():
    axis, step = np.linspace(-8, 8, 101, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    assert np.exp(exact.rbm_log_likelihood(RBM, grid)).sum() * step**2 == pytest.approx(1)


def test_checkerboard_fills_two_squares_evenly():
    upper = exact.checkerboard_simulate(10_000) > 0.5
    assert np.all(upper[:, 0] == upper[:, 1])
    assert abs(upper.mean() - 0.5) < 5 * 0.005
