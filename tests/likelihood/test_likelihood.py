"""`Likelihood` ends where exact maximum likelihood does, or says why it could not."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as statsmodels
from numpyro import factor, param, sample
from numpyro.distributions import Normal
from scipy import optimize, stats

import sm_latent as sml
from tests.likelihood.problems import (
    PROBLEMS,
    against_exact,
    climb,
    gamma,
    laplace,
    laplace_rows,
    positive,
)

QUICK = "gamma", "changing spread"
SAMPLED = "missing at random", "case b", "case c", "RBM", "Student", "regression with a latent"
LIKELIHOOD = {"objective": sml.Likelihood(), "progress": False}


def normal(x):
    factor("energy", -(((x - param("m", 0.0)) / positive("s")) ** 2) / 2)


def two_modes(x):
    gap, tilt = param("gap", 3.0), param("tilt", 0.0)
    factor("energy", jnp.logaddexp(tilt - (x - gap) ** 2 / 2, -((x + gap) ** 2) / 2))


@pytest.fixture(scope="module")
def skewed():
    return np.random.default_rng(0).gamma(3.0, size=400)


@pytest.mark.filterwarnings("ignore:Monte Carlo noise leaves the standard errors")  # Checked here.
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SAMPLED)]
)
def test_the_estimate_and_its_errors_are_those_of_the_exact_likelihood(name):
    problem = PROBLEMS[name]
    x = problem.simulate(np.random.default_rng(1))
    fit = climb(problem, x)
    distances, errors = against_exact(problem, fit.params, x)
    assert fit.converged
    assert np.abs(distances).max() < 0.25
    table = fit.summary()  # An error that says that it is rough may be off by twice what it says.
    stated = table.note.str.extract(r"uncertain by (\d+)%")[0].astype(float).fillna(0) / 100
    assert (np.abs(table.standard_error / errors - 1) < np.maximum(0.15, 2 * stated)).all()


def test_a_kink_in_x_gives_the_median_regression():
    x = laplace_rows(np.random.default_rng(0))
    fit = sml.fit(laplace, x, given=[1], **LIKELIHOOD)
    median = statsmodels.QuantReg(x[:, 0], statsmodels.add_constant(x[:, 1])).fit(0.5)
    assert fit.converged
    assert (np.abs([fit.params["a"], fit.params["b"]] - median.params) < median.bse / 4).all()


def test_the_weights_of_distant_modes_are_found():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500) + np.where(rng.random(500) < 0.2, 8, -8)
    fit = sml.fit(two_modes, x, **LIKELIHOOD)
    assert fit.params["tilt"] == pytest.approx(np.log((x > 0).sum() / (x < 0).sum()), abs=0.01)
    assert fit.history.likelihood_gain.iloc[-1] > 0.1
    assert list(fit.history.stage.unique()) == ["score matching", "likelihood"]
    assert "Gain" in str(fit)
    assert (
        len(sml.plots.history(fit).lines[0].get_xdata())
        == (fit.history.stage == "likelihood").sum()
    )


def test_a_penalty_is_added_to_the_mean_log_likelihood(skewed):
    fit = sml.fit(normal, skewed, penalty=lambda params: params["m"] ** 2 / 20, **LIKELIHOOD)
    m, s = fit.params["m"], fit.params["s"]
    assert (skewed.mean() - m) / s**2 == pytest.approx(m / 10, rel=1e-3)
    assert s**2 == pytest.approx(((skewed - m) ** 2).mean(), rel=1e-3)


def test_clusters_derive_and_test_use_the_likelihood(skewed):
    clusters = np.arange(400) // 8
    x = skewed + np.random.default_rng(1).normal(size=50)[clusters]
    fit = sml.fit(normal, x, clusters=clusters, **LIKELIHOOD)
    expected = x.reshape(50, 8).mean(1).std(ddof=1) / np.sqrt(50)
    assert fit.summary().standard_error["m"] == pytest.approx(expected, rel=0.01)
    twice = fit.derive(lambda params: 2 * params["m"])
    assert twice.standard_error.item() == pytest.approx(2 * expected, rel=0.01)
    assert fit.test(lambda params: params["m"] - x.mean()).p_value > 0.9


def test_an_interrupted_climb_resumes_and_its_fit_is_saved_whole(skewed, tmp_path):
    whole = sml.fit(gamma, skewed, **LIKELIHOOD)

    def stop(step, params):
        if step == (whole.history.stage == "score matching").sum() + 2:
            raise KeyboardInterrupt

    with pytest.warns(sml.FitWarning, match="interrupted"):
        sml.fit(gamma, skewed, checkpoint=tmp_path / "run.nc", callback=stop, **LIKELIHOOD)
    resumed = sml.fit(gamma, skewed, checkpoint=tmp_path / "run.nc", **LIKELIHOOD)
    resumed.save(tmp_path / "fit.nc")
    reopened = sml.load(tmp_path / "fit.nc", gamma)
    assert reopened.params == whole.params
    assert reopened.history.equals(whole.history)
    assert reopened.summary().equals(whole.summary())


def test_a_start_with_no_normaliser_is_left_for_one_that_has():
    def student(x):
        factor("energy", -positive("power", 2.0) * jnp.log1p((x / positive("s")) ** 2))

    # Score matching does not see that these rows end, and finds their own power of ⅓.
    rng, grid = np.random.default_rng(0), np.linspace(-1000, 1000, 400_001)
    weights = (1 + grid**2) ** (-1 / 3)
    x = rng.choice(grid, 2000, p=weights / weights.sum())
    with warnings.catch_warnings(action="ignore", category=sml.FitWarning):
        assert sml.fit(student, x, objective=sml.Implicit(), progress=False).params["power"] < 0.5
    fit = sml.fit(student, x, **LIKELIHOOD)
    assert fit.converged
    assert 2 * fit.params["power"] - 1 == pytest.approx(stats.t.fit(x, floc=0)[0], rel=0.02)


def test_a_model_that_never_has_a_normaliser_returns_the_score_matching_fit(skewed):
    def flat(x):
        factor("energy", -0.4 * jnp.log1p((x - param("m", 0.0)) ** 2))

    with pytest.warns(sml.FitWarning, match="no finite normaliser.*from score matching"):
        fit = sml.fit(flat, skewed, **LIKELIHOOD)
    assert not fit.converged
    assert fit.params["m"] == pytest.approx(
        sml.fit(flat, skewed, objective=sml.Implicit(), progress=False).params["m"], 0.01
    )


@pytest.mark.slow
def test_particles_find_the_weights_of_distant_modes():
    def wide(x):
        two_modes(x[0])
        factor("rest", -(x[1:] ** 2).sum() / 2)

    x = np.random.default_rng(0).normal(size=(400, 3))
    x[:, 0] += np.resize([6, -6, -6, -6, -6], 400)
    fit = sml.fit(wide, x, **LIKELIHOOD)
    assert fit.converged
    assert "draws of the model" in str(fit)
    assert fit.params["tilt"] == pytest.approx(np.log(1 / 4), abs=0.25 / np.sqrt(400 * 0.16))


@pytest.mark.slow
def test_a_collapsing_scale_is_reported():
    def spike(x):
        narrow = -((x / positive("s", 0.3)) ** 2) / 2 - jnp.log(positive("s", 0.3))
        factor("energy", jnp.logaddexp(narrow, -(x**2) / 2))

    x = np.random.default_rng(0).normal(size=300) * (np.arange(300) % 2)
    with pytest.warns(sml.FitWarning, match="collapsing"):
        assert not sml.fit(spike, x, **LIKELIHOOD).converged


def test_a_row_on_an_edge_that_has_no_density_is_refused(skewed):
    with pytest.raises(sml.DataError, match=r"Row 400.*no finite density"):
        sml.fit(gamma, np.append(skewed, 0), **LIKELIHOOD)


@pytest.mark.slow
def test_a_normalised_model_has_no_limit_of_parameters():
    def means(x):
        sample("x", Normal(param("m", np.zeros(2100))).to_event(1), obs=x)

    x = np.random.default_rng(0).normal(size=(50, 2100))
    fit = sml.fit(means, x, **LIKELIHOOD)
    assert fit.converged
    np.testing.assert_allclose(fit.params["m"], x.mean(0), atol=0.01)


def test_a_missing_cell_that_is_a_parent():
    def chain(x):
        sample("cause", Normal(param("m", 0.0)), obs=x[0])
        sample("effect", Normal(param("b", 0.0) * x[0]), obs=x[1])

    def loss(v):
        both = stats.norm.logpdf(x[20:] - np.c_[np.full(180, v[0]), v[1] * x[20:, 0]]).sum()
        return -both - stats.norm.logpdf(x[:20, 1], v[0] * v[1], np.hypot(1, v[1])).sum()

    x = np.random.default_rng(0).normal(size=(200, 2)).cumsum(1)
    x[:20, 0] = np.nan
    found = sml.fit(chain, x, missing="marginalize", **LIKELIHOOD).params
    np.testing.assert_allclose(
        [found["m"], found["b"]], optimize.minimize(loss, [0, 0]).x, atol=1e-3
    )
