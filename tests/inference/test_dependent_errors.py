"""Errors for clusters and series, against statsmodels, and the finding on rows that need them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter

import sm_latent as sml
from sm_latent.inference.serial import serial_findings
from tests.example_models import fit

RNG = np.random.default_rng(0)
GROUP = np.sort(RNG.integers(25, size=400))
DOSE, NOISE = lfilter([1], [1, -0.7], RNG.normal(size=(2, 400)))
TABLE = pd.DataFrame({"y": 1 + 2 * DOSE + NOISE + RNG.normal(size=25)[GROUP], "dose": DOSE})
OLS = sm.OLS(TABLE.y, sm.add_constant(DOSE))


def regression(y, c):
    b = numpyro.param("b", np.zeros(2))
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(b[0] + b[1] * c[0], scale), obs=y)


def test_clusters_equal_statsmodels():
    """It also multiplies by (n - 1) / (n - k), which is particular to least squares."""
    result = fit(regression, TABLE.assign(ward=GROUP), given=["dose"], clusters="ward")
    theirs = OLS.fit(cov_type="cluster", cov_kwds={"groups": GROUP}, use_t=True)
    ours = result.covariance().to_numpy()[:2, :2] * 399 / 398
    np.testing.assert_allclose(ours, theirs.cov_params(), rtol=2e-3)
    widths = np.diff(result.summary()[["lower", "upper"]][:2]) * np.sqrt(399 / 398)
    np.testing.assert_allclose(widths, np.diff(theirs.conf_int()), rtol=1e-3)
    one = result.test(lambda p: p["b"][1] - 2.1)
    assert one.p_value == pytest.approx(theirs.t_test(([0, 1], 2.1)).pvalue, rel=0.02)
    both = result.test(lambda p: p["b"] - np.array([1, 2.1]))
    assert both.df == 2
    assert both.statistic == pytest.approx(2 * theirs.f_test((np.eye(2), [1, 2.1])).fvalue, 0.01)


@pytest.mark.parametrize("lags", [0, 7, "auto"])
def test_lags_equal_statsmodels(lags):
    result = fit(regression, TABLE, given=["dose"], lags=lags)
    used = result.summary().attrs["lags"]
    assert used == lags or (lags == "auto" and 20 < used < 80)
    theirs = OLS.fit(cov_type="HAC", cov_kwds={"maxlags": used})
    np.testing.assert_allclose(result.covariance().to_numpy()[:2, :2], theirs.cov_params(), 2e-3)


def test_few_clusters_are_warned_of_and_cannot_test_many_constraints():
    with pytest.warns(sml.FitWarning, match="only 3 clusters"):
        result = fit(regression, TABLE, given=["dose"], clusters=GROUP % 3)
    with pytest.warns(sml.FitWarning, match="only 3 clusters|too few for 3 constraints"):
        found = result.test(lambda p: jnp.append(p["b"], p["scale"] - 1))
    assert np.isnan(found.p_value) and "too few" in found.note


def test_dependent_rows_are_found_without_either_argument():
    result = fit(regression, TABLE, given=["dose"])
    with pytest.warns(sml.FitWarning, match="lags=.*clusters="):
        result.summary()
    assert "dependent rows" in result.diagnose() and "dependent rows" in str(result)
    shuffled = fit(regression, TABLE.sample(frac=1, random_state=0), given=["dose"])
    np.testing.assert_allclose(shuffled.standard_errors["b"], OLS.fit().HC0_se, rtol=5e-3)


def test_the_finding_is_rare_under_heavy_tails_and_sees_weak_likeness_in_large_groups():
    rng = np.random.default_rng(1)
    alarms = sum(bool(serial_findings(rng.standard_t(1.5, (300, 8)) ** 2)) for _ in range(400))
    assert alarms <= 3
    assert serial_findings(
        rng.normal(size=(5000, 1)) + 0.25 * rng.normal(size=(50, 1)).repeat(100, 0)
    )


def test_automatic_lags_see_a_season():
    """x[t] = 0.8 x[t - 12] + e[t], so the mean's error is 5 / √n."""
    noise = np.random.default_rng(1).normal(size=(2, 6000))
    table = np.c_[lfilter([1], [1, *np.zeros(11), -0.8], noise[0]), noise[1]]
    errors = fit(regression, table, given=[1], lags="auto").standard_errors["b"]
    assert errors[0] == pytest.approx(5 / np.sqrt(6000), rel=0.4)


@pytest.mark.parametrize("clusters", [GROUP, None], ids=["cluster", "row"])
def test_an_effect_that_rests_on_one_block_has_no_error(clusters):
    treated = np.arange(400) == 7 if clusters is None else GROUP == 3
    y = np.random.default_rng(1).normal(size=400)
    result = fit(regression, np.c_[y, treated], given=[1], clusters=clusters)
    with pytest.warns(sml.FitWarning, match=r"No standard errors for b\[1\].*single cluster"):
        table = result.summary()
    assert table.note.tolist() == ["", "one cluster or row", ""]
    assert table.standard_error.isna().tolist() == [False, True, False]
