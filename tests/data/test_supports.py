"""Bounded and circular columns recover known parameters."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml
from tests import closed_forms as exact
from tests.example_models import Z_LIMIT, fit, flat, natural_gaussian, z_scores

N = 20_000


def positive(name, start=1.0):
    return numpyro.param(name, start, constraint=constraints.positive)


def gamma(x):
    numpyro.sample("x", dist.Gamma(positive("shape", 3.0), positive("rate")), obs=x)


@pytest.mark.parametrize("shape", [0.5, 1.5])
def test_gamma_with_a_shape_below_two(shape):
    x = np.random.default_rng(0).gamma(shape, 1 / 2, N)
    params = fit(gamma, x).params
    np.testing.assert_allclose([params["shape"], params["rate"]], [shape, 2], rtol=0.07)


def test_unweighted_score_matching_misses_the_gamma():
    x = np.random.default_rng(0).gamma(1.5, 1 / 2, N)

    def fitted_shape(support):
        model = sml.Model.from_statistics(
            lambda x, z: jnp.stack([jnp.log(x), -x]), [1.0, 1.0], support=support
        )
        return fit(model, x, objective=sml.Implicit()).params["theta"][0] + 1

    assert abs(fitted_shape(constraints.positive) - 1.5) < 0.1
    with pytest.warns(sml.FitWarning) as caught:
        assert abs(fitted_shape(None) - 1.5) > 0.4
    assert any("pile up at an edge" in str(one.message) for one in caught)


def mixed(x):
    bounded = dist.TruncatedNormal(numpyro.param("mean", 0.0), positive("scale"), low=0.0)
    numpyro.sample("size", bounded, obs=x[0])
    numpyro.sample("share", dist.Beta(positive("a"), positive("b")), obs=x[1])
    numpyro.sample(
        "angle", dist.VonMises(numpyro.param("direction", 1.0), positive("kappa")), obs=x[2]
    )


def mixed_rows():
    rng = np.random.default_rng(0)
    size = stats.truncnorm(-1 / 1.5, np.inf, 1, 1.5).rvs(N, rng)
    return np.c_[size, rng.beta(0.8, 3, N), rng.vonmises(3.0, 2, N)]


def test_truncated_interval_and_circular_columns_together():
    x = mixed_rows()
    x[:3, :2] = [[0, 0.5], [1, 0], [2, 1]]  # Exactly on a boundary.
    with pytest.raises(sml.DataError, match=r"Row 1, column 1.*Implicit\(\)"):
        fit(mixed, x)
    params = fit(mixed, x, objective=sml.Implicit()).params
    params["direction"] %= 2 * np.pi
    truth = {"mean": 1, "scale": 1.5, "a": 0.8, "b": 3, "direction": 3, "kappa": 2}
    np.testing.assert_allclose(flat([], params), flat([], truth), atol=0.17)

    x[:, 2] %= 2 * np.pi
    other = fit(mixed, x, objective=sml.Implicit()).params
    other["direction"] %= 2 * np.pi
    np.testing.assert_allclose(flat([], other), flat([], params), atol=2e-3)


@pytest.mark.parametrize(
    ("cell", "message"),
    [((7, 0, -0.1), "Row 7, column 0.*outside the support"), ((8, 2, 270.0), "Row 8.*radians")],
)
def test_a_row_outside_the_support_is_named(cell, message):
    x = mixed_rows()[:50]
    x[cell[:2]] = cell[2]
    with pytest.raises(sml.DataError, match=message):
        fit(mixed, x)


@pytest.mark.parametrize("kind", [sml.Denoising, sml.ParzenExplicit, sml.ParzenImplicit])
def test_noise_is_refused_on_a_bounded_column(kind):
    with pytest.raises(sml.ModelError, match=f"{kind.__name__} is not valid"):
        fit(gamma, [1.0, 2.0], objective=kind(0.1))


@pytest.mark.parametrize("objective", [sml.Implicit(), sml.Sliced()])
def test_a_bounded_model_with_a_latent_against_quadrature(objective):
    def model(x):
        z = numpyro.sample("z", dist.Normal(0.0, positive("spread")))
        numpyro.sample("x", dist.Gamma(positive("shape"), jnp.exp(z)), obs=x)

    x, params = np.geomspace(0.05, 6, 16), {"spread": np.array(0.6), "shape": np.array(1.7)}
    t = x / np.median(x)
    weight, slope = t**2 / (1 + t**2), 2 * t / (1 + t**2) ** 2 / np.median(x)

    def value(p):
        def joint(x, z):
            z = z[:, 0]
            return (
                p["shape"] * z
                + (p["shape"] - 1) * np.log(x)
                - np.exp(z) * x
                - (z / p["spread"]) ** 2 / 2
            )

        _, s, c = exact.quadrature_marginal(joint, x[:, None], [(-6, 6)], step=3e-4)
        return (weight * (s[:, 0] ** 2 / 2 + c[:, 0]) + slope * s[:, 0]).mean()

    truth = flat(value(params), exact.central_differences(value, params, 1e-3))
    assert z_scores(model, params, np.tile(x, 16), truth, objective=objective)[0].max() < Z_LIMIT


def test_data_that_pile_up_at_an_undeclared_edge_are_reported():
    x = np.abs(np.random.default_rng(0).normal(size=4000))
    with pytest.warns(sml.FitWarning, match="pile up at an edge.*support="):
        fit(natural_gaussian(1), x, objective=sml.Implicit())
    assert "bounded data" in fit(natural_gaussian(1), x).diagnose()
