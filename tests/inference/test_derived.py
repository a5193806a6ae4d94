"""Derived quantities, intervals within constraints, and Wald's test."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml
from tests.example_models import fit, gaussian

ROWS = 400
X = np.random.default_rng(0).gumbel(size=(ROWS, 2)) @ [[1, 0.5], [0, 1]]
MEAN, OF_MEAN = X.mean(0), np.cov(X.T) / ROWS


@pytest.fixture(scope="module")
def result():
    return fit(gaussian, X)


def test_the_delta_method(result):
    table = result.derive(lambda p: {"ratio": p["mean"][0] / p["mean"][1], "a": p["scale"] ** 2})
    assert list(table.index) == ["ratio", "a[0]", "a[1]"]
    slope = np.array([1, -MEAN[0] / MEAN[1]]) / MEAN[1]
    squares = ((X - MEAN) ** 2).std(0, ddof=1) / np.sqrt(ROWS)
    np.testing.assert_allclose(
        table.standard_error, [(slope @ OF_MEAN @ slope) ** 0.5, *squares], 3e-3
    )
    ends = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(table[ends][1:], result.summary()[ends][2:] ** 2, rtol=1e-5)
    whole = result.derive(lambda p: p, 0.8).rename_axis("parameter")
    pd.testing.assert_frame_equal(whole, result.summary(0.8))


def test_wald_counts_each_constraint_once(result):
    gap = MEAN - [0.6, 0.9]
    expected = gap @ np.linalg.solve(OF_MEAN, gap)

    def repeated(p):
        d = p["mean"] - np.array([0.6, 0.9])
        return {"d": d, "sum": 1e4 * d.sum(), "none": 0.0}

    found = result.test(repeated)
    assert found.df == 2 and found.statistic == pytest.approx(expected, rel=0.01)
    assert found.p_value == pytest.approx(stats.chi2.sf(found.statistic, 2))
    assert result.test(lambda p: p["scale"][0] - p["scale"][1]).df == 1
    assert result.test(lambda p: p["mean"][0] - 1e6).p_value == 0


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda p: p["scale"][0], "edge"),
        (lambda p: p["mean"] @ p["mean"], "edge"),
        (lambda p: p["mean"][0] - np.array([0.0, 1.2]), "contradict"),
        (lambda p: [p["mean"][0], 1.0], "fixed"),
        (lambda p: 1.0 * (p["mean"][0] > 0), "no slope|delta method fails"),
        (lambda p: jnp.log(-p["mean"][0]), "finite"),
    ],
)
def test_a_test_that_is_not_valid_says_so(result, fn, cause):
    with pytest.warns(sml.FitWarning, match=cause):
        found = result.test(fn)
    assert np.isnan(found.p_value) and found.note


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        ("mean", "must be a function"),
        (lambda p: p["mu"], "asks for 'mu'"),
        (lambda p: np.exp(p["mean"]), "jax.numpy"),
        (lambda p: p["mean"][0] == p["mean"][1], "return a - b"),
        (lambda p: None, "must return"),
    ],
)
def test_a_bad_function_is_named(result, fn, cause):
    with pytest.raises(sml.ModelError, match=cause):
        result.derive(fn)


def test_intervals_keep_within_a_simplex():
    model = sml.Model.from_log_joint(
        lambda p, x, z: -((x - p["w"][:2]) ** 2).sum() / 2,
        {"w": np.ones(3) / 3},
        constraints={"w": constraints.simplex},
    )
    table = fit(model, (X - MEAN)[:, :2] + [0.05, 0.9]).summary()
    assert (table.estimate - 1.96 * table.standard_error < 0).any()
    assert ((table.lower > 0) & (table.lower < table.estimate) & (table.upper < 1)).all()


def test_a_quantity_is_identified_under_a_rotation_of_factors():
    """Two factors of two columns with known noise fit the covariance exactly."""

    def factors(x):
        W = numpyro.param("W", np.array([[1.0, 0.3], [-0.2, 0.8]]))
        numpyro.sample("x", dist.MultivariateNormal(np.zeros(2), W @ W.T + 0.25 * np.eye(2)), obs=x)

    centred = X - MEAN
    result = fit(factors, centred)
    with pytest.warns(sml.FitWarning, match="do not identify"):
        assert result.summary().standard_error.isna().all()
    expected = np.einsum("ni,nj->nij", centred, centred).std(0, ddof=1) / np.sqrt(ROWS)
    table = result.derive(lambda p: p["W"] @ p["W"].T)
    np.testing.assert_allclose(table.standard_error, expected.ravel(), rtol=0.01)
    assert result.test(lambda p: p["W"] @ p["W"].T - np.eye(2)).df == 3
