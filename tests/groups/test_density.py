"""What a density with groups gives, against the closed forms of a linear mixed model."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import sm_latent as sml
from sm_latent.data import groups
from tests.groups import mixed
from tests.groups.mixed import READING, TRUTH

ROWS = mixed.table()


@pytest.fixture(scope="module")
def density():
    return sml.Density(mixed.model, TRUTH, like=ROWS, **READING)


def by_group(function, rows):
    return rows.groupby("g").apply(lambda own: function(TRUTH, own))


@pytest.mark.parametrize("seed", range(5))
def test_padding_is_bounded_by_the_rows(seed):
    sizes = np.random.default_rng(seed).zipf(1.8, 100_000).clip(max=10**5)
    widths = np.array(groups.widths_for(sizes))
    assert len(widths) < 20
    padded = widths[np.searchsorted(widths, sizes)]
    assert padded.sum() <= 2 * sizes.sum() + groups._SPARE_ROWS * len(widths)


def test_log_prob_is_by_group_and_takes_new_ones(density, monkeypatch):
    monkeypatch.setattr(groups, "_SPARE_ROWS", 0)  # So that there are several widths.
    rows = pd.concat(
        [
            ROWS[ROWS.g < "site 3"],
            mixed.table([1, 1, 1, 1, 1, 30], 1).assign(g=lambda new: "new " + new.g),
        ],
        ignore_index=True,
    )
    rows.loc[[0, 5], "y"] = np.nan
    rows = rows[rows.groupby("g").y.transform("count") > 0]
    exact = by_group(mixed.log_likelihood, rows)
    found = density.log_prob(rows)
    assert sorted(found.index) == list(exact.index)
    np.testing.assert_allclose(found[exact.index], exact, atol=1e-6)


def test_posterior_is_under_each_label(density):
    u = density.posterior(ROWS)["posterior"]["u"]
    assert u.dims == ("chain", "draw", "group")
    for label, (mean, deviation) in by_group(mixed.posterior_of_u, ROWS).items():
        assert abs(u.sel(group=label).mean() - mean) < 0.12 * deviation
        assert abs(u.sel(group=label).std() / deviation - 1) < 0.1


@pytest.mark.slow
def test_predictions_for_known_and_new_groups(density):
    known = ROWS.g.value_counts().index[0]
    asked = pd.DataFrame({"g": [known, "new", "new", "other"], "x": [1.0, 0.0, 2.0, 0.0]})
    mean, draws = density.predict(asked, draws=4000)
    centre, deviation = mixed.posterior_of_u(TRUTH, ROWS[ROWS.g == known])
    expected = 3 - asked.x + 1.5 * np.array([centre, 0, 0, 0])
    np.testing.assert_allclose(mean[:, 0], expected, atol=0.1)
    covariance = np.diag([(1.5 * deviation) ** 2, 0, 0, 1.5**2]) + 0.8**2 * np.eye(4)
    covariance[1:3, 1:3] += 1.5**2
    np.testing.assert_allclose(np.cov(draws[..., 0].T), covariance, 0.08, 0.13)


@pytest.mark.slow
def test_scores_imputations_and_draws(density):
    scores, holed = density.score(ROWS), ROWS.copy()
    for _, rows in ROWS.assign(found=scores).groupby("g"):
        mean, covariance = mixed.law(TRUTH, rows)
        np.testing.assert_allclose(
            rows.found, np.linalg.solve(covariance, mean - rows.y), atol=0.05
        )
    row = ROWS.index[ROWS.groupby("g").y.transform("size") == 6][0]
    holed.loc[row, "y"] = np.nan
    centre = mixed.posterior_of_u(TRUTH, holed[holed.g == holed.g[row]])[0]
    assert density.impute(holed).mean.y[row] == pytest.approx(
        3 - ROWS.x[row] + 1.5 * centre, abs=0.05
    )
    draws = density.sample(2000)

    def distribution(y):
        return stats.norm.cdf(y[:, None], 3 - ROWS.x.to_numpy(), np.hypot(1.5, 0.8)).mean(1)

    assert stats.kstest(draws, distribution).pvalue > 0.001


@pytest.mark.slow
def test_discrete_latents_of_the_group_and_of_each_row():
    def classes(y, x, g):
        with numpyro.plate("groups", 40):
            kind = numpyro.sample("kind", dist.Categorical(jnp.array([0.2, 0.3, 0.5])))
        outlying = numpyro.sample("outlying", dist.Bernoulli(0.1))
        mean = numpyro.param("means", np.zeros(3))[kind[g]] - x
        numpyro.sample("y", dist.Normal(mean, 1 + 3 * outlying), obs=y)

    rows, means = mixed.table([1, 5, 30]), np.array([1.0, 3.0, 5.0])
    own = sml.Density(classes, {"means": means}, like=rows, **READING)
    found, drawn = own.log_prob(rows), own.posterior(rows)["posterior"]
    for label, part in rows.groupby("g"):
        each = stats.norm.pdf((part.y + part.x).to_numpy()[:, None, None], means[:, None], [1, 4])
        each *= [0.9, 0.1]
        joint = np.log([0.2, 0.3, 0.5]) + np.log(each.sum(2)).sum(0)
        assert found[label] == pytest.approx(special.logsumexp(joint))
        chances = (each[..., 1] / each.sum(2)) @ special.softmax(joint)
        outlying = drawn["outlying"].sel(row=part.index.to_numpy()).mean(("chain", "draw"))
        np.testing.assert_allclose(outlying, chances, atol=0.05)


@pytest.mark.slow
def test_an_array_with_an_entry_for_each_group():
    """As in the radon model of Gelman and Hill (2007), it is in the latents' own distribution."""
    shifts = np.linspace(-2, 2, 40)

    def radon(y, x, g):
        with numpyro.plate("groups", 40):
            level = numpyro.sample("u", dist.Normal(numpyro.param("a", 0.0) + shifts, 1.5))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(level[g] - x, 0.8), obs=y)

    rows = ROWS.assign(y=ROWS.y + shifts[ROWS.g.astype("category").cat.codes])
    own = sml.Density(radon, {"a": 3.0}, like=rows, **READING)
    assert own._bound.known.normalised
    np.testing.assert_allclose(own.log_prob(rows), by_group(mixed.log_likelihood, ROWS), atol=1e-6)
    with pytest.raises(sml.DataError, match="'g' = 'new' indexes beyond"):
        own.log_prob(rows.assign(g="new"))


def test_the_plot_of_effects(density):
    ax = sml.plots.effects(density, "u")
    exact = by_group(mixed.posterior_of_u, ROWS)
    labels = [one.get_text() for one in ax.get_yticklabels()]
    means, deviations = np.array(exact[labels].tolist()).T
    np.testing.assert_allclose(ax.lines[0].get_xdata(), means, atol=0.06)
    widths = [np.ptp(segment[:, 0]) for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(widths, 3.92 * deviations, 0.15)
    with pytest.raises(sml.ModelError, match=r"sizes {'u': 1}"):
        sml.plots.effects(density, "v")
