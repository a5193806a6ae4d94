"""Rows and requests that the supports cannot take, and fits that must not pass in silence."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints

import sm_latent as sml
from tests.supports import laws

RNG = np.random.default_rng(0)
SHARES = RNG.dirichlet([2, 3, 4], 200)
ZEROS = np.vstack([SHARES[:5], [0.4, 0, 0.6], SHARES[6:]])
DIRECTIONS = laws.fisher_law(np.array([1.0, -2, 3])).rvs(200, random_state=0)
ITEMS = laws.ising_rows(laws.ising_params(4), 200, RNG)


def fit(*arguments, **options):
    return sml.fit(*arguments, progress=False, **options)


def with_cell(rows, value):
    table = pd.DataFrame(rows.copy(), columns=list("abcd")[: rows.shape[1]])
    table.loc[7, "b"] = value
    return table


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (laws.dirichlet(3), 100 * SHARES, "sum to 100,.*percentages.*divide each row"),
        (laws.dirichlet(3), np.round(40 * SHARES), "counts, divide each row by its total"),
        (laws.dirichlet(3), 0.8 * SHARES, "Add a column for the remainder"),
        (laws.dirichlet(3), with_cell(SHARES, -0.1), "Row 7, column 'b'.*cannot be negative"),
        (laws.dirichlet(3), with_cell(SHARES, np.nan), "Row 7.*missing only all together"),
        (laws.dirichlet(3), ZEROS, "Row 5, column 1.*no finite density.*margin"),
        (laws.fisher(3), 2 * DIRECTIONS, "length 2.*Divide each by its length"),
        (laws.ising(4), with_cell(ITEMS, 0.5), "Row 7, column 'b' holds 0.5.*whole numbers"),
        (laws.ising(4), with_cell(ITEMS, 2), "Row 7, column 'b' holds 2, outside.*0 to 1"),
        (laws.ising(4), 2 * ITEMS - 1, "holds -1.*Recode"),
    ],
)
def test_rows_off_the_support(model, rows, message):
    with pytest.raises(sml.DataError, match=message):
        fit(model, rows, missing="marginalize")


def test_rows_that_are_off_by_rounding_are_put_on_the_support():
    rounded, params = DIRECTIONS.round(2), {"eta": np.ones(3)}
    exact = rounded / np.linalg.norm(rounded, axis=1, keepdims=True)
    first, second = (sml.value_and_grad(laws.fisher(3), params, x)[0] for x in (rounded, exact))
    assert first == pytest.approx(second, rel=1e-5)


def test_zeros_get_no_likelihood_where_the_model_has_no_density():
    density = sml.Density(laws.dirichlet(3), {"alpha": np.array([2, 0.5, 4])}, like=SHARES)
    with pytest.raises(sml.DataError, match=r"Row 5, column 1.*no finite density"):
        density.log_prob(ZEROS)


@pytest.mark.slow
def test_zeros_under_a_finite_density_say_what_is_estimated():
    model = sml.Model.from_statistics(lambda x, z: x[:2], np.zeros(2), support=constraints.simplex)
    with pytest.warns(sml.FitWarning, match="1 of 200 rows have a share of exactly 0"):
        with_zero = fit(model, ZEROS)
    nearly = fit(model, np.maximum(ZEROS, 1e-9))
    np.testing.assert_allclose(with_zero.params["theta"], nearly.params["theta"], rtol=1e-4)


BY_CHAINS = {"objective": sml.Implicit(), "posterior": sml.HMC()}


@pytest.mark.parametrize(
    ("model", "rows", "options", "message"),
    [
        (laws.ising(4), ITEMS, {"objective": sml.Denoising(0.1)}, "discrete.*Use Implicit"),
        (laws.ising(4), ITEMS, {"objective": sml.ParzenImplicit(0.1)}, "discrete.*Use Implicit"),
        (laws.fisher(3), DIRECTIONS, {"objective": sml.Explicit(jnp.sin)}, "sphere.*Use Implicit"),
        (laws.dirichlet(3), SHARES, {"objective": sml.Denoising(0.1)}, "simplex.*Use Implicit"),
        (laws.item_model(4), ITEMS, BY_CHAINS, "objective=Likelihood"),
        (laws.ising(4), ITEMS, {"objective": sml.Implicit(margin=0.1)}, "no column has one"),
        (laws.dirichlet(3), SHARES, {"objective": sml.Implicit(margin=0.4)}, "Make it smaller"),
        (laws.ising(4), ITEMS, {"transform": "standardize"}, "cannot apply to a discrete"),
        (laws.dirichlet(3), SHARES, {"transform": "log"}, "cannot apply to a simplex"),
    ],
)
def test_options_that_have_no_meaning(model, rows, options, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(model, rows, **options)


@pytest.mark.parametrize(
    ("support", "message"),
    [
        ({0: constraints.simplex}, "needs two columns or more"),
        ({(0, 1): constraints.simplex, (1, 2): constraints.sphere}, "twice"),
        (constraints.multinomial(3), "must be a NumPyro constraint that is"),
    ],
)
def test_supports_that_cannot_be(support, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(sml.Model.from_statistics(lambda x, z: x, np.zeros(3), support=support), SHARES)


def test_discrete_rows_have_no_score_and_no_comparison_with_continuous_ones():
    items = sml.Density(laws.ising(4), laws.ising_params(4), like=ITEMS)
    with pytest.raises(sml.ModelError, match="every column is discrete"):
        items.score(ITEMS)
    normal = sml.Model.from_log_joint(lambda p, x, z: -p["a"] * x @ x, {"a": 1.0})
    with pytest.raises(sml.ModelError, match="different kinds of support"):
        sml.compare({"items": items, "normal": sml.Density(normal, {"a": 1.0}, like=ITEMS)}, ITEMS)


def test_counts_under_a_continuous_model_are_pointed_to_the_discrete_supports():
    def model(x):
        numpyro.sample("x", dist.Normal(numpyro.param("mean", 0.0), 1.7), obs=x)

    diagnosis = fit(model, np.random.default_rng(0).poisson(3, 500)).diagnose()
    assert "ties" in diagnosis
    assert "nonnegative_integer" in str(diagnosis)


@pytest.mark.parametrize(
    "objective", [None, pytest.param(sml.Likelihood(), marks=pytest.mark.slow)]
)
def test_an_empty_cell_has_no_finite_estimate_and_one_row_in_it_gives_one(objective):
    rows = ITEMS.copy()
    rows[:, 1] *= rows[:, 0]
    with pytest.warns(
        sml.FitWarning, match=r"no finite optimum: 'coupling\[0\]', 'field\[1\]' can"
    ):
        assert not fit(laws.ising(4), rows, objective=objective).converged
    rows[0, :2] = 0, 1
    assert fit(laws.ising(4), rows, objective=objective).converged
