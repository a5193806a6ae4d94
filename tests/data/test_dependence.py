"""Clusters and lags: reading them, and sums, subsets and bootstraps that respect them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.signal import lfilter

import sm_latent as sml
from sm_latent.data import RowDependence, dependence_like, read_table
from sm_latent.inference.held_out import read_held_out
from tests.example_models import fit, gaussian

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": RNG.normal(size=60), "day": list("abcdefghijkl") * 5})
FRAME["b"] = RNG.normal(size=60)
TIMES = np.array([0, 1, 2, 3, 5, 6, 20, 21, 22, 24, 25, 26])
GROUPS = np.array([7, 7, 3, 9, 3, 3, 7, 1, 1, 9, 4, 4])
BARTLETT = np.maximum(1 - np.abs(TIMES - TIMES[:, None]) / 4, 0)
KINDS = [
    (RowDependence(), np.eye(12), 12 / 11),
    (RowDependence(GROUPS), np.equal.outer(GROUPS, GROUPS), 5 / 4),
    (RowDependence(TIMES, 3), BARTLETT, 1),
]


@pytest.mark.parametrize(("dependence", "weights", "correction"), KINDS)
def test_sums_weigh_each_pair_of_rows(dependence, weights, correction):
    terms = np.random.default_rng(1).normal(size=(12, 3))
    centred, sums = terms - terms.mean(0), dependence.sums(terms)
    np.testing.assert_allclose(sums.T @ sums, correction * centred.T @ weights @ centred)
    assert dependence.variance(terms[:, 0]) == pytest.approx(sums[:, 0] @ sums[:, 0])


def test_automatic_lags_find_the_long_run_variance():
    noise = np.random.default_rng(3).normal(size=(20_000, 2))
    series, auto = lfilter([1], [1, -0.9], noise[:, 0]), RowDependence(np.arange(20_000), "auto")
    assert auto.settled(noise).lags < 20 < 200 < auto.settled(series).lags
    assert auto.variance(series) / 20_000 == pytest.approx(1 / 0.1**2, rel=0.5)


@pytest.mark.parametrize("seed", range(5))
def test_automatic_lags_do_not_jump_as_a_weak_lasting_dependence_grows(seed):
    noise, shocks = np.random.default_rng(seed).normal(size=(2, 400))
    drift, auto = lfilter([0.3], [1, -0.95], shocks), RowDependence(np.arange(400), "auto")

    def lags(shares):
        return [auto.settled(noise + share * drift).lags for share in shares]

    steps = np.diff(lags(shares := np.linspace(0, 1, 100)))
    steepest = steps.argmax()  # A jump would stay as large on a finer grid.
    assert steps.sum() > 10
    assert np.diff(lags(np.linspace(*shares[steepest : steepest + 2], 100))).max() == 1


def test_subsets_and_resamples_keep_whole_clusters_and_runs():
    labels = np.random.default_rng(4).integers(3000, size=60_000)
    rows = np.column_stack([np.arange(60_000), labels])
    sample = read_table(rows, clusters=1).sample()
    kept = labels[sample.rows()[:, 0].astype(int)]
    assert 49_900 < len(sample) <= 50_000 and np.isin(labels, kept).sum() == len(kept)
    assert sample.dependence.degrees_of_freedom(len(sample)) == len(set(kept)) - 1
    assert len(read_table(rows, clusters=labels % 12).sample()) == 60_000
    series = read_table(rows, lags=5).sample()
    assert len(series) == 50_000 and (np.diff(series.rows()[:, 0]) > 1).sum() < 10
    np.testing.assert_array_equal(series.dependence.keys, series.rows()[:, 0])

    counts = np.bincount(RowDependence(GROUPS).resample(RNG, 12), minlength=12)
    assert (pd.Series(counts).groupby(GROUPS).nunique() == 1).all()
    runs = RowDependence(TIMES, 3).resample(RNG, 12).reshape(3, 4)
    assert (np.diff(runs) % 12 == 1).all()


@pytest.mark.parametrize(
    ("data", "clusters"),
    [
        (FRAME, "day"),
        (FRAME, FRAME.day),
        (FRAME, FRAME.day[::-1]),
        (pl.from_pandas(FRAME), "day"),
        (FRAME.to_numpy(), 1),
        (FRAME[["a", "b"]], FRAME[["day"]]),
        (FRAME[["a", "b"]], list(FRAME.day)),
        (FRAME[["a", "b"]], pd.Categorical(FRAME.day)),
        (FRAME[["a", "b"]].to_numpy(), pd.to_datetime(np.arange(60) % 12, unit="D")),
    ],
)
def test_clusters_are_a_column_that_is_not_modelled_or_a_label_for_each_row(data, clusters):
    table = read_table(data, clusters=clusters)
    np.testing.assert_array_equal(table.rows(), FRAME[["a", "b"]])
    np.testing.assert_array_equal(pd.factorize(table.dependence.keys)[0], np.arange(60) % 12)
    again = read_table(data, table.layout, **dependence_like(data, table))
    assert again.dependence.clustered == (data.shape[1] == 3)
    np.testing.assert_array_equal(read_table(FRAME[["a", "b"]], table.layout).rows(), table.rows())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": "week"}, "'week', which is not a column"),
        ({"clusters": ["day", "a"]}, "each of the 60 rows.*ngroup"),
        ({"clusters": FRAME.day.where(FRAME.index != 7)}, "no label for row 7"),
        ({"clusters": np.zeros(60)}, "one cluster"),
        ({"clusters": np.arange(60), "lags": 2}, "not both"),
        ({"lags": 59}, "span all"),
        *(({"lags": bad}, '"auto" or a whole number') for bad in (-1, 2.5, True, "yes")),
    ],
)
def test_bad_clusters_and_lags_are_refused(options, message):
    with pytest.raises((sml.DataError, sml.ModelError), match=message):
        fit(gaussian, FRAME[["a", "b"]], **options)


@pytest.mark.parametrize("times", [pd.date_range, pd.period_range])
def test_lags_need_dated_rows_to_be_in_order(times):
    series = FRAME[["a", "b"]].set_axis(times("2020-01-01", periods=len(FRAME), freq="D"))
    for shuffled in (
        series.sample(frac=1, random_state=0),
        series.a.sample(frac=1, random_state=0),
    ):
        with pytest.raises(sml.DataError, match="out of order"):
            fit(gaussian, shuffled, lags=2)
    forwards, backwards = (fit(gaussian, rows, lags=2) for rows in (series, series[::-1]))
    np.testing.assert_allclose(backwards.covariance(), forwards.covariance(), atol=1e-5)


def test_too_few_blocks_are_a_finding():
    def names(*arguments):
        return [finding.name for finding in RowDependence(*arguments).findings()]

    assert names(np.arange(60) % 10) == names(np.arange(60), 11) == []
    assert names(np.arange(60) % 9) == names(np.arange(60).clip(0, 30)) == ["few clusters"]
    assert names(np.arange(60), 12) == ["many lags"]


def test_a_fit_keeps_its_clusters_and_finds_them_in_new_rows(tmp_path):
    fit(gaussian, FRAME, clusters="day", held_out=FRAME[:24]).save(tmp_path / "fit.nc")
    result = sml.load(tmp_path / "fit.nc", gaussian)
    np.testing.assert_allclose(result.params["mean"], FRAME[["a", "b"]].mean(), atol=1e-3)
    for table in (
        result._bound.sample,
        result._record.held_out,
        read_held_out(result, FRAME),
    ):
        assert table.dependence.degrees_of_freedom(len(table)) == 11
    with pytest.warns(sml.FitWarning, match="no cluster labels"):
        assert read_held_out(result, FRAME[["a", "b"]]).dependence.independent
