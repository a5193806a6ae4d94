"""The identities of Vincent (2011), and what a fitted autoencoder is used for."""

import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import expit

import sm_latent as sml
from tests import closed_forms as exact
from tests.families.formulas import EXAMPLES, TEMPERATURE, relative_error

FAMILY, _, PARAMS, X = EXAMPLES["plain autoencoder"]


def encode(params, x):
    return expit(x @ params["W"].T + params["b"])


def decode(params, h):
    return h @ params["W"] + params["c"]


def test_score_is_the_residual_of_the_autoencoder():
    """(4.7)."""
    expected = (decode(PARAMS, encode(PARAMS, X)) - X) / TEMPERATURE**2
    assert relative_error(sml.Density(FAMILY, PARAMS, like=X).score(X), expected) < 1e-5


def test_denoising_objective_is_the_reconstruction_error():
    """J_DSM = J_DAE / 2σ⁴, in value and in gradient, within the error of the noise's draws."""
    noise = TEMPERATURE * np.random.default_rng(0).normal(size=(40, *X.shape))

    def scaled_error(params):
        residuals = decode(params, encode(params, X + noise)) - X
        return (residuals**2).sum(axis=-1).mean() / (2 * TEMPERATURE**4)

    value, gradient = sml.value_and_grad(FAMILY, PARAMS, np.tile(X, (20, 1)))
    assert value == pytest.approx(scaled_error(PARAMS), rel=0.02)
    for name, expected in exact.central_differences(scaled_error, PARAMS).items():
        assert relative_error(gradient[name], expected) < 0.05, name


def test_encode_and_reconstruct_match_columns_by_name():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    density, shuffled = sml.Density(FAMILY, PARAMS, like=frame), frame[["c", "a", "b"]]
    np.testing.assert_allclose(FAMILY.encode(density, shuffled), encode(PARAMS, X))
    np.testing.assert_allclose(
        FAMILY.reconstruct(density, shuffled), decode(PARAMS, encode(PARAMS, X))
    )


@pytest.mark.parametrize("name", ["autoencoder", "plain autoencoder"])
def test_energy_is_the_formula_up_to_a_constant(name):
    family, log_density, params, x = EXAMPLES[name]
    assert (
        np.ptp(family.energy(sml.Density(family, params, like=x), x) + log_density(params, x))
        < 1e-8
    )
    logged = sml.Density(family, params, like=np.exp(x), transform="log")
    assert np.ptp(family.energy(logged, np.exp(x)) + log_density(params, x) - x.sum(axis=1)) < 1e-8


@pytest.mark.slow
def test_a_fit_denoises_at_the_level_of_its_own_objective():
    """Rows near two points are cleaned far better than any linear map could."""
    rng, family, sigma = np.random.default_rng(0), EXAMPLES["autoencoder"].family, 0.5
    clean = rng.choice([-1.0, 1.0], (len(X), 1)) + 0.15 * rng.normal(size=X.shape)
    noisy = rng.normal(clean, sigma)
    options = {"objective": sml.Denoising(sigma), "optimizer": optax.adam(0.02), "progress": False}
    # Its units sharpen for tens of thousands of steps, and the objective falls all the while.
    with pytest.warns(sml.FitWarning, match="max_steps"):
        fit = sml.fit(family, clean, max_steps=3000, **options)
    linear = noisy @ np.linalg.lstsq(noisy, clean)[0]
    errors = [((x - clean) ** 2).mean() for x in (family.reconstruct(fit, noisy), linear)]
    assert errors[0] < 0.5 * errors[1]


def test_a_density_of_another_model_is_refused():
    other, _, params, x = EXAMPLES["autoencoder"]
    with pytest.raises(sml.ModelError, match="needs a Fit or Density of"):
        FAMILY.encode(sml.Density(other, params, like=x), x)
