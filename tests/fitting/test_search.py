"""Starts and tables on which a search is easily misled. It arrives, or says why it cannot."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpyro import param, sample
from numpyro.distributions import constraints

import sm_latent as sml
from tests import textbook
from tests.example_models import fit, gaussian, slow
from tests.textbook import FAMILIES, distance_to_minimum

SEEDS = range(3)
OBJECTIVES = pytest.mark.parametrize(
    "objective", [None, sml.Implicit()], ids=["default", "matched"]
)


def told(model, x, **options):
    """The fit, and the names of the findings that it came with."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sml.FitWarning)
        result = fit(model, x, **options)
    return result, {finding.name for finding in result._record.findings}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("mean", "scale"), [(1, 0.003), (0.9, 0.001), (0, 1e4), (170, 10)])
@pytest.mark.parametrize("init", [None, {"m": 0.0, "s": 1.0}], ids=["carried", "as given"])
def test_a_normal_reaches_its_closed_form_in_any_units(mean, scale, init, seed):
    x = np.random.default_rng(seed).normal(mean, scale, textbook.ROWS)
    result = fit(FAMILIES["normal"].model, x, init=init)
    assert result.converged
    np.testing.assert_allclose(result.params["s"], x.std(), rtol=2e-3)
    np.testing.assert_allclose(result.params["m"], x.mean(), atol=2e-3 * scale)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_start_with_no_score_is_left(seed):
    def model(x):
        a, b = (param(name, 1.0, constraint=constraints.positive) for name in "ab")
        sample("x", dist.Beta(a, b), obs=x)

    result = fit(model, np.random.default_rng(seed).beta(2, 5, 2000), max_steps=100)
    assert result.converged
    np.testing.assert_allclose([result.params["a"], result.params["b"]], [2, 5], rtol=0.15)


def nearly_collinear(seed, rest):
    x = np.random.default_rng(seed).normal(size=(textbook.ROWS, 3))
    return np.c_[x[:, :2], x[:, 0] + x[:, 1] + rest * x[:, 2]]


@pytest.mark.parametrize("seed", SEEDS)
def test_nearly_collinear_columns_reach_their_closed_form(seed):
    x = nearly_collinear(seed, 0.05)
    result = fit(FAMILIES["correlated normal"].model, x)
    assert result.converged
    np.testing.assert_allclose(
        result.params["L"], np.linalg.cholesky(np.cov(x.T, ddof=0)), atol=2e-3
    )


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
def test_a_direction_that_float32_would_hide_is_found(seed):
    x = nearly_collinear(seed, 0.01)
    result = fit(FAMILIES["correlated normal"].model, x)
    assert result.converged
    assert distance_to_minimum(FAMILIES["correlated normal"], result.params, x) < 0.25


def test_a_target_that_the_model_matches_exactly_is_convergence():
    x = np.random.default_rng(0).normal(size=(500, 2))
    result = fit(gaussian, x, objective=sml.Explicit(lambda x: -x), init={"mean": [1.0, 2.0]})
    assert result.converged
    np.testing.assert_allclose([*result.params.values()], [[0, 0], [1, 1]], atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_modes_far_apart_get_their_weights_by_default_and_no_claim_from_score_matching(seed):
    rng = np.random.default_rng(seed)
    groups = rng.normal(0, 0.3, 700), rng.normal(100, 0.3, 300)
    problem, init = (FAMILIES["mixture"].model, np.concatenate(groups)), {"m": [1.0, 99.0]}
    assert fit(*problem, init=init).params["share"] == pytest.approx(0.7, abs=1e-3)
    result, names = told(*problem, init=init, objective=sml.Implicit())
    assert not result.converged
    assert "separated modes" in names
    np.testing.assert_allclose(result.params["s"], [one.std() for one in groups], rtol=5e-3)


@pytest.mark.parametrize("seed", SEEDS)
@OBJECTIVES
def test_a_component_far_from_every_row_does_not_keep_its_start(seed, objective):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(textbook.ROWS) < 0.35, 54, 80) + rng.normal(0, 6, textbook.ROWS)
    result, _ = told(
        FAMILIES["mixture"].model, x, init={"m": [-1.0, 1.0]}, seed=seed, objective=objective
    )
    assert result.converged
    np.testing.assert_allclose(np.sort(result.params["m"]), [54, 80], atol=3)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_optimum_on_an_edge_is_convergence(seed):
    def model(x):
        sample("x", dist.Normal(param("m", 1.0, constraint=constraints.positive)), obs=x)

    result, names = told(model, np.random.default_rng(seed).normal(-1, 1, 500))
    assert result.converged
    assert names == {"edge"}
    assert result.params["m"] < 0.01


