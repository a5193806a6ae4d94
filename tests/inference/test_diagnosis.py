"""Each failure that `diagnose` names is provoked, and healthy fits raise none."""

import warnings
from dataclasses import replace

import arviz
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import signal, stats

import sm_latent as sml
from sm_latent.inference.findings import data_failures
from sm_latent.inference.mixing import r_hat_and_ess
from tests import closed_forms as exact
from tests.example_models import LINEAR, fit, gaussian, linear

ROWS = 500
NORMAL = np.random.default_rng(0).normal(size=(ROWS, 2))
LABELS = ["<b>$x$</b>", "濃度/µg"]


def doubted(model, data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sml.FitWarning)
        return fit(model, data, **options)


def beside_normal(column):
    return np.column_stack([column, NORMAL[:, 1]])


def names(diagnosis):
    return {finding.name for finding in diagnosis.findings}


@pytest.fixture(scope="module")
def healthy():
    table = pd.DataFrame(exact.linear_simulate(LINEAR, 2 * ROWS, 0), columns=LABELS)
    table.index = "day " + table.index.astype(str)
    return fit(linear, table[:ROWS], held_out=table[ROWS:])


def test_a_healthy_latent_fit_raises_nothing(healthy):
    diagnosis = healthy.diagnose()
    assert diagnosis.ok
    assert diagnosis.chains.r_hat.max() < 1.05
    assert diagnosis.chains.ess.min() > 100
    assert f"in row {diagnosis.chains.index[0]}" in str(diagnosis)
    assert diagnosis.total_variation == healthy.total_variation()


def test_printing_says_what_a_person_needs(healthy):
    text = str(healthy)
    for part in ("converged", "because", "held-out rows", "quadrature", "floor", "sigma", *LABELS):
        assert part in text
    html = healthy._repr_html_()
    assert "&lt;b&gt;$x$&lt;/b&gt;" in html
    assert "<b>" not in html

    smoothed = doubted(gaussian, NORMAL, objective=sml.Denoising(0.5), max_steps=2)
    assert "smoothed density" in str(smoothed)
    assert "max_steps=2" in str(smoothed)
    with pytest.raises(sml.DataError, match="no held-out rows"):
        smoothed.total_variation()


def test_to_arviz(healthy):
    data = healthy.to_arviz(rows=100, draws=64)
    x, z = data.observed_data["x"], data.posterior["z"]
    assert x.column.values.tolist() == LABELS
    assert z.shape == (4, 64, 100, 1)
    assert (z.row.values == x.row.values).all()
    assert data.sample_stats["diverging"].shape == (4, 64)
    assert data.posterior_predictive["x"].shape[2:] == x.shape
    W, sigma = healthy.params["W"], healthy.params["sigma"]
    means = x.values @ W / (sigma**2 + (W**2).sum())
    np.testing.assert_allclose(z.mean(["chain", "draw"]), means, atol=0.2)
    assert len(arviz.summary(data)) == 100


