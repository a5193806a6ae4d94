"""Rough losses are near the true one, and a search that they guide ends where any other does."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from experiments.benchmark.measures import score_error
from sm_latent import solvers
from sm_latent._numbers import random_key
from sm_latent.data import read_table
from sm_latent.estimating import Request, Sweep
from sm_latent.frontends import bind
from tests import closed_forms as exact
from tests.example_models import fit, gaussian
from tests.posterior import test_split as paired

RNG = np.random.default_rng(0)
TRUTH = {"W": RNG.normal(size=(8, 4)) / 2, "Sigma": np.eye(4), "sigma": 0.3}
X = exact.rectified_simulate(TRUTH, 1000, 0)
FAMILY = sml.families.RectifiedGaussian(4, mean=False, noise="shared")


def factors(support, prior=lambda z: z @ z / 2):
    def joint(p, x, z):
        return -prior(z["z"]) - ((x - p["W"] @ z["z"]) ** 2).sum() / p["sigma"] ** 2 / 2

    start = {"W": TRUTH["W"] + 0.1, "sigma": np.array(0.4)}
    return sml.Model.from_log_joint(joint, start, latents={"z": sml.Latent(4, support)})


def sweep_of(model, x):
    table = read_table(x, missing=True)
    return Sweep.of(bind(model, table), table, sml.Implicit(), sml.HMC(), 0)


def rough(model, x):
    """The rough loss and its gradient at the model's own start, and that start."""
    sweep = sweep_of(model, x)
    params = sweep.bound.description.params
    request = Request(sweep.bound.space.free(params), len(x), visits=0)
    stats = sweep.measure(request, sweep.new_state(), random_key(0))[0]
    return np.append(stats.loss, stats.gradient), params


def exactly(objective, params):
    gradient = exact.central_differences(objective, params, 1e-4)
    return np.concatenate([[objective(params)], *(gradient[n].ravel() for n in sorted(params))])


def test_the_rough_loss_of_normal_latents_is_exact():
    found, params = rough(factors(constraints.real), X)
    wanted = exactly(lambda p: exact.linear_marginal(p, X).objective, params)
    np.testing.assert_allclose(found, wanted, atol=1e-3 * np.abs(wanted).max())


@pytest.mark.parametrize(("overlap", "tolerance"), [(0.0, 1e-3), (0.15, 1e-2)])
def test_that_of_positive_latents_is_right_to_first_order(overlap, tolerance):
    def joint(p, x, z):
        return -(z["z"] @ z["z"] + ((x - p["W"] @ z["z"]) ** 2).sum() / p["sigma"] ** 2) / 2

    start = {"W": np.array([[1.0, overlap], [0, 1]]), "sigma": np.array(0.4)}
    model = sml.Model.from_log_joint(
        joint, start, latents={"z": sml.Latent(2, constraints.positive)}
    )
    x = exact.rectified_simulate(exact.CASES["a"], 200, 0)
    wanted = exactly(
        lambda p: exact.rectified_marginal(p | {"Sigma": np.eye(2)}, x).objective, start
    )
    np.testing.assert_allclose(rough(model, x)[0], wanted, atol=tolerance * np.abs(wanted).max())


def test_that_of_gamma_experts_is_exact():
    found, params = rough(paired.paired_model(paired.gamma_experts), paired.X)
    both = jax.value_and_grad(lambda p: paired.integrated_objective(paired.integrated_experts, p))
    wanted = paired.flat(*jax.jit(both)(params))
    np.testing.assert_allclose(found, wanted, atol=2e-3 * np.abs(wanted).max())


def test_other_models_and_tables_have_none():
    assert sweep_of(factors(constraints.real, lambda z: jnp.log1p(z**2).sum()), X).rough is None
    assert sweep_of(factors(constraints.unit_interval), X).rough is None
    assert sweep_of(factors(constraints.real), np.where(X > 2, np.nan, X)).rough is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_loadings_that_can_rotate_reach_the_minimum_and_are_not_spare(seed):
    result = fit(factors(constraints.real), X, seed=seed)
    assert "fit: converged" in str(result)
    # The minimiser keeps the four largest variances of the rows, as in probabilistic PCA.
    w, sigma = result.params["W"], result.params["sigma"]
    found, wanted = np.linalg.eigvalsh([w @ w.T + sigma**2 * np.eye(8), X.T @ X / len(X)])[:, 4:]
    np.testing.assert_allclose(found, wanted, rtol=np.sqrt(2 / len(X)) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [1.0, np.nan], ids=["far off", "not finite"])
