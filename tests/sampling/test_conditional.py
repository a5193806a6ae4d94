"""Densities with covariates, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import param, sample
from numpyro.distributions import constraints
from scipy import special, stats

from sm_latent import DataError, Density, FitWarning, Model
from sm_latent.integrals.mixture import Mixture
from tests.sampling import examples

ROWS = examples.simulate_regression(40, seed=1)


def assert_uniform(levels):
    assert stats.kstest(np.ravel(levels), "uniform").pvalue > 1e-5


def test_each_row_is_normalised_at_its_own_covariates():
    density, law = examples.regression(), examples.regression_law(ROWS)
    np.testing.assert_allclose(density.log_prob(ROWS), law.logpdf(ROWS.y), atol=1e-4)
    np.testing.assert_allclose(density.score(ROWS), (law.mean() - ROWS.y) / law.var(), atol=1e-4)
    values, errors = density.log_prob(ROWS, method="annealing", return_error=True)
    np.testing.assert_array_less(np.abs(values - law.logpdf(ROWS.y)), 5 * errors + 1e-4)


def test_predictions_keep_the_order_of_repeated_rows_and_need_no_modelled_column():
    table = ROWS.iloc[[*range(40), 3, 3, 0]]
    law, found = examples.regression_law(table), examples.regression().predict(table, draws=300)
    assert (found.mean.shape, found.draws.shape) == ((43, 1), (300, 43, 1))
    np.testing.assert_allclose((found.mean[:, 0] - law.mean()) / law.std(), 0, atol=1e-3)
    assert_uniform(law.cdf(found.draws[..., 0]))
    assert len(np.unique(found.draws)) > 0.99 * found.draws.size
    bare = examples.regression().predict(table[["group", "t"]], draws=300)
    np.testing.assert_array_equal(bare.draws, found.draws)


def test_a_sample_takes_its_covariates_from_the_training_rows():
    law = examples.regression_law(examples.simulate_regression(500))
    assert_uniform(law.cdf(examples.regression().sample(2000)[:, None]).mean(1))
    assert examples.regression().sample(0).shape == (0,)


def test_bad_covariates_and_requests_are_named():
    density = examples.regression()
    for table, named in [
        (ROWS.assign(group="z"), "'group' holds 'z'"),
        (ROWS.assign(t=np.nan), "covariate 't'"),
        (ROWS.drop(columns="t"), "'t'"),
    ]:
        with pytest.raises(DataError, match=named):
            density.predict(table)
    with pytest.raises(DataError, match="limit is 2 GiB"):
        density.predict(ROWS, draws=10**8)


def test_only_the_rows_without_a_normaliser_are_lost():
    model = Model.from_log_joint(lambda p, x, z, c: -(p["a"] + c[0]) * x**2 / 2, {"a": 1.0})
    table = np.array([[0.0, 0.3], [-2.0, 0.3], [3.0, 0.3], [-1.0, 0.3]])
    density = Density(model, {"a": 1.0}, like=table, given=[0])
    with pytest.warns(FitWarning, match=r"2 of 4 rows \(1, 3\).*no finite normaliser"):
        values = density.log_prob(table)
    np.testing.assert_allclose(values, stats.norm.logpdf(0.3, 0, [1, np.nan, 0.5, np.nan]), 1e-4)
    with pytest.warns(FitWarning, match="no finite normaliser"):
        assert np.isnan(density.predict(table).mean[:, 0]).tolist() == [False, True, False, True]


def tilted(x, c):
    z = sample("z", dist.ImproperUniform(constraints.positive, (), ()))
    numpyro.factor("prior", param("tilt", 0.5) * c[0] * z - z**2 / 2)
    sample("x", dist.Normal(z, 0.7).expand([2]).to_event(1), obs=x)


@pytest.fixture(scope="module")
def tilt():
    """The density, rows with holes, nodes in z, and the log of each row's p(x, z | c) dz there."""
    rng = np.random.default_rng(0)
    c = 1.5 * rng.normal(size=24)
    x = stats.truncnorm(-c, np.inf, c).rvs(random_state=rng)[:, None] + rng.normal(0, 0.7, (24, 2))
    x[:6, 0], x[6] = np.nan, np.nan
    z = np.arange(0.0005, 12, 0.001)[:, None]
    log_joint = stats.truncnorm(-c, np.inf, c).logpdf(z) + np.log(0.001)
    log_joint += np.nansum(stats.norm.logpdf(x, z[..., None], 0.7), axis=2)
    table = np.c_[x[:, 0], c, x[:, 1]]
    return Density(tilted, {"tilt": 1.0}, like=table, given=[1]), table, z, log_joint