def test_r_hat_and_ess_agree_with_arviz():
    noise = np.random.default_rng(0).normal(size=(3, 4, 1000))
    draws = np.exp(signal.lfilter([1], [1, -0.6], noise))
    draws[1, 0] *= 3
    r_hat, ess = r_hat_and_ess(np.moveaxis(draws, 0, 2))
    np.testing.assert_allclose(r_hat, [arviz.rhat(one) for one in draws], rtol=1e-3)
    np.testing.assert_allclose(ess, [arviz.ess(one) for one in draws], rtol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_healthy_observed_fits_raise_nothing(seed):
    assert fit(gaussian, np.random.default_rng(seed).normal(size=(ROWS, 2)) * [1, 3]).diagnose().ok


@pytest.mark.parametrize("case", exact.CASES)
def test_skewed_and_finely_rounded_rows_raise_nothing(case):
    for seed in range(10):
        rows, draws = np.split(exact.rectified_simulate(exact.CASES[case], 5000, seed), [ROWS])
        bound = sml.Density(gaussian, {"mean": [0, 0], "scale": [1, 1]}, like=rows.round(1))._bound
        assert not list(data_failures(bound, sml.Implicit(), draws))


@pytest.mark.parametrize(
    ("name", "column", "remedy"),
    [
        ("bounded data", np.abs(NORMAL[:, 0]), "support="),
        ("bounded data", stats.truncnorm.rvs(-1, 9, size=ROWS, random_state=0), "support="),
        ("ties", NORMAL[:, 0].round(), "IntervalCensored"),
        ("ties", np.where(np.arange(ROWS) % 10, NORMAL[:, 0], 0), "Hurdle"),
        ("poor fit", NORMAL[:, 1] + 0.3 * NORMAL[:, 0], "richer model"),
    ],
)
def test_failures_that_lie_in_the_data(name, column, remedy):
    diagnosis = doubted(gaussian, beside_normal(column)).diagnose()
    assert name in diagnosis
    assert names(diagnosis) <= {name, "poor fit"}
    assert remedy in dict(diagnosis.findings)[name]
    assert not diagnosis.ok


def test_printing_a_fit_says_when_it_is_poor():
    x = beside_normal(NORMAL[:, 1] + 0.3 * NORMAL[:, 0])
    assert "poor fit" in str(fit(gaussian, x[::2], held_out=x[1::2]))
    assert "poor fit" not in str(fit(gaussian, NORMAL[::2], held_out=NORMAL[1::2]))


def test_separate_modes_are_a_weakness_of_score_matching_alone():
    x = beside_normal(NORMAL[:, 0] + 9 * (np.arange(ROWS) % 3 == 0))
    assert "separated modes" in fit(gaussian, x, objective=sml.Implicit()).diagnose()
    assert "separated modes" not in fit(gaussian, x).diagnose()


@pytest.mark.slow
def test_entries_that_are_not_missing_completely_at_random():
    def diagnosis(lost, **options):
        rows = beside_normal(np.where(lost, np.nan, NORMAL[:, 0]))
        return doubted(gaussian, rows, missing="marginalize", **options).diagnose()

    assert "missing entries" in diagnosis(NORMAL[:, 1] > 0.8, objective=sml.Implicit())
    assert "missing entries" not in diagnosis(NORMAL[:, 1] > 0.8)
    at_random = diagnosis(np.arange(ROWS) % 5 == 0, objective=sml.Implicit())
    assert at_random.ok
    assert "10.0% of cells" in str(at_random)


def one_column(log_density, start, **options):
    return sml.Model.from_log_joint(lambda p, x, z: log_density(p["a"], x), {"a": start}, **options)


def test_kinks():
    model = one_column(lambda a, x: -a * x**2 - jnp.abs(x), 1.0)
    assert "kinks" in doubted(model, NORMAL[:, 0], objective=sml.Implicit()).diagnose()


def test_an_optimum_at_the_edge():
    model = one_column(
        lambda a, x: -((x + a) ** 2) / 2, 1.0, constraints={"a": constraints.positive}
    )
    assert "edge" in doubted(model, NORMAL[:, 0] + 1).diagnose()


def test_no_finite_normaliser():
    model = one_column(lambda a, x: -(x**2) / 2 + a * x**3, 0.0)
    x = NORMAL[:, 0] + 0.2 * NORMAL[:, 0] ** 2
    assert not doubted(model, x).converged
    result = fit(model, x, held_out=NORMAL[:, 1], objective=sml.Implicit())
    assert result.converged
    assert "no finite normaliser" in result.diagnose()
    assert "no finite normaliser" in str(result)


def test_local_optima():
    """The mean, a³ - 3a, has a dip at a = 1 that does not reach the data."""
    model = one_column(lambda a, x: -((x - a**3 + 3 * a) ** 2) / 2, -1.0)
    diagnosis = doubted(model, NORMAL[:, 0] - 4, restarts=8).diagnose()
    assert names(diagnosis) == {"local optima"}
    assert fit(gaussian, NORMAL, restarts=3).diagnose().ok


def test_an_unfinished_fit_and_a_collapsing_scale():
    assert "not converged" in doubted(gaussian, NORMAL + 3, max_steps=1).diagnose()
    spike = one_column(
        lambda a, x: jnp.logaddexp(-(x**2) / 2, -((x / a) ** 2) / 2 - jnp.log(a)),
        0.1,
        constraints={"a": constraints.positive},
    )
    diagnosis = doubted(spike, np.where(np.arange(ROWS) % 3, NORMAL[:, 0], 0)).diagnose()
    assert {"collapsing scale", "ties"} <= names(diagnosis)


def test_chains_that_stick_and_diverge():
    """x = z² has two distant modes in z, and the engine reports each move as divergent."""

    class Diverging(sml.HMC):
        def transition(self, *args):
            return super().transition(*args)._replace(diverging=jnp.array(True))

    model = sml.Model.from_log_joint(
        lambda p, x, z: -p["a"] * z["z"] ** 2 / 2 - 8 * (x - z["z"] ** 2) ** 2,
        {"a": 1.0},
        latents={"z": sml.Latent(())},
    )
    rows = pd.Series(36 + NORMAL[:64, 0], [f"day {n}" for n in range(64)])
    result = doubted(model, rows, posterior=Diverging(), max_steps=1)
    # Without the warnings of `fit`, so that the diagnosis must find both by itself.
    diagnosis = sml.Fit(result._bound, replace(result._record, findings=[])).diagnose()
    assert {"stuck chains", "divergences"} <= names(diagnosis)
    assert diagnosis.chains.index[0] in dict(diagnosis.findings)["stuck chains"]


def test_a_search_that_no_step_can_help_has_stalled():
    """The mean is |a - 1|, and the data lie below zero, so the best value is at the kink."""
    model = one_column(lambda a, x: -((x - jnp.abs(a - 1)) ** 2) / 2, 2.3)
    with pytest.warns(sml.FitWarning, match="no step lowers the objective"):
        result = fit(model, NORMAL[:, 0] - 3, objective=sml.Implicit())
    assert not result.converged
    assert result.params["a"] == pytest.approx(1, abs=1e-3)


def test_a_large_fit_that_overfits_ends_at_its_best_held_out_objective():
    """Each of 600 narrow bumps can grow into a spike at one of 60 rows."""
    centres = np.linspace(-3, 3, 600)

    def log_joint(p, x, z):
        return -(x**2) / (2 * p["v"]) + 0.01 * p["w"] @ jnp.exp(-((10 * (x - centres)) ** 2) / 2)

    model = sml.Model.from_log_joint(
        log_joint, {"v": 0.1, "w": np.zeros(600)}, constraints={"v": constraints.positive}
    )
    steps = []
    with pytest.warns(sml.FitWarning, match="overfits"):
        result = fit(
            model,
            NORMAL[:60, 0],
            held_out=NORMAL[:, 1],
            objective=sml.Implicit(),
            optimizer=optax.adam(0.05),
            callback=lambda _, params: steps.append(params["v"]),
        )
    held_out = result.history.held_out
    assert not result.converged
    assert held_out.iloc[-1] > held_out.min()
    assert result.params["v"] == pytest.approx(steps[held_out.argmin()], rel=0.05)
