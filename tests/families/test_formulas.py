"""Each family, at parameters in the user's units, is the density that its formula states."""

import jax
import numpy as np
import pytest

import sm_latent as sml
from sm_latent import families
from tests import closed_forms as exact
from tests.example_models import slow
from tests.families.formulas import EXAMPLES, SAMPLED, derivatives, relative_error


@pytest.mark.parametrize("name", EXAMPLES)
def test_score_whatever_rows_give_the_shape(name):
    family, log_density, params, x = EXAMPLES[name]
    expected = derivatives(log_density, params, x[:50]).score
    holes = np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x)
    for like in (x, holes, x[:1], np.zeros_like(x)):
        found = sml.Density(family, params, like=like).score(x[:50])
        assert relative_error(found, expected) < (0.03 if name in SAMPLED else 1e-4)


@pytest.mark.parametrize("name", [slow("rectified"), "rbm", "autoencoder", "plain autoencoder"])
def test_gradient_in_the_parameters_as_written(name):
    family, log_density, params, x = EXAMPLES[name]
    x = x + 0.5 * (np.roll(x, 1, axis=0) - x.mean(axis=0))  # At an optimum there is only noise.

    def objective(params):
        return derivatives(log_density, params, x, step=1e-2).objective

    seeds = range(48 if name in SAMPLED else 1)
    found = [sml.value_and_grad(family, params, x, objective=sml.Implicit(), seed=s) for s in seeds]
    value, gradient = jax.tree.map(lambda *runs: np.mean(runs, axis=0), *found)
    tolerance = 0.1 if name in SAMPLED else 2e-3
    assert value == pytest.approx(objective(params), rel=tolerance)
    for key, expected in exact.central_differences(objective, params, step=1e-3).items():
        assert relative_error(gradient[key], expected) < tolerance, key


@pytest.mark.parametrize("name", ["rectified", "rbm"])
def test_normalised_density(name):
    """For the RBM, the enumerated marginal is checked against the softplus free energy."""
    family, log_density, params, x = EXAMPLES[name]
    found = sml.Density(family, params, like=x).log_prob(x[:50])
    np.testing.assert_allclose(
        found, log_density(params, x[:50]), atol=0.05 if name in SAMPLED else 1e-3
    )


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("rectified", {"Sigma": [[1.0, 2.0], [2.0, 1.0]]}, "'Sigma' must be positive definite"),
        ("rectified", {"sigma": [1.0, 0.0, 1.0]}, "'sigma' must be positive"),
        ("rbm", {"sigma": [1.0, -1.0, 1.0]}, "'sigma' must be positive"),
        ("autoencoder", {"alpha": np.zeros(4)}, "'alpha' must be positive"),
        ("experts", {"alpha": -np.ones(4)}, "'alpha' must be positive"),
    ],
)
def test_invalid_parameters_are_named(name, change, complaint):
    family, _, params, x = EXAMPLES[name]
    with pytest.raises(sml.ModelError, match=complaint):
        sml.Density(family, params | change, like=x)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: families.RectifiedGaussian(0), "`latents`"),
        (lambda: families.RectifiedGaussian(2, noise="diagonal"), "`noise`"),
        (lambda: families.RectifiedGaussian(2, mean=np.zeros(2)), "`mean`"),
        (lambda: families.GaussianBernoulliRBM(2.5), "`hidden`"),
        (lambda: families.DenoisingAutoencoder(4, sigma=-1), "`sigma`"),
        (lambda: families.DenoisingAutoencoder(4, generalized=False), "`sigma`"),
        (lambda: sml.fit(families.ProductOfExperts(2), np.eye(3)), "at least 3"),
        (lambda: sml.fit(families.TorusGraph(), [0.1, 0.2, 0.3]), "two columns"),
        (lambda: sml.fit(families.TruncatedGaussianGraph(), -np.eye(3)), "outside the support"),
    ],
)
def test_invalid_settings_are_named(make, complaint):
    with pytest.raises((sml.ModelError, sml.DataError), match=complaint):
        make()
