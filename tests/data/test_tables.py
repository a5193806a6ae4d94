"""Tables as users have them: the same fit as clean floats, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sm_latent as sml
from sm_latent.data import read_table
from tests.example_models import fit, gaussian, natural_gaussian

CLEAN = np.random.default_rng(0).normal(10, 4, (60, 2)).round()
FRAME = pd.DataFrame(CLEAN, columns=["$a/b", "β<"])


def theta(data, columns=2):
    return fit(natural_gaussian(columns), data).params["theta"]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.astype(int),
        CLEAN.astype(np.float32),
        CLEAN.astype(object),
        CLEAN.tolist(),
        read_only(CLEAN),
        np.asfortranarray(CLEAN),
        FRAME,
        FRAME.astype("Int64"),
        FRAME.astype("Float64"),
        FRAME.astype("category"),
        FRAME.set_axis([f"row {i % 7}" for i in range(60)]),
        FRAME.to_dict("list"),
    ],
)
def test_forms_of_one_table_give_one_fit(data):
    np.testing.assert_array_equal(theta(data), theta(CLEAN))


@pytest.mark.parametrize("data", [CLEAN[:, 0], FRAME["$a/b"], list(CLEAN[:, 0])])
def test_one_column_needs_no_second_axis(data):
    np.testing.assert_allclose(theta(data, 1), theta(CLEAN[:, :1], 1), rtol=1e-5)


def test_columns_are_matched_by_name():
    result = fit(natural_gaussian(2), FRAME)
    shuffled = FRAME.iloc[:, ::-1].assign(note="text")
    np.testing.assert_array_equal(result.score(shuffled), result.score(CLEAN))
    with pytest.raises(sml.DataError, match="β<"):
        result.score(FRAME[["$a/b"]])


def changed(row, column, value):
    frame = FRAME.astype(object)
    frame.iloc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (changed(3, 1, "1,5"), "'β<' holds '1,5' in row 3"),
        (FRAME.assign(day=pd.Timestamp("2020-02-03")), "'day' holds .*2020-02-03"),
        (changed(4, 1, np.nan), "Row 4, column 'β<'.*missing=\"marginalize\""),
        (changed(4, 0, pd.NA), "Row 4.*marginalize"),
        (changed(5, 1, -np.inf), "Row 5, column 'β<' holds -inf"),
        (CLEAN[:0], "no rows"),
        (CLEAN[:1], "one row"),
        (FRAME.assign(**{"β<": 3}), "'β<' is constant"),
        (np.c_[CLEAN, CLEAN[:, 0] ** 2], "width"),
        (FRAME.set_axis(["a", "a"], axis=1), "More than one column"),
        (pd.read_csv(io.StringIO(FRAME.to_csv())), "index_col=0"),
        ([[1.0, 2.0], [3.0]], "differ in length"),
        (CLEAN + 1j, "not a number"),
        (np.ma.masked_less(CLEAN, 5), r"masked array.*filled\(np.nan\)"),
        (FRAME.to_records(index=False), r"structured array.*DataFrame\(data\)"),
        (pa.table(FRAME.iloc[np.r_[:9, 20:60]]), "__index_level_0__.*saved index"),
        ("table.csv", "array or a DataFrame"),
    ],
)
def test_bad_tables_are_refused_by_cause(data, message):
    with pytest.raises(sml.DataError, match=message):
        fit(gaussian, data)


def test_standardising_takes_out_a_large_offset():
    result = fit(natural_gaussian(2), CLEAN + 1e8, transform="standardize")
    expected = (CLEAN.mean(0) - CLEAN) / CLEAN.var(0)
    np.testing.assert_allclose(result.score(CLEAN + 1e8), expected, atol=1e-5)


def test_a_fit_on_logs_answers_in_the_original_columns():
    x = np.exp(CLEAN / 10)
    result = fit(natural_gaussian(2), x, transform="log")
    logs = np.log(x)
    np.testing.assert_allclose(
        result.score(x), ((logs.mean(0) - logs) / logs.var(0) - 1) / x, atol=1e-4
    )
    with pytest.raises(sml.DataError, match=r"Row 0, column 0.*no logarithm"):
        fit(natural_gaussian(2), -x, transform="log")


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.permutations(range(5)))
def test_any_order_of_columns_reads_the_same(order):
    frame = pd.DataFrame(np.arange(15.0).reshape(3, 5), columns=list("abcde"))
    table = read_table(frame.iloc[:, list(order)], read_table(frame).layout)
    np.testing.assert_array_equal(table.rows(), frame)
