"""Draws, `log_prob`, predictions and imputations on each support, against the exact laws."""

import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import sm_latent as sml
from tests.supports import laws


def assert_log_prob(density, x, exact, **options):
    values, errors = density.log_prob(x, return_error=True, **options)
    np.testing.assert_array_less(np.abs(values - exact), 4.5 * errors + 2e-3)
    assert errors.max() < 0.06


def test_von_mises_fisher():
    eta = np.array([1.0, -2, 3])
    law, size = laws.fisher_law(eta), np.linalg.norm(eta)
    x = law.rvs(20, random_state=0)
    density = sml.Density(laws.fisher(3), {"eta": eta}, like=x)
    assert_log_prob(density, x, law.logpdf(x))
    draws = density.sample(4000)
    np.testing.assert_allclose(np.linalg.norm(draws, axis=1), 1, atol=1e-6)
    laws.assert_same_mean(draws, (1 / np.tanh(size) - 1 / size) * eta / size)


def test_dirichlet_with_shapes_on_both_sides_of_one():
    alpha = np.array([0.4, 0.7, 2, 3])
    x = np.random.default_rng(0).dirichlet(alpha, 20)
    density = sml.Density(laws.dirichlet(4), {"alpha": alpha}, like=x)
    assert_log_prob(density, x, stats.dirichlet.logpdf(x.T, alpha))
    draws = density.sample(4000)
    np.testing.assert_allclose(draws.sum(1), 1, atol=1e-6)
    laws.assert_same_mean(draws, alpha / alpha.sum())
    laws.assert_same_mean(np.log(draws), special.digamma(alpha) - special.digamma(alpha.sum()))


def assert_ising_draws(density, params):
    (states, log_p), draws = laws.ising_law(params), density.sample(4000)
    assert set(draws.ravel()) == {0, 1}
    laws.assert_same_mean(draws, np.exp(log_p) @ states)
    laws.assert_same_mean(draws * draws[:, :1], np.exp(log_p) @ (states * states[:, :1]))


def test_ising():
    params = laws.ising_params(4)
    states, log_p = laws.ising_law(params)
    density = sml.Density(laws.ising(4), params, like=states)
    np.testing.assert_allclose(density.log_prob(states), log_p, atol=1e-5)
    assert_ising_draws(density, params)

    row, chances = np.array([[1, np.nan, np.nan, 0]]), np.exp(log_p)
    chances *= (states[:, 0] == 1) & (states[:, 3] == 0)
    assert density.log_prob(row) == pytest.approx(np.log(chances.sum()), abs=1e-5)
    filled, mean = density.impute(row, draws=2000), chances @ states / chances.sum()
    np.testing.assert_allclose(filled.mean[0], mean, atol=1e-5)
    laws.assert_same_mean(filled.draws[:, 0], mean)


@pytest.mark.slow
def test_ising_with_too_many_states_to_list():
    params = laws.ising_params(19)
    params = {name: value.astype(np.float32) for name, value in params.items()}
    x = np.random.default_rng(0).integers(2, size=(20, 19))
    density = sml.Density(laws.ising(19), params, like=x)
    log_z = -laws.ising_law(params)[1][0]  # The first state has no energy.
    assert_log_prob(density, x, laws.ising_energy(params, x) - log_z)
    assert density.log_prob(x, return_error=True)[1].min() > 0
    assert_ising_draws(density, params)


def test_counts_far_beyond_the_rows_that_were_seen():
    params, c = {"a": 1.0, "b": 0.8, "nu": 0.7}, np.array([-2.0, 0, 3])
    like = pd.DataFrame({"y": [0, 1, 2], "c": c})
    density, law = (
        sml.Density(laws.CONWAY, params, like=like, given=["c"]),
        laws.conway_law(params, c),
    )
    np.testing.assert_allclose(density.log_prob(like), law[[0, 1, 2], like.y], rtol=1e-5)
    found, means = density.predict(like, draws=2000), np.exp(law) @ laws.COUNTS
    assert means[-1] > 100
    assert not (found.draws % 1).any()
    np.testing.assert_allclose(found.mean[:, 0], means, rtol=1e-4)
    laws.assert_same_mean(found.draws[..., 0] ** 2, np.exp(law) @ laws.COUNTS**2)


def test_counts_with_no_finite_sum_are_reported():
    like = pd.DataFrame({"y": [0, 1, 2], "c": [-2.0, 0, 3]})
    density = sml.Density(laws.CONWAY, {"a": -1.0, "b": 1.0, "nu": 0.0}, like=like, given=["c"])
    with pytest.warns(sml.FitWarning, match=r"1 of 3 rows \(2\).*no finite normaliser"):
        values = density.log_prob(like)
    np.testing.assert_allclose(
        values, [*stats.geom.logpmf([1, 2], 1 - np.exp([-3, -1])), np.nan], 1e-4
    )


@pytest.mark.slow
def test_three_kinds_of_column_with_a_latent():
    params, rng = laws.MIXED_PARAMS, np.random.default_rng(0)
    rows = laws.mixed_rows(params, 20, rng)
    density = sml.Density(laws.mixed(), params, like=rows)
    assert_log_prob(density, rows, laws.mixed_log_prob(params, rows.to_numpy(float)))

    # So many draws would show an error of 1% in the chance of the binary column.
    draws, truth = density.sample(100_000), laws.mixed_rows(params, 2_000_000, rng).to_numpy(float)
    assert set(draws[:, 1]) == {0, 1}
    np.testing.assert_allclose(np.linalg.norm(draws[:, 2:], axis=1), 1, atol=1e-6)
    laws.assert_same_mean(draws, truth.mean(0))
    laws.assert_same_mean(draws * draws[:, :1], (truth * truth[:, :1]).mean(0))

    no, yes = (laws.mixed_log_marginal(params, rows.assign(yes=v).to_numpy(float)) for v in (0, 1))
    filled = density.impute(rows.assign(yes=np.nan)).mean
    np.testing.assert_allclose(filled.yes, special.expit(yes - no), atol=2e-3)


@pytest.mark.slow
def test_annealing_agrees_with_the_sum_for_counts():
    params, c = {"a": 1.0, "b": 0.8, "nu": 0.7}, np.array([-2.0, 0, 1])
    like = pd.DataFrame({"y": [0, 4, 12], "c": c})
    density = sml.Density(laws.CONWAY, params, like=like, given=["c"])
    exact = laws.conway_law(params, c)[[0, 1, 2], like.y]
    assert_log_prob(density, like, exact, method="annealing")


@pytest.mark.slow
def test_both_phases_of_many_items_are_found():
    """Nearly all the mass is on "all 0" and "all 1", which no path of likely states joins.

    The second has 77% of it. Frozen cells leave the weights rough, which must be said.
    """
    model = sml.Model.from_log_joint(
        lambda p, x, z: 0.04 * x.sum() + p["j"] * (2 * x - 1).sum() ** 2,
        {"j": 0.0},
        support=constraints.boolean,
    )
    with pytest.warns(sml.FitWarning, match="unreliable"):
        draws = sml.Density(model, {"j": 0.08}, like=np.eye(30)).sample(500)
    assert 0.1 < draws.mean() < 0.95
