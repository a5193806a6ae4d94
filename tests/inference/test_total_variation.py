"""Total variation against known distances."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sm_latent import DataError, ModelError, total_variation
from sm_latent.inference.total_variation import total_variation_report
from tests.sampling import examples


@pytest.mark.parametrize("law", [stats.norm, stats.cauchy])
def test_a_shift_whatever_the_tails_and_sizes(law):
    a, b = law.rvs(size=40_000, random_state=0), law.rvs(1, size=10_000, random_state=1)
    assert total_variation(a, b) == pytest.approx(2 * law.cdf(0.5) - 1, abs=0.025)
    assert total_variation(1e9 * b, 1e9 * a) == pytest.approx(total_variation(a, b))


def test_the_ends_of_the_range():
    a = np.random.default_rng(0).random((501, 2))
    assert total_variation(a, a[::-1]) == 0
    assert total_variation(a, a[:77] + 5) == pytest.approx(1)


@pytest.mark.parametrize("sign", [1, -1])
def test_ties(sign):
    a, b = np.arange(100) < 90, np.arange(200) < 196
    assert total_variation(sign * a, sign * b) == pytest.approx(0.08)


def test_given_edges_and_both_kinds():
    a, b = [0.5, 0.5, 1.5, 1.5], [0.5, 2.5, 2.5, 9.0]
    assert total_variation(a, b, bins=[1, 2, 3]) == pytest.approx(0.75)
    assert total_variation(a, b, bins=[1, 2, 3], kind="sup") == pytest.approx(0.5)


def test_frames_are_matched_by_name():
    a = pd.DataFrame(np.random.default_rng(0).normal([0, 9], size=(300, 2)), columns=["p", "q"])
    assert total_variation(a, a[["q", "p"]]) == 0
    for pair in ((a, a[["p"]]), (a[["p"]], a)):
        with pytest.raises(DataError, match="'q'"):
            total_variation(*pair)


def test_projections_find_a_dependence_among_many_columns():
    a, b, c = np.random.default_rng(0).normal(size=(3, 5000, 12))
    c[:, 7] = c[:, 2]
    assert total_variation(a, b) < 0.15 < 0.8 < total_variation(a, c)


def test_refusals():
    a = np.zeros((5, 3))
    with pytest.raises(ModelError, match="limit is 16,777,216"):
        total_variation(a, a, bins=10_000)
    with pytest.raises(ModelError, match="kind"):
        total_variation(a, a, kind="l2")
    with pytest.raises(DataError, match="width"):
        total_variation(a, a[:, :2])
    with pytest.raises(DataError, match="Row 0, column 0"):
        total_variation(a, a * np.nan)


def test_report_is_at_its_floor_only_for_the_true_model():
    x = examples.simulate_on_supports(2000, 0)
    density = examples.on_supports(examples.SHAPES, x)
    other_turn = x - [0, 0, 2 * np.pi] * (x > np.pi)
    report = total_variation_report(density, other_turn)
    assert report.l1 == pytest.approx(total_variation_report(density, x).l1)
    assert not report.above_floor
    assert 0 < report.sup_floor < report.l1_floor

    x[::2, 0], x[:, 2] = np.nan, (x[:, 2] + 1) % (2 * np.pi)
    report = total_variation_report(density, x)
    assert report.above_floor
    assert "x[2]" in report.worst
    assert "floor" in str(report)
