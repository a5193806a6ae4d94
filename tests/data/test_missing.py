"""Missing entries as latents."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from tests import closed_forms as exact
from tests.example_models import LINEAR, Z_LIMIT, fit, flat, linear, z_scores


def with_holes(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def observed_objective(params, x):
    """J of a linear Gaussian, summed over each row's observed columns."""
    total = 0.0
    for seen in ([0, 1], [0], [1]):
        rows = x[(~np.isnan(x) == np.isin([0, 1], seen)).all(1)][:, seen]
        total += (
            len(rows) * exact.linear_marginal(params | {"W": params["W"][seen]}, rows).objective
        )
    return total / len(x)


def test_the_gradient_is_that_of_the_observed_columns():
    x, params = (
        with_holes(exact.linear_simulate(LINEAR, 400, 0), 0.3),
        LINEAR | {"sigma": np.array(0.7)},
    )
    truth = flat(
        observed_objective(params, x),
        exact.central_differences(lambda p: observed_objective(p, x), params),
    )
    assert z_scores(linear, params, x, truth, missing="marginalize")[0].max() < Z_LIMIT


def test_a_model_with_latents_is_recovered_and_empty_rows_are_counted():
    x = with_holes(exact.linear_simulate(LINEAR, 4000, 0), 0.3)
    result = fit(linear, x, missing="marginalize")
    W = result.params["W"]
    np.testing.assert_allclose(W @ W.T, LINEAR["W"] @ LINEAR["W"].T, atol=0.12)
    assert result.params["sigma"] == pytest.approx(0.5, abs=0.03)
    assert f"{np.isnan(x).all(1).sum()} " in str(result)


@pytest.mark.slow
def test_missing_angles_and_positive_values():
    """The angle's direction depends on the size, so each tells about the other."""
    rng = np.random.default_rng(0)
    size, angle = rng.exponential(2, 40_000), rng.uniform(-np.pi, np.pi, 40_000)
    x = np.c_[size, angle][rng.random(40_000) < np.exp(-size * (1.5 + 1.0 * np.cos(angle) - 0.5))][
        :4000
    ]
    model = sml.Model.from_statistics(
        lambda x, z: jnp.array([-x[0], -x[0] * jnp.cos(x[1])]),
        [1.0, 0.1],
        support=[constraints.positive, constraints.circular],
    )
    result = fit(model, with_holes(x, 0.25), missing="marginalize")
    np.testing.assert_allclose(result.params["theta"], [1.5, 1.0], atol=0.25)


def test_an_empty_column_is_refused():
    with pytest.raises(sml.DataError, match="column 1 is empty"):
        fit(linear, np.c_[np.arange(9.0), np.full(9, np.nan)], missing="marginalize")
