"""A ridge whose slope is hidden by noise or rounding is told from a symmetry of the model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpyro import param, sample
from scipy.optimize import curve_fit

import sm_latent as sml
from tests import textbook
from tests.example_models import fit

pytestmark = pytest.mark.slow


def logarithms(x):
    k, s = (jnp.exp(param(name, 0.0)) for name in "ks")
    sample("x", dist.Normal(0, s / jnp.sqrt(sample("z", dist.Gamma(k / 2, k / 2)))), obs=x)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("constrained", [True, False])
def test_a_claim_far_along_a_ridge_is_refused(constrained, seed):
    """With few degrees of freedom k, Student's t depends on little but k s², here at its best."""
    x = np.random.default_rng(seed).standard_t(5, 500)
    held = sml.Model.from_log_joint(lambda p, x, z: -jnp.log(p["v"] ** 2 + x**2) / 2, {"v": 1.0})
    start = {"k": 1e-4, "s": abs(fit(held, x, objective=sml.Implicit()).params["v"]) * 100}
    model = textbook.gamma_mixture if constrained else logarithms
    init = start if constrained else jax.tree.map(np.log, start)
    with pytest.warns(sml.FitWarning, match="did not converge"):
        assert not fit(
            model, x, init=init, optimizer=optax.sgd(0.0), seed=seed, objective=sml.Implicit()
        ).converged


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("objective", [None, sml.Implicit()])
def test_an_exact_search_leaves_that_ridge(objective, seed):
    def model(x):
        k, s = (jnp.exp(param(name, 0.0)) for name in "ks")
        sample("x", dist.StudentT(k, param("m", 0.0), s), obs=x)

    x = np.random.default_rng(seed).standard_t(5, 500)
    result = fit(model, x, init={"k": np.log(0.005), "s": np.log(12.0)}, objective=objective)
    params = result.params | {name: np.exp(result.params[name]) for name in "ks"}
    assert result.converged
    assert (
        textbook.distance_to_minimum(textbook.STUDENT, params, x, likelihood=not objective) < 0.25
    )


def test_a_ratio_that_has_run_off_to_infinity_starts_again():
    def model(y, c):
        sample(
            "y", dist.Normal(param("top", 100.0) * c[0] / (param("half", 0.1) + c[0]), 10), obs=y
        )

    rng = np.random.default_rng(0)
    dose = rng.uniform(0.02, 1, 100)
    y = 200 * dose / (0.06 + dose) + rng.normal(0, 10, 100)
    far = {"top": 1e16 * (dose @ y) / (dose @ dose), "half": 1e16}
    result = fit(model, np.c_[y, dose], given=[1], init=far)
    best = curve_fit(lambda dose, top, half: top * dose / (half + dose), dose, y, (100, 0.1))[0]
    assert result.converged
    np.testing.assert_allclose([result.params["top"], result.params["half"]], best, rtol=1e-3)


def test_a_minimum_at_a_fold_is_no_ridge():
    def model(x):
        sample("x", dist.Normal(param("m", 0.0), jnp.sqrt(1 + param("t", 1.0) ** 2)), obs=x)

    result = fit(model, np.random.default_rng(0).normal(0, 0.7, 500))
    assert result.converged and abs(result.params["t"]) < 1e-3


@pytest.mark.parametrize("seed", range(6))
def test_two_scales_that_only_matter_together_are_no_ridge(seed, recwarn):
    def model(x):
        k, t, s = textbook.declare(k=1.0, t=1.0, s=1.0)
        sample("x", dist.Normal(k * sample("z", dist.HalfNormal(t)), s), obs=x)

    rng = np.random.default_rng(seed)
    result = fit(model, 2 * np.abs(rng.normal(size=1000)) + rng.normal(0, 0.6, 1000), seed=seed)
    assert result.converged and not recwarn.list
    assert result.params["k"] * result.params["t"] == pytest.approx(2, rel=0.2)
