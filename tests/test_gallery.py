"""Each model of the gallery, fitted as its script fits it, against the law that made the data."""

import numpy as np
import pytest
from scipy.special import softmax

import sm_latent as sml
from models import double_well, neural_energy, neural_latent, volatility, wind

ROWS = 4000


def fitted(example, rows=ROWS):
    penalty = getattr(example, "weight_decay", None)
    return sml.fit(example.model, example.simulate(rows), penalty=penalty, progress=False)


def test_double_well_is_recovered():
    params, truth = fitted(double_well).params, double_well.TRUTH
    np.testing.assert_allclose(params["w"] * np.sign(params["w"][0]), truth["w"], atol=0.08)
    assert params["log_sigma"] == pytest.approx(truth["log_sigma"], abs=0.04)
    assert params["depth"] == pytest.approx(truth["depth"], abs=0.2)


@pytest.mark.slow
def test_volatility_is_recovered():
    params, truth = fitted(volatility).params, volatility.TRUTH
    np.testing.assert_allclose(params["scale"], truth["scale"], rtol=0.1)
    assert params["calm"] == pytest.approx(truth["calm"], rel=0.3)


def test_wind_is_recovered():
    params, truth = fitted(wind).params, wind.TRUTH
    assert params["shape"] == pytest.approx(truth["shape"], rel=0.15)
    assert params["rate"] == pytest.approx(truth["rate"], rel=0.15)
    np.testing.assert_allclose(params["pull"], truth["pull"], atol=0.07)


def assert_far_better_than_a_gaussian(example, centres, log_weights, rows=ROWS):
    """The truth is a fine mixture of round Gaussians, whose score is known."""
    x = example.simulate(500, seed=1)
    offsets = (centres - x[:, None]) / example.WIDTH
    shares = softmax(log_weights - 0.5 * (offsets**2).sum(axis=2), axis=1)
    truth = (shares[..., None] * offsets).sum(axis=1) / example.WIDTH
    gaussian = (x.mean(axis=0) - x) @ np.linalg.inv(np.cov(x.T))
    result = fitted(example, rows)
    error = ((result.score(x) - truth) ** 2).mean()
    assert result.converged
    assert error < 0.1 * ((gaussian - truth) ** 2).mean()


def test_neural_energy_learns_the_ring():
    angle = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    circle = neural_energy.RADIUS * np.column_stack([np.cos(angle), np.sin(angle)])
    assert_far_better_than_a_gaussian(neural_energy, circle, 0.0)


@pytest.mark.filterwarnings("ignore:.*Monte Carlo error")  # It only adds to the measured error.
@pytest.mark.slow
def test_neural_latent_learns_the_parabola():
    t = np.linspace(-5, 5, 400)
    parabola = np.column_stack([t, neural_latent.BEND * (t**2 - 1)])
    assert_far_better_than_a_gaussian(neural_latent, parabola, -0.5 * t**2, 1000)
