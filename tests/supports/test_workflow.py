"""The rest of the library on the new supports: sites, labels, errors, checks, files and plots."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpyro.distributions import constraints
from scipy import stats

import sm_latent as sml
from tests.supports import laws


def household(x):
    pet = dist.Categorical(logits=jnp.append(0, numpyro.param("pet", jnp.zeros(2))))
    numpyro.sample("kind", pet, obs=x[0].astype(int))
    numpyro.sample("children", dist.Poisson(jnp.exp(numpyro.param("log_rate", 0.0))), obs=x[1])
    shapes = numpyro.param("shapes", jnp.ones(3), constraint=constraints.positive)
    numpyro.sample("budget", dist.Dirichlet(shapes), obs=x[2:])


def households(count, seed, rate=2.0):
    rng = np.random.default_rng(seed)
    shares = pd.DataFrame(rng.dirichlet([2, 3, 4], count), columns=["food", "rent", "rest"])
    pets = rng.choice(["cat", "dog", "fish"], count, p=[0.3, 0.5, 0.2])
    return pd.DataFrame({"pet": pets, "children": rng.poisson(rate, count)}).join(shares)


@pytest.fixture(scope="module")
def fit():
    return sml.fit(household, households(1000, 0), progress=False)


def test_supports_are_read_from_sites(fit):
    assert fit.converged
    truth = {"pet": np.log([5 / 3, 2 / 3]), "log_rate": np.log(2), "shapes": [2, 3, 4]}
    for name, value in truth.items():
        np.testing.assert_array_less(abs(fit.params[name] - value), 4 * fit.standard_errors[name])


def test_a_saved_fit_keeps_its_supports_and_labels(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded, rows = sml.load(tmp_path / "fit.nc", household), households(5, 1)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    with pytest.raises(sml.DataError, match=r"Row 0, column 'pet' holds 'newt'.*cat"):
        loaded.score(rows.assign(pet="newt"))
    with pytest.raises(sml.DataError, match="percentages"):
        loaded.score(rows.assign(food=20, rent=30, rest=50))
    np.testing.assert_allclose(loaded.score(rows), fit.score(rows))


def test_a_saved_fit_refuses_another_kind_of_support(tmp_path):
    rows = laws.ising_rows(laws.ising_params(4), 200, np.random.default_rng(0))
    sml.fit(laws.ising(4), rows, progress=False).save(tmp_path / "fit.nc")
    with pytest.raises(sml.ModelError, match="support of its columns differs"):
        sml.load(tmp_path / "fit.nc", laws.ising(4, constraints.unit_interval))


@pytest.mark.slow
def test_draws_and_imputations_keep_their_labels(fit):
    draws = fit.sample(2000)
    chances = np.exp(np.append(0, fit.params["pet"]))
    laws.assert_same_mean(pd.get_dummies(draws.pet).to_numpy(float), chances / chances.sum())
    assert list(draws.pet.cat.categories) == ["cat", "dog", "fish"]

    holed = households(2, 1).assign(pet=[None, "fish"], children=[1, np.nan])
    filled = fit.impute(holed)
    assert list(filled.mean.pet) == ["dog", "fish"]
    assert filled.mean.children[1] == pytest.approx(np.exp(fit.params["log_rate"]), rel=1e-4)
    assert all(one.pet[0] in ("cat", "dog", "fish") for one in filled.draws)
    assert {"observed_data", "posterior_predictive"} <= set(dir(fit.to_arviz(rows=20, draws=5)))


@pytest.mark.slow
def test_checks_of_fit_tell_the_right_model_from_a_wrong_one(fit):
    held_out = households(600, 1)
    truth = {"pet": np.log([5 / 3, 2 / 3]), "log_rate": np.log(2), "shapes": np.array([2.0, 3, 4])}
    right = sml.Density(household, truth, like=held_out)
    assert sml.goodness_of_fit(right, held_out).p_value > 0.01
    for change in ({"pet": np.zeros(2)}, {"log_rate": 1.0}, {"shapes": np.array([3.0, 3, 3])}):
        wrong = sml.Density(household, truth | change, like=held_out)
        assert sml.goodness_of_fit(wrong, held_out).p_value <= 0.01
    table = sml.compare({"wrong": wrong, "fit": fit}, held_out)
    assert list(table.index) == ["fit", "wrong"]
    assert table.objective.is_monotonic_increasing
    assert table.total_variation.is_monotonic_increasing

    near, far = (fit.total_variation(one) for one in (held_out, households(600, 1, rate=4.0)))
    assert near.l1 < near.l1_floor + 4 * near.floor_spread < far.l1
    assert "children" in far.worst
    assert fit.diagnose().ok


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [0, 0.2])
def test_the_test_of_fit_has_its_level_with_a_latent_and_missing_items(hidden):
    params, rng = laws.MIXED_PARAMS, np.random.default_rng(0)
    tables = [laws.mixed_rows(params, 150, rng) for _ in range(40)]
    tables = [one.assign(yes=(1.0 * one.yes).mask(rng.random(150) < hidden)) for one in tables]
    right, wrong = (
        sml.Density(laws.mixed(), params | {"bias": bias}, like=tables[0]) for bias in (-0.4, 1.5)
    )
    p_values = [sml.goodness_of_fit(right, one).p_value for one in tables]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert sml.goodness_of_fit(wrong, pd.concat(tables[:4])).p_value <= 0.01


def test_a_logistic_regression_has_the_clustered_errors_of_statsmodels():
    rng, groups = np.random.default_rng(0), np.arange(600) // 10
    dose = rng.normal(size=60)[groups] + rng.normal(size=600)
    cured = dose + rng.normal(size=60)[groups] + rng.logistic(size=600) > 0.5

    def model(dose, cured=None):
        a, b = numpyro.param("b", jnp.zeros(2))
        numpyro.sample("cured", dist.Bernoulli(logits=a + b * dose), obs=cured)

    table = pd.DataFrame({"cured": cured, "dose": dose, "ward": groups})
    fit = sml.fit(model, table, given={"dose": "dose"}, clusters="ward", progress=False)
    rival = sm.Logit(cured, sm.add_constant(dose))
    rival = rival.fit(disp=0, cov_type="cluster", cov_kwds={"groups": groups})
    np.testing.assert_allclose(fit.params["b"], rival.params, rtol=1e-3)
    np.testing.assert_allclose(fit.standard_errors["b"], rival.bse, rtol=0.01)
    np.testing.assert_allclose(fit.predict(table).mean[:, 0], rival.predict(), rtol=1e-3)


def test_l1_finds_the_edges_of_a_network():
    params = {"field": np.zeros(4), "coupling": np.array([1.5, 0, 0, -1.5, 0, 0])}
    rows = laws.ising_rows(params, 4000, np.random.default_rng(0))
    fit = sml.fit(laws.ising(4), rows, penalty=sml.L1(0.025, "coupling"), progress=False)
    np.testing.assert_array_equal(np.sign(fit.params["coupling"]), np.sign(params["coupling"]))
