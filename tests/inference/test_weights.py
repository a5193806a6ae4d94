"""Sampling weights and frequencies, against statsmodels, closed forms and the expanded table."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as api
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent.data import table

RNG = np.random.default_rng(0)
X = RNG.normal(size=300)
ROWS = pd.DataFrame({"x": X, "y": 1 + 2 * X + np.exp(X / 2) * RNG.normal(size=300)})
WEIGHTS, COUNTS, SCHOOLS = RNG.lognormal(size=300), RNG.integers(6, size=300), np.arange(300) % 25
GAMMA = sml.Model.from_log_joint(
    lambda p, x, _: p["power"] * jnp.log(x) - p["rate"] * x,
    {"power": 1.0, "rate": 1.0},
    support=constraints.positive,
)


def line(y, x):
    b, noise = (
        numpyro.param("b", np.zeros(2)),
        numpyro.param("noise", 1.0, constraint=constraints.positive),
    )
    numpyro.sample("y", dist.Normal(b[0] + b[1] * x, noise), obs=y)


def fit(rows, model=line, **options):
    return sml.fit(model, rows, progress=False, **{"given": {"x": "x"}} | options)


def assert_same(found, expected, share=2e-3):
    found, expected = found.summary(), expected.summary()
    assert ((found.estimate - expected.estimate).abs() < share * 5 * expected.standard_error).all()
    np.testing.assert_allclose(found.standard_error, expected.standard_error, share)


@pytest.mark.parametrize("objective", [None, sml.Implicit()])
@pytest.mark.parametrize("clusters", [None, SCHOOLS])
def test_sampling_weights_give_weighted_least_squares(objective, clusters):
    result = fit(ROWS.assign(w=1e6 * WEIGHTS), weights="w", clusters=clusters, objective=objective)
    blocks = np.arange(300) if clusters is None else clusters
    expected = api.WLS(ROWS.y, api.add_constant(X), WEIGHTS).fit(
        cov_type="cluster", cov_kwds={"groups": blocks, "use_correction": False}
    )
    count = len(set(blocks))
    np.testing.assert_allclose(result.params["b"], expected.params, atol=1e-3)
    errors = expected.bse * np.sqrt(count / (count - 1))
    np.testing.assert_allclose(result.standard_errors["b"], errors, 1e-3)


@pytest.mark.parametrize("clusters", [None, "school"])
def test_frequencies_give_what_the_expanded_table_does(clusters):
    rows = ROWS.assign(school=SCHOOLS) if clusters else ROWS
    result = fit(rows.assign(n=COUNTS), frequencies="n", clusters=clusters)
    expanded = rows.loc[rows.index.repeat(COUNTS)].sample(frac=1, random_state=0)
    assert_same(result, fit(expanded, clusters=clusters))
    assert f"{COUNTS.sum():,}" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [sml.Implicit(), sml.Likelihood()])
def test_without_a_normaliser(objective):
    """The weight near the boundary follows a median, and that must be the expanded table's."""
    x = np.random.default_rng(1).gamma(3, size=300)
    counts, options = 1 + 5 * (x > 3), {"model": GAMMA, "given": None, "objective": objective}
    expected = fit(np.random.default_rng(0).permutation(x.repeat(counts)), **options)
    assert_same(fit(x, frequencies=counts, **options), expected)
    for name, value in fit(x, weights=counts / 7, **options).params.items():
        assert value == pytest.approx(expected.params[name], 2e-3)


@pytest.mark.slow
def test_a_contingency_table_of_a_billion_rows(tmp_path):
    def logistic(y, x):
        b = numpyro.param("b", np.zeros(2))
        numpyro.sample("y", dist.Bernoulli(logits=b[0] + b[1] * x), obs=y)

    counts = np.array([9 * 10**8, 5000, 10**8, 40])
    result = fit(pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1]}), logistic, frequencies=counts)
    result.save(tmp_path / "fit.nc")
    odds, error = np.log(counts) @ [1, -1, -1, 1], np.sqrt((1 / counts).sum())
    for one in (result, sml.load(tmp_path / "fit.nc", logistic)):
        assert one.converged
        assert one.params["b"][1] == pytest.approx(odds, abs=0.01 * error)
        assert one.standard_errors["b"][1] == pytest.approx(error, 1e-3)


