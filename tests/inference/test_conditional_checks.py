"""Comparisons, tests of fit and the diagnosis of models with covariates."""

import numpy as np
import pytest
from scipy import stats

import sm_latent as sml
from sm_latent.inference.total_variation import total_variation_report
from tests.example_models import fit
from tests.sampling import examples

ROWS = examples.simulate_regression(400, seed=1)
# The same values of y, which only a conditional check can tell from the true ones.
SHUFFLED = ROWS.assign(y=np.random.default_rng(0).permutation(ROWS.y))


def test_the_stein_test_has_its_level_and_sees_the_covariates():
    true, sets = examples.regression(), (examples.simulate_regression(64, n) for n in range(60))
    p_values = [sml.goodness_of_fit(true, one, seed).p_value for seed, one in enumerate(sets)]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-4
    assert sml.goodness_of_fit(true, SHUFFLED).p_value < 0.01
    assert sml.goodness_of_fit(examples.regression(b=1.5), ROWS).p_value < 0.01


def test_total_variation_sees_the_covariates():
    assert not total_variation_report(examples.regression(), ROWS).above_floor
    assert total_variation_report(examples.regression(), SHUFFLED).above_floor


def test_a_conditional_model_is_compared_with_one_that_ignores_the_covariates():
    mean, spread = ROWS.y.mean(), ROWS.y.std()
    blind = examples.observed(lambda p, x: -(((x - mean) / p["s"]) ** 2) / 2, {"s": spread}, ROWS.y)
    table = sml.compare({"blind": blind, "true": examples.regression()}, ROWS)
    law, other = examples.regression_law(ROWS), table.loc["blind"]
    gaps = stats.norm.logpdf(ROWS.y, mean, spread) - law.logpdf(ROWS.y)
    assert other.log_likelihood_diff == pytest.approx(gaps.mean(), abs=1e-3)
    assert other.log_likelihood_diff_se == pytest.approx(stats.sem(gaps), rel=0.01)
    objective = ROWS.y.var(ddof=0) * ((ROWS.y - law.mean()) ** 2 / 2 - law.var()) / law.var() ** 2
    assert table.objective["true"] == pytest.approx(objective.mean(), rel=1e-3)
    assert other.total_variation_diff > 4 * other.total_variation_diff_se


def test_a_saved_fit_stays_conditional(tmp_path):
    result = fit(examples.regression_model, ROWS, given=examples.GIVEN)
    result.save(tmp_path / "fit.nc")
    loaded, later = sml.load(tmp_path / "fit.nc", examples.regression_model), ROWS[:9]
    np.testing.assert_array_equal(loaded.predict(later).draws, result.predict(later).draws)
    np.testing.assert_array_equal(loaded.log_prob(later), result.log_prob(later))
    np.testing.assert_array_equal(loaded.sample(9), result.sample(9))
    assert repr(loaded.diagnose()) == repr(result.diagnose())

    data = loaded.to_arviz()
    assert data.constant_data["group"].to_numpy().tolist() == ROWS.group.tolist()
    mean = data.posterior_predictive["x"].mean(("chain", "draw", "column"))
    assert np.corrcoef(mean, examples.regression_law(ROWS).mean())[0, 1] > 0.95
