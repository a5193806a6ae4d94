"""`compare` against closed forms."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sm_latent import DataError, FitWarning, compare
from tests import closed_forms
from tests.sampling import examples

ROWS = pd.DataFrame(np.random.default_rng(0).normal([1, 5], [1, 2], (400, 2)), columns=["p", "q"])


def test_ranking_and_paired_errors_across_orders_and_transforms():
    mean, spread = ROWS.mean().to_numpy(), ROWS.std(ddof=0).to_numpy()
    true = np.diag([1, 0.25])
    fits = {
        "shifted": examples.gaussian([1.5, 5], true, ROWS),
        "true": examples.gaussian([1, 5], true, ROWS),
        "reordered": examples.gaussian([5, 1], np.diag([0.25, 1]), ROWS[["q", "p"]]),
        "scaled": examples.gaussian(
            ([1, 5] - mean) / spread, true * spread**2, ROWS, transform="standardize"
        ),
    }
    table = compare(fits, ROWS)
    assert table.index[-1] == "shifted"
    same = table.loc[["true", "reordered", "scaled"]]
    np.testing.assert_allclose(
        same.log_likelihood, stats.norm.logpdf(ROWS, [1, 5], [1, 2]).sum(1).mean(), atol=1e-3
    )
    objective = spread**2 * (((ROWS - [1, 5]) / [1, 4]) ** 2 / 2 - [1, 0.25])
    np.testing.assert_allclose(same.objective, objective.sum(axis=1).mean(), atol=1e-3)

    gaps, worst = (
        stats.norm.logpdf(ROWS.p, 1.5) - stats.norm.logpdf(ROWS.p, 1),
        table.loc["shifted"],
    )
    assert worst.log_likelihood_diff == pytest.approx(gaps.mean(), abs=1e-3)
    assert worst.log_likelihood_diff_se == pytest.approx(stats.sem(gaps), rel=0.01)
    assert worst.objective_diff > 0
    assert worst.total_variation_diff > 2 * worst.total_variation_diff_se > 0


def test_a_log_transform_has_the_objective_of_the_same_law_written_directly():
    def log_normal(p, x):
        return (-p["a"] * jnp.log(x) ** 2 - jnp.log(x)).sum()

    x = np.exp(np.random.default_rng(0).normal(size=(64, 2)))
    fits = {
        "logged": examples.gaussian([0, 0], np.eye(2), transform="log"),
        "direct": examples.observed(log_normal, {"a": 0.5}, x, examples.SUPPORTS[0]),
    }
    table = compare(fits, x)
    np.testing.assert_allclose(table[["log_likelihood_diff", "objective_diff"]], 0, atol=2e-3)


def test_objective_of_a_latent_model():
    params = closed_forms.CASES["a"]
    x = closed_forms.rectified_simulate(params, 64)
    exact = closed_forms.rectified_marginal(params, x)
    objective = (x.var(0) * (exact.score**2 / 2 + exact.curvature)).sum(1).mean()
    assert compare({"a": examples.rectified(params)}, x).objective["a"] == pytest.approx(
        objective, abs=0.1
    )


def test_a_model_with_no_normaliser_comes_last():
    fits = {
        "flat": examples.gaussian([0, 0], np.diag([1, 0])),
        "far": examples.gaussian([9, 9], np.eye(2)),
    }
    with pytest.warns(FitWarning, match="no finite normaliser"):
        table = compare(fits, ROWS)
    assert list(table.index) == ["far", "flat"]
    assert np.isnan(table.log_likelihood["flat"])


def test_an_array_is_refused_where_the_order_is_ambiguous():
    fits = {
        order: examples.gaussian([0, 0], np.eye(2), ROWS[list(order)]) for order in ("pq", "qp")
    }
    with pytest.raises(DataError, match="DataFrame"):
        compare(fits, ROWS.to_numpy())
