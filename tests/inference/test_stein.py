"""The kernel Stein test: its kernel, its level and its power."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sm_latent import DataError, goodness_of_fit
from sm_latent.inference import stein
from tests import closed_forms
from tests.sampling import examples


def test_kernel_is_the_stein_operator_applied_twice():
    x, h, drift = np.random.default_rng(0).normal(size=(3, 2, 2))

    def embed(x):  # A line and a circle.
        return jnp.array([[x[0], 0], [jnp.cos(x[1]), jnp.sin(x[1])]])

    def kernel(x, y):
        return (1 + ((embed(x) - embed(y)) ** 2).sum()) ** -0.5

    @jax.jit
    def by_autodiff(x, y):
        def once(y):
            return drift[0] * kernel(x, y) + h[0] * jax.grad(kernel)(x, y)

        return drift[1] @ once(y) + h[1] @ jnp.diag(jax.jacfwd(once)(y))

    point = np.array([[[a, 0], [np.cos(b), np.sin(b)]] for a, b in x])
    tangent = h[..., None] * np.array([[[1, 0], [-np.sin(b), np.cos(b)]] for _, b in x])
    features = stein._Features(point, tangent, drift, x[:, :0], x[:, :0])
    assert stein.stein_kernel(features, features)[0, 1] == pytest.approx(
        float(by_autodiff(*x)), 1e-4
    )


def test_level_and_power_on_bounded_and_circular_columns():
    sets = [examples.simulate_on_supports(200, seed) for seed in range(60)]
    true = examples.on_supports(examples.SHAPES, sets[0])
    p_values = [goodness_of_fit(true, x, seed).p_value for seed, x in enumerate(sets)]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-4
    for change in ({"gamma": 2.2}, {"beta": [2.0, 2.0]}, {"kappa": 6.0}):
        wrong = examples.on_supports(examples.SHAPES | change, sets[0])
        assert goodness_of_fit(wrong, np.vstack(sets[:5])).p_value < 0.01


def test_level_with_sampled_scores_and_power_against_a_wrong_scale():
    params = closed_forms.CASES["a"]
    true, wrong = (examples.rectified(params | {"sigma": sigma}) for sigma in (0.25, 0.1))
    sets = [closed_forms.rectified_simulate(params, 64, seed) for seed in range(40)]
    p_values = [goodness_of_fit(true, x, seed).p_value for seed, x in enumerate(sets)]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-4
    assert np.median([goodness_of_fit(wrong, x + 1).p_value for x in sets[:5]]) < 0.01


def test_holes_do_not_spoil_the_level():
    rng, density = np.random.default_rng(0), examples.gaussian([0, 0], [[2, 1], [1, 1]])
    sets = rng.multivariate_normal([0, 0], [[1, -1], [-1, 2]], (40, 64))
    sets[rng.random(sets.shape) < 0.3] = np.nan
    p_values = [goodness_of_fit(density, x).p_value for x in sets]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-4
    assert goodness_of_fit(density, sets[0] + 2).p_value < 0.01


def test_memory_does_not_grow_as_rows_squared():
    x = np.random.default_rng(0).normal(0.1, size=(10_000, 2))
    density = examples.gaussian([0, 0], np.eye(2))
    tracemalloc.start()
    result = goodness_of_fit(density, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # All pairs would take 800 MB.
    assert result.p_value == 0.001


def test_too_few_rows_are_refused():
    with pytest.raises(DataError, match="at least 10 rows"):
        goodness_of_fit(examples.gaussian([0, 0], np.eye(2)), np.ones((3, 2)))
