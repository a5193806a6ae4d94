"""How a table is split into x and c, and in what form each front end gets c."""

import io
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sm_latent as sml
from sm_latent._numbers import as_float
from sm_latent.data import read_covariates, read_table
from sm_latent.frontends import bind

FRAME = pd.DataFrame(
    {
        "income": [60_000, 20_000, 75_000, 31_000],
        "y": [0.5, -1.0, 2.0, 0.0],
        "town": ["Ulm", "Aue", "Ulm", "Hof"],
        "dose": pd.Categorical(["high", "low", "low", "high"], ["low", "mid", "high"]),
        "ill": [True, False, False, True],
        "ward": [2, 0, 1, 1],
    }
)
GIVEN = ["income", "town", "dose", "ill", "ward"]
CODES = np.c_[FRAME.income, [2, 0, 2, 1], [2, 0, 0, 2], [1, 0, 0, 1], FRAME.ward]
LAYOUT = read_table(FRAME, given=GIVEN).for_fitting().layout


def in_polars(frame):
    return pl.from_pandas(frame).cast({"dose": pl.Enum(["low", "mid", "high"])})


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        in_polars,
        lambda frame: in_polars(frame).cast({"town": pl.Categorical}),
        lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    ],
)
def test_levels_become_codes_and_labels_are_kept_in_any_library(convert):
    first, later = read_table(convert(FRAME), given=GIVEN), FRAME.iloc[2:, ::-1]
    assert (first.layout.shape, first.layout.labels) == ((), ("y",))
    np.testing.assert_array_equal(first.covariates(), CODES)
    table = read_table(convert(later), first.layout)
    np.testing.assert_array_equal(table.covariates(), CODES[2:])
    np.testing.assert_array_equal(table.rows(), [[2.0], [0.0]])


def test_later_tables_are_coded_by_the_levels_of_the_first():
    reordered = FRAME.assign(dose=FRAME.dose.cat.reorder_categories(["high", "mid", "low"]))
    for later in reordered, FRAME.astype(object), FRAME.to_numpy(), FRAME.to_numpy().tolist():
        np.testing.assert_array_equal(read_table(later, LAYOUT).covariates(), CODES)
    np.testing.assert_array_equal(read_covariates(FRAME[GIVEN[::-1]], LAYOUT).covariates(), CODES)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (FRAME.assign(town="Kiel"), "Row 0, column 'town' holds 'Kiel'.*not seen"),
        (FRAME.assign(dose="mid"), "'dose' holds 'mid'.*not seen"),
        (FRAME.assign(town=["Ulm", None, "Ulm", "Hof"]), "Row 1, covariate 'town'.*missing"),
        (FRAME.assign(income=[1, 2, np.nan, 3]), "Row 2, covariate 'income'.*missing"),
        (FRAME.assign(income=np.inf), "covariate 'income' holds inf"),
        (FRAME.assign(income="much"), "'income' holds 'much'"),
        (FRAME.drop(columns="ill"), r"lack the columns \['ill'\]"),
        (FRAME.y.to_numpy(), "wrong width.*covariates among them"),
    ],
)
def test_bad_covariates_are_named(later, message):
    with pytest.raises(sml.DataError, match=message):
        read_table(later, LAYOUT, missing=True)


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        (FRAME, ["incom"], "'incom', which is not a column"),
        (FRAME.assign(day=pd.Timestamp("2020")), ["day"], "'day' holds datetime.*Convert"),
        (FRAME, [0], "0, which is not a column"),
        (CODES, ["income"], "go by their positions, here 0 to 4"),
        (FRAME, list(FRAME), "No column is left"),
        (FRAME, ["income"], "'town' holds 'Ulm'.*given="),
        (
            pd.DataFrame(
                {"y": range(20), "c": ["?", *"123456789", *(f"{i}.5" for i in range(10))]}
            ),
            ["c"],
            r"'\?'.*looks like numbers",
        ),
        (pd.read_csv(io.StringIO("a;b\n1;2\n3;4")), None, "sep=';'"),
        (pd.read_csv(io.StringIO("a\tb\n1\t2\n3\t4")), None, r"sep='\\t'"),
        (pl.DataFrame({"a": [1.0]}).lazy(), None, "Collect"),
    ],
)
def test_tables_that_cannot_be_split_are_refused(data, given, message):
    with pytest.raises(sml.DataError, match=message):
        read_table(data, given=given)