def test_the_likelihood_under_a_tilted_latent_is_that_of_quadrature(tilt):
    density, table, _, log_joint = tilt
    values, errors = density.log_prob(table, return_error=True)
    gaps = values - special.logsumexp(log_joint, 0)
    assert errors.max() < 0.03
    np.testing.assert_array_less(np.abs(gaps), 5 * errors + 1e-4)


def test_predictions_under_a_tilted_latent(tilt):
    density, table, *_ = tilt
    latent = stats.truncnorm(-table[:, 1], np.inf, table[:, 1])
    found = density.predict(table, draws=500)
    # The mean is at least as good as that of the draws.
    error = np.sqrt((latent.var() + 0.49) / 500)
    np.testing.assert_array_less(np.abs(found.mean.T - latent.mean()) / error, 4)
    rng = np.random.default_rng(1)
    exact = latent.rvs((5000, 24), rng)[..., None] + rng.normal(0, 0.7, (5000, 24, 2))
    moments = (np.dstack([x, x**2, x.prod(2)]).reshape(len(x), -1) for x in (found.draws, exact))
    examples.assert_same_means(*moments)


@pytest.mark.slow
def test_posterior_imputation_and_score_under_a_tilted_latent(tilt):
    density, table, z, log_joint = tilt
    weights = special.softmax(log_joint, 0)
    mean = (weights * z).sum(0)
    spread = np.sqrt((weights * (z - mean) ** 2).sum(0))
    drawn = density.posterior(table, draws=200).posterior["z"].mean(("chain", "draw"))
    np.testing.assert_array_less(np.abs(drawn - mean), 5 * spread / np.sqrt(200))
    filled = density.impute(table).mean
    np.testing.assert_array_equal(filled[7:], table[7:])
    np.testing.assert_array_less(np.abs(filled[:7, 0] - mean[:7]), 5 * np.sqrt(1.5 / 300))
    exact = (mean[7:, None] - table[7:, ::2]) / 0.49
    assert np.linalg.norm(density.score(table[7:]) - exact) < 0.03 * np.linalg.norm(exact)


def test_separate_modes_get_the_weights_that_their_covariates_give():
    def model(x, c):
        on = sample("h", dist.Bernoulli(logits=param("w", 1.0) * c[0]))
        numpyro.factor("x", -0.5 * ((x - 12 * on) / (1 - 0.8 * on)) ** 2)

    c = np.linspace(-1, 4, 20)
    share, x = special.expit(c + np.log(0.2)), np.resize([0.5, 12.1], 20)
    density = Density(model, {"w": 1.0}, like=np.c_[c, x], given=[0])
    exact = (1 - share) * stats.norm.pdf(x) + share * stats.norm.pdf(x, 12, 0.2)
    np.testing.assert_allclose(density.log_prob(np.c_[c, x]), np.log(exact), atol=2e-3)
    mean, draws = density.predict(c[:, None], draws=1000)
    np.testing.assert_allclose(mean[:, 0], 12 * share, atol=0.01)
    errors = np.sqrt(share * (1 - share) / 1000)
    np.testing.assert_array_less(np.abs((draws[..., 0] > 6).mean(0) - share), 5 * errors)


