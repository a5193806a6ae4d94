"""Regressions on raw designs end at the independent answer in tens of steps, with its errors."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as statsmodels
from numpyro import param, sample

import sm_latent as sml
from tests import regressions
from tests.example_models import slow
from tests.regressions import FORMS, MODELS, distance_to_minimum, fit, scale

LINEAR = MODELS["linear"][0]


def robust_errors(y, c):
    """Those of least squares, from the centred design."""
    centred = np.column_stack([np.ones(len(y)), c - c.mean(0)])
    sizes = np.linalg.norm(centred, axis=0)
    q, r = np.linalg.qr(centred / sizes)
    steps = np.linalg.solve(r, q.T * (y - q @ (q.T @ y))) / sizes[:, None]
    steps[0] -= c.mean(0) @ steps[1:]
    return np.linalg.norm(steps, axis=1) * np.sqrt(len(y) / (len(y) - 1))


# The quick ones have 12 parameters. The others take each form in turn through the other sizes.
@pytest.mark.parametrize("number", [*range(24, 36, 5), *map(slow, range(0, 200, 13))])
def test_a_random_regression_converges_to_its_minimum(number):
    trial = regressions.attempt(number)
    assert trial.converged and trial.distance < 0.25 and trial.steps < 60


def test_the_independent_answer_is_that_of_statsmodels_and_rejects_another():
    number = 12 * regressions.SIZES.index(3) + FORMS.index(("Poisson", True, "Likelihood"))
    y = regressions.draw(number)[3]
    c = np.random.default_rng(0).normal(size=(len(y), 2))
    family = statsmodels.families.Poisson()
    answer = statsmodels.GLM(y, statsmodels.add_constant(c), family).fit(cov_type="HC0")
    off = answer.params + 2 * answer.cov_params()[1] / answer.bse[1]
    assert distance_to_minimum("Poisson", "Likelihood", y, c, answer.params) < 1e-3
    assert distance_to_minimum("Poisson", "Likelihood", y, c, off) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("kind", ["linear", "Poisson"])
def test_mixing_the_columns_barely_changes_the_path(kind):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(1000, 11))
    turn = np.linalg.qr(rng.normal(size=(11, 11)))[0]
    mixed = plain * np.geomspace(1e-4, 1e3, 11) @ turn + 2000
    y = plain[:, 0] + plain[:, 1] / 2 + rng.normal(size=1000)
    y = y if kind == "linear" else rng.poisson(np.exp(y / 2))
    first, second = (fit(MODELS[kind][0], y, c).history["objective"] for c in (plain, mixed))
    assert len(first) == len(second) < 20
    np.testing.assert_allclose(first, second, atol=0.02 * np.ptp(first))


def test_a_cubic_in_the_year_keeps_the_digits_of_its_errors_and_of_a_prediction():
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 1000).astype(float)
    c = np.column_stack([year, year**2, year**3, rng.normal(size=(1000, 8))])
    y = np.sin(year / 8) + rng.normal(size=1000)
    result = fit(LINEAR, y, c)
    np.testing.assert_allclose(result.standard_errors["b"], robust_errors(y, c), rtol=1e-3)
    at_2005 = result.derive(lambda p: p["b"][:4] @ 2005.0 ** np.arange(4)).standard_error.item()
    shifted = np.column_stack([(year[:, None] - 2005) ** [1, 2, 3], c[:, 3:]])
    assert at_2005 == pytest.approx(robust_errors(y, shifted)[0], rel=1e-3)
    assert result.test(lambda p: p["b"][1:4]).df == 3


@pytest.mark.parametrize("objective", [sml.Implicit(), sml.Likelihood()], ids=repr)
def test_levels_with_one_row_and_a_redundant_intercept(objective):
    rng = np.random.default_rng(0)
    level = np.append(np.arange(4), rng.integers(4, 10, 996))
    c = np.column_stack([np.eye(10)[level], rng.integers(2018, 2021, 1000)])
    y = level + 0.3 * c[:, -1] + rng.normal(size=1000)
    result = fit(LINEAR, y, c, objective=objective)
    b = result.params["b"]
    assert result.converged
    np.testing.assert_allclose(b[0] + c @ b[1:], c @ np.linalg.lstsq(c, y)[0], atol=1e-3)
    with pytest.warns(sml.FitWarning, match="do not identify"):
        assert result.summary().note.tolist() == ["not identified"] * 11 + ["", ""]


@pytest.mark.slow
def test_thousands_of_fixed_effects_beside_a_year():
    """Too many for whole matrices, so the search and the check use products alone."""
    groups, rng = 2500, np.random.default_rng(0)

    def model(y, group, year):
        mean = param("a", jnp.zeros(groups))[group] + param("b", 0.0) * year
        sample("y", dist.Normal(mean, scale()), obs=y)

    group, year = np.arange(4 * groups) % groups, rng.integers(2018, 2021, 4 * groups)
    y = rng.normal(size=groups)[group] + 0.1 * year + rng.normal(size=len(year))
    result = sml.fit(model, np.c_[y, group, year], given={"group": 1, "year": 2}, progress=False)
    within = (year.reshape(4, -1) - year.reshape(4, -1).mean(0)).ravel()
    assert result.converged and len(result.history) < 60
    assert result.params["b"] == pytest.approx(within @ y / (within @ within), abs=1e-4)