def test_a_rough_loss_that_misleads_is_given_up(slope, monkeypatch):
    def rough(joint, params, rows, weights):  # Right at the start, and least where W is all 9.
        rise = ((params["W"] - 9) ** 2).sum() - ((TRUTH["W"] + 0.1 - 9) ** 2).sum()
        return at_start + slope * rise + 0 * rows.x[:, 0], rows.x

    model = factors(constraints.real)
    right = fit(model, X)
    at_start = right.history["objective"].iloc[0]
    monkeypatch.setattr("sm_latent.estimating.sweep.orthant_losses", rough)
    misled = fit(model, X)
    assert misled.converged and misled.history["acceptance"].isna().any()
    first, second = (one.params["W"] @ one.params["W"].T for one in (right, misled))
    np.testing.assert_allclose(first, second, atol=0.01)


@pytest.mark.slow
def test_a_guided_fit_ends_where_an_unguided_one_does_and_resumes(monkeypatch, tmp_path):
    guided = fit(FAMILY, X, held_out=X[:200])
    assert guided.converged and guided.history["acceptance"].isna().sum() > 10

    def interrupt(step, _):
        if step == 7:
            raise KeyboardInterrupt

    options = {"held_out": X[:200], "checkpoint": tmp_path / "run.nc"}
    with pytest.warns(sml.FitWarning, match="interrupted"):
        fit(FAMILY, X, callback=interrupt, **options)
    pd.testing.assert_frame_equal(fit(FAMILY, X, **options).history, guided.history)

    short = fit(FAMILY, X, max_steps=24)
    monkeypatch.setattr(solvers, "_GUIDED_LATENTS", np.inf)
    plain = fit(FAMILY, X)
    assert short.converged and plain.converged and plain.history["acceptance"].notna().all()
    sampling_error, from_plain = score_error(TRUTH)(plain.params), score_error(plain.params)
    assert max(from_plain(guided.params), from_plain(short.params)) < sampling_error / 3


@pytest.mark.slow
def test_many_experts_reach_the_minimum_of_their_integral():
    x = np.random.default_rng(1).standard_t(4, (3000, 10))
    start = {"W": np.random.default_rng(2).normal(size=(10, 52)) / 6}

    def sampled(p, x, z):
        return -(z["z"] * (1 + (x @ p["W"]) ** 2 / 2)).sum()

    def integrated(p, x, z):
        return -jnp.log1p((x @ p["W"]) ** 2 / 2).sum()

    latents = {"z": sml.Latent(52, constraints.positive)}
    decay = {"penalty": lambda p: 0.02 * (p["W"] ** 2).sum()}
    found = fit(sml.Model.from_log_joint(sampled, start, latents=latents), x, **decay)
    by_hand = sml.Model.from_log_joint(integrated, start)
    best = fit(by_hand, x, init=found.params, **decay)
    first, last = best.history["objective"].iloc[[0, -1]]
    assert found.converged and found.history["acceptance"].isna().mean() > 0.5
    assert first - last < 0.005 * abs(last)


def test_the_trust_region_takes_over_from_a_leader_whose_claim_fails(monkeypatch):
    monkeypatch.setattr(solvers, "MANY", 0)
    monkeypatch.setattr(solvers.LimitedMemory, "max_steps", 2)
    x = np.random.default_rng(0).normal([3, -1], [2, 0.5], (1003, 2))
    result = fit(gaussian, x)
    assert result.converged and "Gauss-Newton converged" in str(result)
    np.testing.assert_allclose([*result.params.values()], [x.mean(0), x.std(0)], atol=1e-3)
