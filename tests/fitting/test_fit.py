"""Whole fits: where they end, when they stop, and what they say."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent.estimating import store
from tests import closed_forms as exact
from tests.example_models import (
    LINEAR,
    as_closed_form,
    fit,
    gaussian,
    linear,
    natural_gaussian,
    rectified,
)

X = np.random.default_rng(0).normal([3, -1], [2, 0.5], (1003, 2))
CASE_A = exact.rectified_simulate(exact.CASES["a"], 2000, 0)


def distance_to_minimiser(params, x, case="a"):
    best = exact.rectified_minimiser(exact.CASES[case], x)
    return exact.rectified_total_variation(as_closed_form(params), best, 80)


@pytest.mark.parametrize("case", "abc")
def test_default_settings_reach_the_exact_minimiser(case):
    distances = []
    for seed in range(5):
        x = exact.rectified_simulate(exact.CASES[case], 2000, seed)
        result = fit(rectified, x, seed=seed)
        assert result.converged
        distances.append(distance_to_minimiser(result.params, x, case))
    assert np.median(distances) <= 0.005
    assert max(distances) <= 0.01


def test_any_optax_optimiser_with_chains():
    result = fit(rectified, CASE_A, optimizer=optax.adam(0.03))
    assert result.converged
    assert distance_to_minimiser(result.params, CASE_A) < 0.01


@pytest.mark.parametrize(
    "optimizer", [None, optax.adam(0.05), optax.lbfgs()], ids=["default", "adam", "lbfgs"]
)
def test_an_exact_objective_ends_at_its_minimiser(optimizer):
    result = fit(gaussian, X, optimizer=optimizer)
    assert result.converged
    np.testing.assert_allclose(
        [*result.params.values()], [X.mean(0), X.std(0)], atol=0.01 if optimizer else 1e-3
    )


def test_an_exponential_family_takes_one_linear_solve_and_counts_every_row_once():
    x = np.random.default_rng(0).normal(3, 2, (9001, 2))
    result = fit(natural_gaussian(2), x)
    assert len(result.history) == 1
    np.testing.assert_allclose(
        result.params["theta"], np.append(x.mean(0), [1, 1]) / np.tile(x.var(0), 2), rtol=2e-5
    )


@pytest.mark.parametrize("objective", [sml.Implicit(), sml.Sliced()], ids=["exact", "random"])
@pytest.mark.slow
def test_many_parameters(objective):
    x = np.random.default_rng(0).normal(0.5, 1.5, (300, 260))

    def joint(p, x, z):
        return -0.5 * (((x - p["mean"]) / p["scale"]) ** 2).sum()

    start = {"mean": np.zeros(260), "scale": np.ones(260)}
    result = fit(
        sml.Model.from_log_joint(joint, start, constraints={"scale": constraints.positive}),
        x,
        objective=objective,
    )
    assert result.converged
    np.testing.assert_allclose([*result.params.values()], [x.mean(0), x.std(0)], atol=0.03)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_the_default_needs_no_care_about_units(unit):
    params = fit(gaussian, X * unit).params
    np.testing.assert_allclose([*params.values()], [X.mean(0) * unit, X.std(0) * unit], rtol=2e-3)


def test_a_start_of_zeros_is_left():
    x = exact.linear_simulate(LINEAR, 2000, 0)
    W = fit(linear, x, init={"W": np.zeros((2, 1))}).params["W"]
    np.testing.assert_allclose(W @ W.T, LINEAR["W"] @ LINEAR["W"].T, atol=0.15)


def test_the_seed_decides_the_result_and_the_history_is_kept(capsys):
    first = sml.fit(rectified, CASE_A, held_out=exact.rectified_simulate(exact.CASES["a"], 500, 9))
    assert "objective" in capsys.readouterr().err
    np.testing.assert_array_equal(first.params["W"], fit(rectified, CASE_A).params["W"])
    assert (first.params["W"] != fit(rectified, CASE_A, seed=1).params["W"]).all()

    last = first.history.iloc[-1]
    expected = exact.rectified_marginal(as_closed_form(first.params), CASE_A).objective
    assert last["objective"] == pytest.approx(expected, abs=0.1)
    assert last["held_out"] == pytest.approx(expected, abs=1)
    assert 0.7 < last["acceptance"] < 1
    assert last["divergences"] < 0.01
    assert last["r_hat"] < 1.3


def test_a_second_fit_compiles_nothing_however_many_steps_it_takes():
    with pytest.warns(sml.FitWarning, match="max_steps=2"):
        assert not fit(rectified, CASE_A, max_steps=2).converged
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        result = fit(lambda x: rectified(x), exact.rectified_simulate(exact.CASES["c"], 2000, 7))
        assert len(result.history) > 2
        assert not [event for event in events if "backend_compile" in event]
        jax.jit(lambda x: x + 1)(0.0)
        assert [event for event in events if "backend_compile" in event]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_memory_mapped_table_with_chains_past_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "BUDGET", 40_000)
    np.save(tmp_path / "rows.npy", CASE_A.astype(np.float32))
    result = fit(rectified, np.load(tmp_path / "rows.npy", mmap_mode="r"))
    assert distance_to_minimiser(result.params, CASE_A) < 0.01


def test_a_learning_rate_too_small_is_not_called_converged():
    with pytest.warns(sml.FitWarning, match="did not converge"):
        assert not fit(gaussian, X, optimizer=optax.sgd(1e-7), max_steps=500).converged


def test_a_gradient_that_turns_non_finite_leaves_the_last_good_parameters():
    model = sml.Model.from_log_joint(lambda p, x, z: -jnp.sqrt(p["a"]) * (x**2).sum(), {"a": 1.0})
    with pytest.warns(sml.FitWarning, match="non-finite"):
        result = fit(model, X, optimizer=optax.sgd(10.0))
    assert not result.converged
    assert result.params["a"] > 0


def test_a_collapsing_scale_is_named():
    def mixture(x):
        scale = numpyro.param("scale", 0.3, constraint=constraints.positive)
        near = dist.Normal(jnp.arange(3.0), scale)
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.ones(3) / 3), near), obs=x)

    with pytest.warns(sml.FitWarning, match=r"collapsing \('scale'\)"):
        result = fit(mixture, np.arange(90) % 3)
    assert not result.converged
    assert np.isfinite(result.params["scale"])


@pytest.mark.slow
def test_chains_stuck_in_separate_modes_are_reported():
    def model(x):
        z = numpyro.sample("z", dist.Normal().expand([3]))
        numpyro.sample("x", dist.Normal(numpyro.param("a", 1.0) * z**2, 0.01), obs=x)

    x = np.random.default_rng(0).normal(size=(200, 3)) ** 2
    with pytest.warns(sml.FitWarning) as caught:
        assert not fit(model, x, max_steps=10).converged
    assert any("stuck" in str(warning.message) for warning in caught)


def test_ctrl_c_keeps_the_progress():
    seen = []

    def interrupt(step, params):
        seen.append(params)
        if step == 6:
            raise KeyboardInterrupt

    with pytest.warns(sml.FitWarning, match="interrupted"):
        result = fit(rectified, CASE_A, callback=interrupt)
    assert not result.converged
    assert len(result.history) == 6
    np.testing.assert_array_equal(result.params["W"], seen[-1]["W"])


@pytest.mark.slow
def test_restarts_leave_a_local_optimum():
    def model(x):
        a = numpyro.param("a", -0.8)
        numpyro.sample("x", dist.Normal(a**3 - a, 1.0), obs=x)

    x = np.random.default_rng(0).normal(2, 1, 500)
    once, often = (float(fit(model, x, restarts=count).params["a"]) for count in (1, 60))
    assert once == pytest.approx(-(3**-0.5), abs=0.05)
    assert often**3 - often == pytest.approx(x.mean(), abs=0.01)


@pytest.mark.slow
def test_the_pure_step_can_be_scanned():
    stepper = sml.Stepper(
        rectified, CASE_A, optimizer=optax.adam(optax.cosine_decay_schedule(0.05, 600))
    )
    state, info = jax.jit(lambda s: jax.lax.scan(lambda s, _: stepper.step(s), s, length=600))(
        stepper.init()
    )
    assert distance_to_minimiser(jax.device_get(stepper.params(state)), CASE_A) < 0.015
    assert info.acceptance[-100:].mean() > 0.7


@pytest.mark.slow
def test_the_pure_step_survives_a_frame_that_fails_to_factor():
    """Under a user's own `jit`, a maximum can pass over the NaN of a failed Cholesky factor."""
    truth = {"W": np.random.default_rng(0).normal(size=(20, 5)) / 2, "sigma": 0.3}
    family = sml.families.RectifiedGaussian(5, mean=False, noise="shared")
    stepper = sml.Stepper(family, exact.rectified_simulate(truth, 256, 0))
    _, info = jax.jit(stepper.step)(stepper.init(init=truth))
    assert np.isfinite(info.objective)
    assert info.acceptance > 0.7


@pytest.mark.slow
def test_float64_works_and_importing_changes_nothing():
    script = """
import sys, jax, numpy as np
before = dict(jax.config.values)
import sm_latent as sml
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"arviz", "matplotlib"} & set(sys.modules)
jax.config.update("jax_enable_x64", True)
from tests import closed_forms as exact, example_models as examples
x = exact.linear_simulate(examples.LINEAR, 300, 0)
value, _ = sml.value_and_grad(examples.linear, examples.LINEAR, x)
assert abs(value - exact.linear_marginal(examples.LINEAR, x).objective) < 0.01
assert examples.fit(examples.linear, x).converged
theta = examples.fit(examples.natural_gaussian(2), x).params["theta"]
assert np.allclose(theta[2:], 1 / x.var(0), rtol=1e-10)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