def test_a_minimum_on_a_kink_is_confirmed_by_the_likelihood_and_stalls_score_matching():
    def model(x):
        sample("x", dist.Normal(jnp.abs(param("a", 1.0) - 0.3)), obs=x)

    x = np.random.default_rng(0).normal(-1, 1, 500)
    with pytest.warns(sml.FitWarning, match="did not converge"):
        matched = fit(model, x, objective=sml.Implicit())
    climbed = fit(model, x)
    assert climbed.converged and not matched.converged
    assert [climbed.params["a"], matched.params["a"]] == pytest.approx([0.3, 0.3], abs=1e-3)


def test_an_optimiser_that_comes_to_rest_short_of_the_minimum_is_not_believed():
    x = np.random.default_rng(0).normal([3, -1], [2, 0.5], (1003, 2))
    halting = optax.adam(optax.linear_schedule(0.02, 0, 100))
    with pytest.warns(sml.FitWarning, match="no step lowers the objective"):
        assert not fit(gaussian, x, optimizer=halting).converged


def test_an_optimiser_that_gathers_several_gradients():
    x = np.random.default_rng(0).normal([3, -1], [2, 0.5], (1003, 2))
    result = fit(gaussian, x, optimizer=optax.MultiSteps(optax.adam(0.1), 2))
    assert result.converged
    np.testing.assert_allclose(result.params["mean"], x.mean(0), atol=0.02)


def test_a_penalty_with_its_kink_away_from_zero():
    x = np.random.default_rng(0).normal(1.2, 1, textbook.ROWS)
    result, _ = told(FAMILIES["normal"].model, x, penalty=lambda p: jnp.abs(p["m"] - 1))
    assert result.converged
    assert result.params["m"] == pytest.approx(1, abs=1e-6)


def test_a_large_model_stops_where_the_held_out_objective_was_best():
    def joint(p, x, z):
        return -x @ x / 2 + jnp.tanh(p["W"] @ x + p["b"]) @ p["v"]

    rng = np.random.default_rng(0)
    start = {"W": rng.normal(size=(140, 2)), "b": rng.normal(size=140), "v": np.zeros(140)}
    x = rng.normal(size=(640, 2)) * [2, 0.5]
    model = sml.Model.from_log_joint(joint, start)
    with pytest.warns(sml.FitWarning, match="overfits"):
        result = fit(model, x[:40], held_out=x[40:], optimizer=optax.adam(0.002))
    assert not result.converged
    held_out = result.history["held_out"].dropna()
    assert sml.value_and_grad(model, result.params, x[40:])[0] == pytest.approx(
        held_out.min(), abs=1e-3
    )
    assert held_out.iloc[-1] > held_out.min()


@pytest.mark.parametrize("number", [*range(7), *(slow(n) for n in range(7, 33))])
def test_a_random_problem_converges_to_its_minimum(number):
    trial = textbook.attempt(number)
    assert trial.converged and not trial.wrong


@pytest.mark.parametrize("number", [slow(number) for number in range(len(FAMILIES))])
def test_so_it_does_by_score_matching(number):
    trial = textbook.attempt(number, objective=sml.Implicit())
    assert trial.converged and not trial.wrong


@pytest.mark.parametrize("seed", [0, *(slow(seed) for seed in range(1, 8))])
def test_the_faint_share_of_two_distant_modes_is_not_taken_for_an_edge(seed, recwarn):
    rng = np.random.default_rng(seed)
    x = 1000 * (rng.normal(size=textbook.ROWS) + 7.3 * (rng.random(textbook.ROWS) < 0.35))
    result = fit(FAMILIES["mixture"].model, x, objective=sml.Implicit())
    assert result.converged
    assert distance_to_minimum(FAMILIES["mixture"], result.params, x, likelihood=False) < 0.25


def test_the_independent_answer_rejects_a_fit_that_stopped_short():
    x = np.random.default_rng(0).normal(size=textbook.ROWS)
    short = {"m": x.mean() + 2 * x.std() / np.sqrt(len(x)), "s": x.std()}
    assert distance_to_minimum(FAMILIES["normal"], short, x) == pytest.approx(2, rel=0.1)
