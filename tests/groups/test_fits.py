"""Groups with each objective, engine and option of `fit`, against closed forms."""

import subprocess
import sys
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import optimize, special

import sm_latent as sml
from sm_latent.data import groups, table
from sm_latent.solvers import trust_region
from tests.groups import mixed
from tests.groups.mixed import assert_agrees, fit

ROWS = mixed.table()
slow = pytest.mark.slow


@cache
def exact():
    return mixed.maximum_likelihood(ROWS)


def test_the_likelihood_and_a_saved_fit(tmp_path):
    result = fit(mixed.model, ROWS)
    assert_agrees(result, exact())
    assert "128 in groups of 'g'" in str(result)
    result.save(tmp_path / "fit.nc")
    loaded = sml.load(tmp_path / "fit.nc", mixed.model)
    pd.testing.assert_frame_equal(loaded.summary(), result.summary())
    pd.testing.assert_series_equal(loaded.log_prob(ROWS), result.log_prob(ROWS))


def test_a_penalty_is_added_to_the_mean_over_rows():
    expected = mixed.maximum_likelihood(ROWS, penalty=mixed.squared_slope)
    assert_agrees(fit(mixed.model, ROWS, penalty=mixed.squared_slope), expected, errors=None)


def test_weights_and_frequencies():
    rng = np.random.default_rng(0)
    counts = rng.integers(4, size=40)[pd.factorize(ROWS.g)[0]]
    copies = pd.concat([ROWS[counts > k].assign(g=lambda d, k=k: d.g + "'" * k) for k in range(3)])
    expected = mixed.maximum_likelihood(copies)
    assert_agrees(fit(mixed.model, ROWS, weights=7.5 * counts), expected, errors=None)
    counts = np.where(ROWS.groupby("g").y.transform("size") <= 3, rng.integers(1, 3, len(ROWS)), 1)
    expected = mixed.maximum_likelihood(ROWS.loc[ROWS.index.repeat(counts)])
    assert_agrees(fit(mixed.model, ROWS, frequencies=counts), expected)


def test_a_checkpoint_resumes(tmp_path):
    def stop(step, _):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.warns(sml.FitWarning, match="interrupted"):
        fit(mixed.model, ROWS, checkpoint=tmp_path / "run.nc", callback=stop)
    steps = []
    result = fit(
        mixed.model, ROWS, checkpoint=tmp_path / "run.nc", callback=lambda *a: steps.append(a[0])
    )
    assert steps[0] == 4
    assert result.params == fit(mixed.model, ROWS).params