@pytest.mark.slow
def test_many_modes_at_each_value_of_a_covariate():
    def model(x, c):
        on = sample("h", dist.Bernoulli(logits=c[0] * np.ones(5)).to_event(1))
        numpyro.factor("x", dist.Normal(param("gap", 1.0) * on, 0.12).log_prob(x).sum())

    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(200, 5)) + rng.normal(0, 0.12, (200, 5))
    c = np.resize(np.linspace(0.4, -0.4, 20), (200, 1))
    density = Density(model, {"gap": 1.0}, like=np.c_[c, x], given=[0])
    parts = special.expit(-c) * stats.norm.pdf(x, 0, 0.12)
    parts += special.expit(c) * stats.norm.pdf(x, 1, 0.12)
    values, errors = density.log_prob(np.c_[c, x], return_error=True)
    np.testing.assert_array_less(np.abs(values - np.log(parts).sum(1)), 5 * errors)
    share = (density.predict(c[:1], draws=2000).draws > 0.5).mean()
    assert abs(share - special.expit(0.4)) < 5 * 0.5 / 100


def funnel(x, c):
    log_scale = sample("z", dist.Normal(param("a", 1.0) * c[0], 0.7))
    sample("x", dist.Normal(0, jnp.exp(log_scale)).expand([3]).to_event(1), obs=x)


def angles(x, c):
    sample("x", dist.VonMises(c[0] * np.arange(3), 3 * param("a", 1.0)).to_event(1), obs=x)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "count"), [(funnel, 96), (angles, 32)])
def test_sampled_normalisers_have_no_bias_and_honest_errors(model, count):
    """Both models are normalised as they stand."""
    table = np.random.default_rng(0).normal(size=(count, 4))
    density = Density(model, {"a": 1.0}, like=table, given=[0])
    rows = density._rows(density._bound.read(table))
    found = density._normaliser(rows, 0, exact=False)[0]
    assert np.median(found.errors) < 0.05
    assert abs(found.values.mean()) < 4 * np.linalg.norm(found.errors) / count
    assert abs((found.values / found.errors).std() - 1) < 4 / np.sqrt(2 * count)


def test_bounded_circular_and_transformed_columns():
    def log_joint(p, x, z, c):
        gamma = (p["k"] - 1) * jnp.log(x[0]) - x[0] * jnp.exp(-c[0])
        return gamma + 3 * jnp.cos(x[1] - 3 * c[0]) - 2 * (x[2] - c[0]) ** 2

    c = np.linspace(-1, 1, 16)
    laws = {
        "wait": stats.gamma(2, scale=np.exp(c)),
        "angle": stats.vonmises(3, 3 * c),
        "size": stats.lognorm(0.5, scale=np.exp(c)),
    }
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"c": c} | {name: law.rvs(random_state=rng) for name, law in laws.items()})
    support = [constraints.positive, constraints.circular, constraints.real]
    model = Model.from_log_joint(log_joint, {"k": 1.0}, support=support)
    density = Density(model, {"k": 2.0}, like=table, given=["c"], transform={"size": "log"})

    values, errors = density.log_prob(table, return_error=True)
    exact = sum(law.logpdf(table[name]) for name, law in laws.items())
    np.testing.assert_array_less(np.abs(values - exact), 5 * errors)
    mean, draws = density.predict(table)
    assert errors.max() < 0.05
    np.testing.assert_allclose(np.angle(np.exp(1j * (mean[:, 1] - 3 * c))), 0, atol=0.15)
    for column, law in enumerate(laws.values()):
        assert_uniform(law.cdf(draws[..., column]) % 1)
        if column != 1:
            np.testing.assert_allclose((mean[:, column] - law.mean()) / law.std(), 0, atol=0.25)


def test_a_component_with_no_weight_can_be_refitted():
    """Beside rows with several modes, that which would cover a single one has none."""
    unused = Mixture.of(np.full((1, 1), -np.inf), np.zeros((1, 1, 1)), np.ones((1, 1, 1, 1)))
    points = np.random.default_rng(0).normal(1, 1, (1, 500, 1))
    fitted = unused.refit(points, np.full((1, 1, 500), 1 / 500))
    assert (fitted.log_weights.item(), fitted.means.item()) == pytest.approx((0, 1), abs=0.1)
