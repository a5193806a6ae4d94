"""Polars and Arrow tables, and the labels that files and ArviZ must hold."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sm_latent as sml
from sm_latent.data import read_table
from tests.example_models import fit, gaussian

TABLE = pd.DataFrame(np.random.default_rng(0).normal([0, 5], 1, (500, 2)), columns=["a", "b"])


@pytest.fixture(scope="module")
def fitted():
    days = pd.date_range("2024-03-01", periods=500, tz="Europe/Paris")
    return fit(gaussian, TABLE.set_axis(days))


@pytest.mark.parametrize(
    "table", [pa.Table.from_pandas(TABLE.iloc[[0, 1, 5]]), pl.DataFrame({"": [0, 1], "a": [1, 2]})]
)
def test_a_saved_index_is_refused(table):
    with pytest.raises(sml.DataError, match="saved index"):
        read_table(table)


def test_a_batch_of_records_is_matched_by_name(fitted):
    swapped = pa.RecordBatch.from_pandas(TABLE[["b", "a"]][:2], preserve_index=False)
    np.testing.assert_array_equal(fitted.log_prob(swapped), fitted.log_prob(TABLE[:2]))


def test_an_arrow_dictionary_in_pandas_is_a_categorical():
    levels = pa.array(["west", "east", "west"]).dictionary_encode()
    frame = TABLE[:3].assign(ward=pd.arrays.ArrowExtensionArray(levels))
    table = read_table(frame, given=["ward"])
    assert table.layout.given.columns[0].levels == ("west", "east")
    np.testing.assert_array_equal(table.covariates().ravel(), [0, 1, 0])


def test_impute_changes_only_the_holes(fitted):
    others = {"id": [2**60 + 1, None], "day": [datetime.date(2020, 1, 1)] * 2}
    table = pl.DataFrame({"a": pl.Series([None, 2], dtype=pl.Float32), "b": [1, 0], **others})
    after = fitted.impute(table, draws=2).mean
    assert after.schema == table.schema
    assert after.drop("a").equals(table.drop("a"))
    assert after["a"].to_list() == pytest.approx([TABLE.a.mean(), 2], abs=0.01)


def test_times_with_a_zone_can_be_written(fitted, tmp_path):
    data = fitted.to_arviz()
    data.to_netcdf(tmp_path / "fit.nc")
    assert data.observed_data.row[0] == np.datetime64("2024-02-29T23:00")