@slow
def test_three_devices(tmp_path):
    script = (
        "import jax, sys; jax.config.update('jax_num_cpu_devices', 3); "
        "from tests.groups.mixed import *; fit(model, table(), devices=3).save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "fit.nc"], check=True, timeout=240)
    assert_agrees(sml.load(tmp_path / "fit.nc", mixed.model), exact())


@slow
def test_a_long_table_keeps_its_groups_when_it_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_SAMPLE_ROWS", 500)
    rows = mixed.table((1, 2, 3, 4, 6) * 80).assign(
        g=lambda d: np.repeat(np.arange(400), (1, 2, 3, 4, 6) * 80)[d.index]
    )
    result = fit(mixed.model, rows)
    absent = sorted(set(rows.g) - set(result._bound.sample.group_labels))[:5]
    result.save(tmp_path / "fit.nc")
    found = sml.load(tmp_path / "fit.nc", mixed.model).predict(
        pd.DataFrame({"g": absent, "x": 0.0})
    )
    p = result.params
    expected = [p["a"] + p["s"] * mixed.posterior_of_u(p, rows[rows.g == one])[0] for one in absent]
    np.testing.assert_allclose(found.mean[:, 0], expected, atol=0.1)


@slow
def test_missing_cells_and_several_widths_when_the_first_steps_take_some_groups(monkeypatch):
    monkeypatch.setattr(groups, "_SPARE_ROWS", 0)
    monkeypatch.setattr(trust_region, "first_rows", lambda _: 16)
    rows = mixed.table((2,) * 33 + (12,) * 7)
    rows.loc[rows.index[rows.g.duplicated()][::7], "y"] = np.nan
    assert_agrees(fit(mixed.model, rows, missing="marginalize"), mixed.maximum_likelihood(rows))


@slow
@pytest.mark.parametrize(
    ("options", "blur", "within", "errors"),
    [
        ({}, 0, 0.01, 0.01),
        ({"posterior": sml.HMC()}, 0, 0.4, 0.1),
        ({"objective": sml.Denoising(0.3)}, 0.3, 0.5, None),
        ({"objective": sml.Sliced(), "optimizer": optax.adam(0.05)}, 0, 0.5, None),
    ],
)
def test_score_matching_is_that_of_the_whole_group(options, blur, within, errors):
    result = fit(mixed.bare, ROWS, **options)
    assert not isinstance(result._record.objective, sml.Likelihood)
    assert_agrees(result, mixed.minimum(partial(mixed.hyvarinen, blur=blur), ROWS), within, errors)


@slow
def test_rows_with_latents_of_their_own():
    def two_levels(y, x, g):  # Its plate of groups is longer than the table.
        mean = mixed.centre(x, g, len(ROWS) + 9)
        with numpyro.plate("rows", len(y)):
            e = numpyro.sample("e", dist.Normal())
            numpyro.sample(
                "y",
                dist.Normal(mean + 0.6 * mixed.positive("noise") * e, 0.8 * numpyro.param("noise")),
                obs=y,
            )

    result = fit(two_levels, ROWS)
    assert_agrees(result, exact(), 0.4, 0.15)
    drawn = result.posterior(ROWS, draws=100)["posterior"]
    assert (drawn["u"].dims[2], drawn["e"].dims[2]) == ("group", "row")
    with pytest.raises(sml.ModelError, match="Quadrature is for one or two"):
        fit(two_levels, ROWS, posterior=sml.Quadrature())


@slow
def test_fewer_groups_than_parameters():
    rng = np.random.default_rng(0)
    g, X = np.repeat(np.arange(5), 60), rng.normal(size=(300, 8))
    y = 100 + X @ np.arange(8) + 3 * rng.normal(size=5)[g] + rng.normal(size=300)

    def wide(y, X, g):
        mean = numpyro.param("a", 0.0) + X @ numpyro.param("b", np.zeros(8))
        numpyro.sample(
            "y",
            dist.Normal(mean + mixed.positive("s") * mixed.effects(5)[g], mixed.positive("noise")),
            obs=y,
        )

    with pytest.warns(sml.FitWarning, match="only 5 clusters"):
        result = sml.fit(
            wide, np.c_[y, g, X], given={"g": 1, "X": range(2, 10)}, groups=1, progress=False
        )
    import statsmodels.api as api

    expected = api.MixedLM(y, api.add_constant(X), g).fit(
        reml=False, method="powell", xtol=1e-9, ftol=1e-14
    )
    assert result.converged
    np.testing.assert_allclose(
        np.r_[result.params["a"], result.params["b"]], expected.fe_params, atol=1e-3
    )
    assert result.params["s"] ** 2 == pytest.approx(expected.cov_re[0, 0], 0.01)


@slow
def test_a_normaliser_that_is_left_out_tilts_the_latent():
    rng = np.random.default_rng(0)
    rows = ROWS.assign(y=1 * (ROWS.y + rng.logistic(size=len(ROWS)) > 3))
    model = sml.Model.from_numpyro(
        lambda y, x, g: numpyro.factor("y", y * mixed.centre(x, g)), support=constraints.boolean
    )
    u, weights = special.roots_hermitenorm(80)
    members = pd.get_dummies(rows.g).to_numpy(float).T

    def loss(v):
        eta = v[0] + v[1] * rows.x.to_numpy()[:, None] + v[2] * u
        own, every = rows.y.to_numpy()[:, None] * eta, np.logaddexp(0, eta)
        return np.subtract(
            *(special.logsumexp(members @ a, 1, weights) for a in (every, own))
        ).sum()

    result, best = (
        fit(model, rows),
        optimize.minimize(loss, [0, 0, 1.0], bounds=[(None, None)] * 2 + [(0.01, 9)]),
    )
    assert result.converged
    np.testing.assert_allclose([*result.params.values()], best.x, atol=2e-3)
    assert result.log_prob(rows).sum() == pytest.approx(-best.fun, abs=1e-3)


@slow
def test_checks_and_comparisons_take_the_group_as_the_unit():
    new = mixed.table(seed=1).assign(g=lambda d: "new " + d.g)

    def pooled(y, x):
        mean = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
        numpyro.sample("y", dist.Normal(mean, mixed.positive("noise")), obs=y)

    result = fit(mixed.model, ROWS, held_out=new)
    plain = sml.fit(pooled, ROWS.drop(columns="g"), given={"x": "x"}, progress=False)
    found = sml.compare({"plain": plain, "mixed": result}, new)
    own, other = (
        new.groupby("g").apply(partial(mixed.log_likelihood, p))
        for p in (result.params, plain.params | {"s": 0.0})
    )
    assert list(found.index) == ["mixed", "plain"]
    np.testing.assert_allclose(found.log_likelihood, [own.mean(), other.mean()], 1e-6)
    assert found.log_likelihood_diff_se["plain"] == pytest.approx((own - other).sem())
    assert result.diagnose().ok
    assert sml.goodness_of_fit(result, new).p_value > 0.01
    assert (
        sml.goodness_of_fit(result, new.assign(y=new.y + 2 * jnp.sign(new.x.values))).p_value < 0.01
    )
    assert result.to_arviz()["posterior"]["u"].sizes["group"] == 40
