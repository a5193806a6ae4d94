"""Each objective with each engine, against exact answers."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special

import sm_latent as sml
from tests import closed_forms as exact
from tests import example_models as examples
from tests.example_models import Z_LIMIT, fit, flat, slow, z_scores

SIGMA = np.array([0.3, 0.5])
X = exact.rectified_simulate(exact.CASES["a"], 32, 0)
ROWS = np.tile(X, (8, 1))
NODES, WEIGHTS = special.roots_hermitenorm(12)
NOISE = np.stack(np.meshgrid(NODES, NODES), -1).reshape(-1, 2)
MASS = np.outer(WEIGHTS, WEIGHTS).ravel() / (2 * np.pi)


def smoothed(loss, sigma=SIGMA):
    """The mean of loss(points, noise) under Gaussian noise, by Gauss-Hermite quadrature."""
    noise = np.tile(NOISE * sigma, (len(X), 1))
    return loss(np.repeat(X, len(NOISE), 0) + noise, noise).reshape(len(X), -1).mean(0) @ MASS


def implicit(m, weight=1.0):
    return (weight * (m.score**2 / 2 + m.curvature)).sum(1)


def parzen_score(x):
    offsets = (X - x[:, None]) / SIGMA
    return np.einsum("ij,ijk->ik", special.softmax(-(offsets**2).sum(2) / 2, 1), offsets) / SIGMA


def denoising(f, sigma=SIGMA):
    return smoothed(lambda x, e: ((f(x).score + e / sigma**2) ** 2).sum(1) / 2, sigma)


OBJECTIVES = {
    "implicit, scaled": (sml.Implicit(scale="data"), lambda f: implicit(f(X), X.var(0)).mean()),
    "regularised": (
        sml.Implicit(0.1),
        lambda f: f(X).objective + 0.1 * (f(X).curvature ** 2).sum(1).mean(),
    ),
    "sliced": (sml.Sliced(), lambda f: f(X).objective),
    "explicit": (
        sml.Explicit(lambda x: 1 - 2 * x),
        lambda f: ((f(X).score - 1 + 2 * X) ** 2).sum(1).mean() / 2,
    ),
    "denoising": (sml.Denoising(SIGMA), denoising),
    "parzen implicit": (sml.ParzenImplicit(SIGMA), lambda f: smoothed(lambda x, _: implicit(f(x)))),
    "parzen explicit": (
        sml.ParzenExplicit(SIGMA),
        lambda f: smoothed(lambda x, _: ((f(x).score - parzen_score(x)) ** 2).sum(1) / 2),
    ),
}


def rbm(x):
    W, b, c = (numpyro.param(name, RBM[name]) for name in "Wbc")
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    h = numpyro.sample("h", dist.Bernoulli(logits=c).to_event(1))
    numpyro.factor("x", (x @ W @ h - 0.5 * ((x - b) ** 2).sum()) / sigma**2)


RBM = {
    "W": np.array([[0.8, -0.3, 0.2], [0.1, 0.6, -0.5]]),
    "b": np.array([0.3, 0.5]),
    "c": np.array([-1, 0.2, 0.5]),
    "sigma": np.array(0.7),
}
RECTIFIED = {"W": np.array([[1.1, 0.1], [0.3, 0.9]]), "sigma": np.array(0.35), "r": np.array(0.2)}
ENGINES = {
    sml.HMC: (
        examples.rectified,
        RECTIFIED,
        lambda p, x: exact.rectified_marginal(examples.as_closed_form(p), x),
    ),
    sml.NUTS: (
        examples.rectified,
        RECTIFIED,
        lambda p, x: exact.rectified_marginal(examples.as_closed_form(p), x),
    ),
    sml.Enumerate: (rbm, RBM, exact.rbm_marginal),
}


def answer(value, params, marginal):
    def objective(p):
        return value(lambda x: marginal(p, x))

    return flat(objective(params), exact.central_differences(objective, params, 1e-4))


# Draws are differentiated alike whoever made them, so NUTS, which is slow, takes one objective of
# each kind: at the rows, and at points that move between visits.
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, sml.Enumerate) for name in OBJECTIVES),
        ("implicit, scaled", sml.HMC),
        *(slow(name, sml.HMC) for name in OBJECTIVES if name != "implicit, scaled"),
        *(slow(name, sml.NUTS) for name in ("implicit, scaled", "denoising")),
    ],
)
def test_each_objective_with_each_engine(name, engine):
    (objective, value), (model, params, marginal) = OBJECTIVES[name], ENGINES[engine]
    posterior = engine(chains=6 if name == "regularised" else 4)
    truth = answer(value, params, marginal)
    scores, errors = z_scores(model, params, ROWS, truth, objective=objective, posterior=posterior)
    assert scores.max() < Z_LIMIT
    assert errors.max() < 0.1 * np.abs(truth).max()


def test_the_four_objectives_share_a_gradient():
    """Equation (5.1). The fourth is the autoencoder's, which its own tests tie to Denoising."""
    truth = answer(denoising, RBM, exact.rbm_marginal)
    for kind in (sml.Denoising, sml.ParzenImplicit, sml.ParzenExplicit):
        assert z_scores(rbm, RBM, ROWS, truth, objective=kind(SIGMA))[0][1:].max() < Z_LIMIT
    assert (
        z_scores(rbm, RBM, ROWS, truth, objective=sml.Implicit(scale="data"))[0][1:].max() > Z_LIMIT
    )


