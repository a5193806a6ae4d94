"""The exact answers for the state-space model agree with one another, and with its joint."""

import numpy as np
import pytest
from numpyro.infer.util import log_density
from scipy import stats

from tests import state_space as exact


@pytest.mark.parametrize("length", [2, 3, 40])
@pytest.mark.parametrize("rho", [-0.5, 0.0, 0.97])
def test_the_banded_objective_is_the_dense_one(length, rho):
    x, params = exact.simulate(exact.TRUTH, 7, length), exact.TRUTH | {"rho": rho}
    assert exact.row_objectives(params, x).mean() == pytest.approx(exact.objective(params, x))


def test_the_model_is_an_autoregression_seen_through_noise():
    rho, innovation, noise, mean = exact.TRUTH.values()
    x, z = np.random.default_rng(0).normal(size=(2, 5))
    covariance = innovation**2 / (1 - rho**2) * rho ** abs(np.subtract.outer(range(5), range(5)))
    expected = stats.multivariate_normal(cov=covariance).logpdf(z)
    expected += stats.norm.logpdf(x, mean + z, noise).sum()
    found = log_density(exact.model, (x,), {}, exact.TRUTH | {"z": z})[0]
    assert found == pytest.approx(expected, rel=1e-5)


def test_the_minimiser_does_not_depend_on_its_start():
    x = exact.simulate(exact.TRUTH, 100, 30)
    far = {"rho": 0.5, "innovation": 1.0, "noise": 1.0, "mean": 0.0}
    assert exact.minimiser(x, far) == pytest.approx(exact.minimiser(x), abs=1e-3)


@pytest.mark.slow
def test_standard_errors_match_the_scatter_of_the_minimiser_around_the_truth():
    tables, scores = 60, []
    for seed in range(tables):
        x = exact.simulate(exact.TRUTH, 400, 30, seed)
        best = exact.minimiser(x)
        errors = exact.standard_errors(best, x)
        scores.append([(best[name] - exact.TRUTH[name]) / errors[name] for name in best])
    assert np.abs(np.mean(scores, axis=0)).max() < 4.5 / np.sqrt(tables)
    assert np.abs(np.std(scores, axis=0) - 1).max() < 4.5 / np.sqrt(2 * tables)
