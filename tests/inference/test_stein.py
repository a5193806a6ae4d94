"""The kernel Stein test: its kernel, its level and its power."""

import tracemalloc

import numpy as np
import pytest
from scipy import stats

from sm_latent import DataError, goodness_of_fit
from sm_latent._numbers import precision
from sm_latent.inference.held_out import read_held_out
from sm_latent.inference.stein_features import SteinKernel
from tests import closed_forms
from tests.sampling import examples


@precision()
def test_the_operators_are_steins():
    """On a half-line, an interval and a circle, they are h ∂f + (h s + ∂h) f for a cosine f."""
    x = examples.simulate_on_supports(50, 0)
    density = examples.on_supports(examples.SHAPES, x)
    table, rows = read_held_out(density, x), density._bound.units.encode(x)
    scores = np.random.default_rng(0).normal(size=x.shape)
    kernel = SteinKernel(density._given(table, 0), table, rows, scores)
    h, divergence = kernel._columns.weight(rows)

    # The points are an affine function of the columns, with the angle's cosine and sine for it.
    plain = np.c_[rows[:, :2], np.cos(rows[:, 2]), np.sin(rows[:, 2])]
    wave = np.array([0.3, -1.0, 0.7, 0.5])
    phase, rates = kernel._points @ wave, wave * kernel._points.std(0) / plain.std(0)
    turning = rates[3] * plain[:, 2] - rates[2] * plain[:, 3]
    for column, rate in enumerate([*rates[:2], turning]):
        terms = kernel._operators[column]
        found = sum(weight * np.cos(phase + shift @ wave) for weight, shift in terms)
        drift = (h * scores + divergence)[:, column]
        expected = drift * np.cos(phase) - h[:, column] * rate * np.sin(phase)
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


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