def test_several_noise_levels_average_their_objectives():
    truth = answer(lambda f: (denoising(f) + denoising(f, 2 * SIGMA)) / 2, RBM, exact.rbm_marginal)
    assert (
        z_scores(rbm, RBM, ROWS, truth, objective=sml.Denoising(SIGMA, levels=(1, 2)))[0].max()
        < Z_LIMIT
    )


def test_any_noise_distribution_gives_the_smoothed_density():
    x = np.random.default_rng(0).normal(size=(4000, 2))
    result = fit(examples.natural_gaussian(2), x, objective=sml.Denoising(dist.Logistic(0.0, 0.5)))
    np.testing.assert_allclose(1 / result.params["theta"][2:], x.var(0) + np.pi**2 / 12, rtol=0.02)


@pytest.mark.slow
def test_chains_catch_up_with_the_noise():
    """With a frame that does not move, chains left behind would bias σ towards the clean data's."""
    x = exact.linear_simulate(examples.LINEAR | {"sigma": 0.2}, 2000, 0)
    result = fit(examples.linear, x, objective=sml.Denoising(0.5), posterior=sml.HMC(frame=False))
    W, sigma = result.params["W"], result.params["sigma"]
    np.testing.assert_allclose(
        W @ W.T + sigma**2 * np.eye(2), x.T @ x / len(x) + 0.25 * np.eye(2), atol=0.04
    )


def test_sigma_is_chosen_on_held_out_rows():
    """Thirty rows underestimate the spread of wider held-out rows, and smoothing mends that."""
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(400, 2)), np.sqrt(2) * rng.normal(size=(2000, 2))
    choice = sml.choose_sigma(
        examples.natural_gaussian(2), train, held_out=test, sigmas=[0.3, 1.0, 3.0]
    )
    assert choice.best is choice.fits[1]
    assert "sigma = 1" in str(choice)


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (lambda: sml.Denoising(0.0), {}, "sigma"),
        (lambda: sml.ParzenExplicit([0.1, -1]), {}, "sigma"),
        (lambda: sml.Denoising([0.1, 0.2, 0.3]), {}, "`sigma` has the wrong length"),
        (lambda: sml.Denoising(dist.Uniform(-1, 1)), {}, "smooth density on all reals"),
        (lambda: sml.Implicit(-0.1), {}, "regularization"),
        (lambda: sml.Implicit(scale="units"), {}, "scale"),
        (lambda: sml.Sliced(0), {}, "projections"),
        (lambda: sml.Explicit(lambda x: x[:1]), {}, "`score` has shape"),
        (lambda: sml.Implicit(0.1), {"posterior": sml.HMC()}, "at least 6 chains"),
        (sml.Implicit, {"posterior": sml.NUTS(chains=2)}, "at least 4 chains"),
    ],
)
def test_bad_settings_are_named(objective, options, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(examples.linear, X, objective=objective(), **options)


def test_a_kink_in_x_is_told_and_denoising_takes_it():
    model = sml.Model.from_log_joint(lambda p, x, z: -p["a"] * jnp.abs(x - 0.5).sum(), {"a": 1.0})
    with pytest.warns(sml.FitWarning, match="kink in x"):
        sml.value_and_grad(model, {}, X)
    sml.value_and_grad(model, {}, X, objective=sml.Denoising(0.1))


def test_a_smooth_function_written_with_abs_is_no_kink():
    model = sml.Model.from_log_joint(lambda p, x, z: -p["a"] * (jnp.abs(x) ** 3).sum(), {"a": 1.0})
    value, _ = sml.value_and_grad(model, {}, X)
    assert value == pytest.approx((4.5 * X**4 - 6 * np.abs(X)).sum(1).mean(), rel=1e-4)