def test_a_column_that_is_set_aside_may_be_absent_later():
    array = np.arange(12.0).reshape(3, 4)
    layout = read_table(array, given=[-1], clusters=1).layout
    for later in array, array[:, [0, 2, 3]]:
        table = read_table(later, layout)
        np.testing.assert_array_equal(np.c_[table.rows(), table.covariates()], array[:, [0, 2, 3]])
    assert layout.each({2: "log"}, None, "transform") == [None, "log"]


def test_a_memory_mapped_table_is_not_copied(tmp_path):
    table = np.lib.format.open_memmap(tmp_path / "t.npy", "w+", np.float64, (3_000_000, 8))
    table[::1000] = np.arange(8) + 1
    tracemalloc.start()
    sample = read_table(table, given=[0, 2, 4, 6]).for_fitting().sample()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 4
    np.testing.assert_array_equal(sample.covariates() > 0, sample.rows() > 0)


def mean(a, income, town, ward):
    return a[town] - a[ward] + income**2 / 1e9  # The square would overflow as an integer.


def by_keyword(income, town, ward, y=None):
    numpyro.factor("y", y * mean(numpyro.param("a", np.arange(3.0)), income, town, ward))


def over_a_plate(income, town, ward, y=None):
    with numpyro.plate("rows", len(income)):
        by_keyword(income, town, ward, y)


def by_position(y, c):
    by_keyword(c[0], c[1].astype(int), c[2].astype(int), y)


NAMES = ["income", "town", "ward"]
KEYWORDS, START = dict(zip(NAMES, NAMES, strict=True)), {"a": np.arange(3.0)}


def bound_to(model, given, frame=FRAME):
    return bind(model, read_table(frame[["y", *NAMES]], given=given).sample())


@pytest.mark.parametrize(
    ("model", "given"),
    [
        (by_keyword, KEYWORDS),
        (over_a_plate, KEYWORDS),
        (sml.Model.from_numpyro(over_a_plate, plate="rows"), KEYWORDS),
        (by_position, NAMES),
        (sml.Model.from_log_joint(lambda p, x, z, **c: x * mean(p["a"], **c), START), KEYWORDS),
        (
            sml.Model.from_statistics(
                lambda x, z, c: x * mean(jnp.arange(3.0), c[0], *c[1:].astype(int)), [1.0]
            ),
            NAMES,
        ),
    ],
)
def test_each_front_end_gets_the_covariates(model, given):
    bound, none = bound_to(model, given), as_float(np.zeros(0))
    joint, params = bound.joint(), as_float(bound.description.params)
    found = jax.vmap(lambda x, c: joint.given(c)(params, x, none, none))(*bound.rows(bound.sample))
    expected = FRAME.y * mean(START["a"], FRAME.income, CODES[:, 1], FRAME.ward)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(RuntimeError, match="given"):
        joint(params, as_float(np.ones(1)), none, none)
    with pytest.raises(sml.DataError, match=r"row 3, the covariate 'ward' = 3.* beyond the end"):
        bound.read(FRAME.assign(ward=range(4)))


def test_a_column_left_in_the_table_is_not_modelled_by_accident():
    def model(ill, y=None):
        numpyro.sample("obs", dist.Normal(numpyro.param("b", 0.0) * ill), obs=y)

    with pytest.raises(sml.DataError, match=r"meant for column 'y'.*'ward'"):
        bind(model, read_table(FRAME[["ill", "y", "ward"]], given={"ill": "ill"}).sample())


def test_only_a_covariate_that_indexes_becomes_an_integer():
    arguments = bound_to(by_keyword, KEYWORDS).description.covariates.arguments
    assert {one.name: one.integer for one in arguments} == {
        "income": False,
        "town": True,
        "ward": True,
    }


def test_an_index_must_be_whole():
    with pytest.raises(sml.DataError, match=r"'ward' holds 0\.5.*whole number"):
        bound_to(by_keyword, KEYWORDS).read(FRAME.assign(ward=0.5))


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (sml.families.GaussianBernoulliRBM(2), NAMES, "no place for covariates"),
        (by_keyword, NAMES, "make `given` a dict"),
        (by_position, KEYWORDS, "by keyword"),
        (lambda y, c: by_keyword(c[0] / 2, c[1] / 2, 0, y), NAMES, r"astype\(int\)"),
        (by_position, FRAME[NAMES], "not their values"),
        (by_position, set(NAMES), "order is fixed"),
    ],
)
def test_a_model_that_cannot_take_the_covariates_is_refused(model, given, message):
    with pytest.raises(sml.ModelError, match=message):
        bound_to(model, given)
