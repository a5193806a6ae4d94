"""Comparisons and tests of fit on rows that depend on each other."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sm_latent as sml
from experiments.dependent_checks import MODEL, clustered, series
from sm_latent._numbers import precision
from sm_latent.inference.held_out import read_held_out
from sm_latent.inference.total_variation import CONDITIONAL_ROWS, draw_samples
from tests.example_models import fit
from tests.sampling import examples


@pytest.fixture(scope="module")
def normal():
    return sml.Density(MODEL, {"mean": 0.0}, like=[0.0])


def data_sets(simulate, count):
    return [simulate(np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("simulate", [clustered, series])
def test_the_stein_test_keeps_its_level_and_has_power(normal, simulate):
    sets = data_sets(simulate, 60)

    def rejected(sets):
        return sum(sml.goodness_of_fit(normal, x, **more).p_value <= 0.05 for x, more in sets)

    assert rejected(sets) <= stats.binom.ppf(0.999, 60, 0.05)
    assert rejected((x, {}) for x, _ in sets[:20]) > stats.binom.ppf(0.999, 20, 0.05)
    assert rejected((x + 0.8, more) for x, more in sets[:10]) >= 9


@pytest.mark.slow
@pytest.mark.parametrize("simulate", [clustered, series])
@precision()
def test_the_floor_is_the_true_models_mean_distance(normal, simulate):
    reports = [
        draw_samples(normal, read_held_out(normal, x, **more), 0).report(seed)
        for seed, (x, more) in enumerate(data_sets(simulate, 20))
    ]
    gaps = [report.l1 - report.l1_floor for report in reports]
    assert abs(np.mean(gaps)) < 4 * stats.sem(gaps)
    assert sum(report.above_floor for report in reports) <= 1
    naive = draw_samples(normal, read_held_out(normal, data_sets(simulate, 1)[0][0]), 0).report(0)
    assert np.mean([report.l1_floor for report in reports]) > 1.2 * naive.l1_floor


def test_copies_of_a_row_in_its_cluster_add_nothing_and_a_fit_remembers_the_column():
    rng = np.random.default_rng(0)
    once = pd.DataFrame({"day": range(150), "x": rng.normal(size=150)})
    copied = once.loc[rng.permutation(np.repeat(once.index, 9))]
    fits = {
        "shifted": sml.Density(MODEL, {"mean": 1.0}, like=once.x),
        "fitted": fit(MODEL, copied, clusters="day"),
    }
    first, second = (sml.compare(fits, rows).loc["shifted"] for rows in (once, copied))
    errors = ["log_likelihood_diff_se", "objective_diff_se"]
    np.testing.assert_allclose(second[errors], first[errors], rtol=1e-3)
    assert second.total_variation_diff_se > 0.6 * first.total_variation_diff_se
    assert sml.goodness_of_fit(fits["fitted"], copied).p_value > 0.05
    assert "in clusters of 'day'" in str(fits["fitted"])
    with pytest.warns(sml.FitWarning, match="taken as independent"):
        fits["fitted"].total_variation(copied.x)


def test_paired_errors_under_lags_are_newey_and_wests(normal):
    x, shifted = series(np.random.default_rng(0))[0], sml.Density(MODEL, {"mean": 2.0}, like=[0.0])
    gaps = 2 * (x - x.mean())
    weights = np.maximum(1 - np.abs(np.subtract.outer(*[np.arange(len(x))] * 2)) / 13, 0)
    table = sml.compare({"true": normal, "shifted": shifted}, x, lags=12)
    exact = np.sqrt(gaps @ weights @ gaps) / len(x)
    assert table.log_likelihood_diff_se["shifted"] == pytest.approx(exact, rel=1e-3)


def test_a_subset_of_a_long_table_keeps_whole_clusters():
    density, frame = examples.regression(), examples.simulate_regression(3 * CONDITIONAL_ROWS)
    labels = np.arange(len(frame)) % (len(frame) // 5)
    table = read_held_out(density, frame.assign(t=frame.t.round()), clusters=labels)
    kept = draw_samples(density, table, 0).table.row_labels
    assert len(kept) <= CONDITIONAL_ROWS
    assert set(np.bincount(labels[kept])) == {0, 5}


def test_too_few_blocks(normal):
    x = np.random.default_rng(0).normal(size=60)
    with pytest.raises(sml.DataError, match="one cluster"):
        sml.goodness_of_fit(normal, x, clusters=np.zeros(60))
    with pytest.warns(sml.FitWarning, match="only 2 clusters"):
        # Half of all signs are alike, so no misfit can give less.
        assert sml.goodness_of_fit(normal, x + 5, clusters=np.arange(60) % 2).p_value > 0.4
