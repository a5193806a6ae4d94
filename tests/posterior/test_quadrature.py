"""`Quadrature` gives the exact objective, so a fit by it has no Monte Carlo noise."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.distributions import constraints
from scipy import optimize, special, stats

import sm_latent as sml
from tests import closed_forms
from tests.example_models import LINEAR, fit, flat, linear, slow

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 1)) * LINEAR["W"].T + 0.5 * RNG.normal(size=(200, 2))


def integrated(x):
    """`linear`, with its latent integrated out by hand."""
    W = numpyro.param("W", np.array([[0.5], [0.1]]))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    numpyro.sample("x", dist.MultivariateNormal(0.0, W @ W.T + sigma**2 * np.eye(2)), obs=x)


@pytest.mark.parametrize(
    "objective",
    [
        sml.Implicit(),
        sml.Likelihood(),
        slow(sml.Implicit(regularization=0.1)),
        slow(sml.Sliced()),
        slow(sml.Denoising(0.3)),
        slow(sml.ParzenImplicit(0.3)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("sigma", [0.5, 0.01])
def test_each_objective_is_that_of_the_closed_form(objective, sigma):
    with jax.enable_x64():
        found, exact = (
            flat(*sml.value_and_grad(model, LINEAR | {"sigma": sigma}, X, objective=objective))
            for model in (linear, integrated)
        )
    np.testing.assert_allclose(found, exact, rtol=1e-5)


def test_a_fit_with_one_latent_does_not_depend_on_the_seed(tmp_path):
    first, second = (fit(linear, X, seed=seed) for seed in range(2))
    table = first.summary()
    assert (table.monte_carlo_error == 0).all()
    gaps = (table.estimate - second.summary().estimate) / table.standard_error
    assert gaps.abs().max() < 0.01
    first.save(tmp_path / "fit.nc")
    assert "Posterior  quadrature" in str(sml.load(tmp_path / "fit.nc", linear))


@pytest.mark.slow
def test_two_positive_latents():
    params = closed_forms.CASES["a"]
    x, model = closed_forms.rectified_simulate(params, 50), sml.families.RectifiedGaussian
    exact = closed_forms.rectified_marginal(params, x)
    with jax.enable_x64():
        value, _ = sml.value_and_grad(
            model(2, mean=False, noise="shared"), params, x, posterior=sml.Quadrature()
        )
    assert value == pytest.approx((exact.score**2 / 2 + exact.curvature).sum(1).mean(), rel=1e-3)


def test_three_latents_are_refused():
    with pytest.raises(sml.ModelError, match="one or two continuous latents"):
        fit(sml.families.RectifiedGaussian(3), X, posterior=sml.Quadrature())


def items(x):
    logits = numpyro.param("ease", np.zeros(3)) + numpyro.sample("ability", dist.Normal())
    numpyro.sample("x", dist.Bernoulli(logits=logits).to_event(1), obs=x)


def item_log_prob(ease, x):
    nodes, weights = special.roots_hermitenorm(61)
    logits = ease + nodes[:, None]
    terms = np.nansum(x[:, None] * logits - np.logaddexp(0, logits), axis=2)
    return special.logsumexp(terms, 1, weights / weights.sum())


def test_the_neighbours_score_beside_a_latent():
    x, ease = 1.0 * (X[:, [0, 1, 0]] > [0, 0, 1]), np.array([0.3, -0.2, -1.0])
    ratios = [item_log_prob(ease, abs(x - flip)) - item_log_prob(ease, x) for flip in np.eye(3)]
    value, _ = sml.value_and_grad(items, {"ease": ease}, x, objective=sml.Implicit())
    assert value == pytest.approx(np.logaddexp(0, ratios).sum(0).mean(), rel=1e-5)


@pytest.mark.slow
def test_a_stepper_climbs_a_normalised_likelihood_with_missing_answers():
    rng = np.random.default_rng(1)
    x = 1.0 * (rng.logistic(size=(128, 3)) + rng.normal(size=(128, 1)) > [-1, 0, 1])
    x[::3, 1] = np.nan
    best = optimize.minimize(lambda ease: -item_log_prob(ease, x).mean(), np.zeros(3)).x
    stepper = sml.Stepper(items, x, optimizer=optax.sgd(2.0), missing="marginalize")
    state, _ = jax.lax.scan(lambda state, _: stepper.step(state), stepper.init(), length=100)
    np.testing.assert_allclose(stepper.params(state)["ease"], best, atol=1e-3)


@pytest.mark.slow
def test_a_distant_mode_of_the_latent_is_found():
    def model(x):
        parts = dist.Normal(np.array([0.0, 60.0]))
        z = numpyro.sample("z", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), parts))
        numpyro.sample(
            "x", dist.Normal(numpyro.param("b", 0.03) * z + numpyro.param("m", 0.0)), obs=x
        )

    def loss(v):
        laws = stats.norm(v[1] + v[0] * np.array([0, 60]), np.hypot(1, v[0]))
        return -special.logsumexp(laws.logpdf(x[:, None]), 1).mean()

    rng = np.random.default_rng(2)
    x = rng.normal(3 * rng.integers(2, size=300))
    table = fit(model, x, objective=sml.Likelihood()).summary()
    gaps = (table.estimate - optimize.minimize(loss, [0.03, 0]).x) / table.standard_error
    assert gaps.abs().max() < 0.05


@pytest.mark.slow
def test_chains_take_over_where_no_rule_resolves_a_latent():
    """The latent's density has steps, on which the trapezoid rule gains nothing by more nodes."""

    def stairs(x):
        z = numpyro.sample("z", dist.Normal())
        numpyro.factor("steps", 1.0 * (jax.numpy.floor(50 * z) % 2))
        numpyro.sample("x", dist.Normal(z + numpyro.param("m", 1.0)), obs=x)

    result = fit(stairs, X[:, 0])
    assert np.isfinite(result.history.acceptance.iloc[-1])
    assert result.params["m"] == pytest.approx(X[:, 0].mean(), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [sml.Implicit(), sml.Likelihood()], ids=repr)
def test_the_error_of_the_rule_does_not_pass_for_information(objective):
    """The scale of a skewed latent cannot be told from that of its loadings."""

    def stretched(x):
        rate = numpyro.param("rate", 1.0, constraint=constraints.positive)
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        mean = numpyro.param("W", np.array([0.5, -0.1])) * numpyro.sample("z", dist.Gamma(2, rate))
        numpyro.sample("x", dist.Normal(mean, sigma).to_event(1), obs=x)

    rng = np.random.default_rng(3)
    result = fit(
        stretched, rng.normal(np.outer(rng.gamma(2, size=300), [1, -0.5]), 0.7), objective=objective
    )
    with pytest.warns(sml.FitWarning, match="do not identify"):
        notes = result.summary().note
    assert list(notes) == ["not identified"] * 3 + [""]