@pytest.mark.slow
def test_chains_average_away_their_noise_for_the_expanded_table():
    def noisy(y, x):
        e = numpyro.sample("e", dist.Normal().expand([2]).to_event(1)).sum()
        b = numpyro.param("b", np.zeros(2))
        numpyro.sample("y", dist.Normal(b[0] + b[1] * x + e / 2, 1), obs=y)

    counts = 10 * COUNTS
    result = fit(ROWS, noisy, frequencies=counts)
    expected = api.OLS(ROWS.y.repeat(counts), api.add_constant(X.repeat(counts))).fit(
        cov_type="HC0"
    )
    assert result.converged
    assert (np.abs(result.params["b"] - expected.params) < 0.4 * expected.bse).all()
    np.testing.assert_allclose(result.standard_errors["b"], expected.bse, 0.1)


def surveyed(count, seed):
    """A population that follows `line`. Rows with a high x or y are kept five times as often."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    y = 1 + 2 * x + rng.normal(size=count)
    chances = np.where((y > 1.5 + 2 * x) | (x > 1), 1, 0.2)
    return pd.DataFrame({"x": x, "y": y, "w": 1 / chances})[rng.random(count) < chances]


@pytest.mark.slow
def test_draws_and_checks_are_of_the_population():
    rows, new = surveyed(4000, 0), surveyed(3000, 1)
    result, ignorant = fit(rows, weights="w", held_out=new), fit(rows.drop(columns="w"))
    assert result.sample(4000).mean() == pytest.approx(1, abs=0.2)
    assert result.diagnose().ok
    assert sml.goodness_of_fit(result, new).p_value > 0.01
    with pytest.warns(sml.FitWarning, match="The fit had weights, and these rows have none"):
        assert result.total_variation(new.drop(columns="w")).above_floor
    found = sml.compare({"ignorant": ignorant, "weighted": result}, new)
    gaps = ignorant.log_prob(new) - result.log_prob(new)
    mean = np.average(gaps, weights=new.w)
    assert found.log_likelihood_diff["ignorant"] == pytest.approx(mean)
    error = np.linalg.norm(new.w * (gaps - mean)) / new.w.sum()
    assert found.log_likelihood_diff_se["ignorant"] == pytest.approx(error, 1e-3)


def test_a_long_table_and_a_saved_one_keep_their_weights(tmp_path, monkeypatch):
    expected = fit(ROWS, weights=WEIGHTS)
    expected.save(tmp_path / "fit.nc")
    assert_same(sml.load(tmp_path / "fit.nc", line), expected)
    monkeypatch.setattr(table, "_SAMPLE_ROWS", 100)
    assert_same(fit(ROWS, weights=WEIGHTS), expected)


def test_a_zero_drops_its_row_whatever_that_holds():
    rows = ROWS.assign(y=ROWS.y.mask(COUNTS == 0))
    assert_same(fit(rows, weights=1.0 * (COUNTS > 0)), fit(ROWS[COUNTS > 0]))


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("weights", -1),
        ("weights", np.nan),
        ("weights", np.inf),
        ("frequencies", -1),
        ("frequencies", np.nan),
        ("frequencies", 0.5),
    ],
)
def test_a_bad_value_is_named_by_its_row(argument, value):
    rows = ROWS.assign(w=np.where(ROWS.index == 17, value, 1)).set_axis(ROWS.index + 1000)
    with pytest.raises(sml.DataError, match=f"In row 1017, `{argument}`"):
        fit(rows, **{argument: "w"})
