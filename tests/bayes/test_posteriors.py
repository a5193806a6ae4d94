"""`sample_params` against posteriors that are known by other means."""

import itertools
from functools import partial

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, param, plate, sample
from numpyro.distributions import constraints
from scipy import special, stats

import sm_latent as sml
from sm_latent.bayes import supply
from tests.bayes import problems

fit = partial(sml.fit, progress=False)
slow = pytest.mark.slow


def assert_near(result, reference):
    mean, deviation = problems.errors(result, reference)
    assert mean < 0.1
    assert deviation < 0.1


def on_a_grid(log_density, **axes):
    """Draws by name, from a density of a few numbers."""
    points = [one.ravel() for one in np.meshgrid(*axes.values())]
    chances = special.softmax(log_density(*points))
    chosen = np.random.default_rng(0).choice(len(chances), 200_000, p=chances)
    return {name: one[chosen] for name, one in zip(axes, points, strict=True)}


@pytest.fixture(scope="module")
def schools(tmp_path_factory):
    """Its mode is on an edge, and it has been saved and loaded."""
    with pytest.warns(sml.FitWarning, match="edge of the constraint of 'tau'"):
        problems.schools().fit().save(path := tmp_path_factory.mktemp("schools") / "fit.nc")
    return sml.load(path, problems.schools_model).sample_params()


def schools_likelihood(mu, tau):
    y, sigma = problems.SCHOOLS.to_numpy().T
    return stats.norm.logpdf(y, mu[..., None], np.hypot(tau[..., None], sigma))


def test_a_funnel_is_sampled_exactly(schools):
    def log_density(mu, tau):
        prior = stats.norm.logpdf(mu, 0, 5) + stats.cauchy.logpdf(tau, 0, 5)
        return prior + schools_likelihood(mu, tau).sum(1)

    grid = {"mu": np.linspace(-15, 25, 200), "tau": np.arange(0.05, 70, 0.1)}
    assert_near(schools, on_a_grid(log_density, **grid))
    assert schools.posterior.mu.shape == (4, 1000)


def test_the_likelihood_and_the_replicates_integrate_the_latents_out(schools):
    mu, tau = schools.posterior.mu.values, schools.posterior.tau.values
    np.testing.assert_allclose(schools.log_likelihood.x, schools_likelihood(mu, tau), atol=1e-3)
    widths = np.hypot(tau[..., None], problems.SCHOOLS.sigma.values)
    scaled = (schools.posterior_predictive.x.values - mu[..., None]) / widths
    assert stats.kstest(scaled.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_array_equal(schools.observed_data.x, problems.SCHOOLS.y)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_arviz_takes_the_result(schools, tmp_path):
    assert list(arviz.summary(schools).index) == ["mu", "tau"]
    assert len(arviz.compare({"one": schools, "same": schools})) == 2
    assert arviz.loo(schools, pointwise=True).pareto_k.shape == (8,)
    arviz.plot_trace(schools)
    schools.to_netcdf(str(tmp_path / "draws.nc"))
    back = arviz.from_netcdf(str(tmp_path / "draws.nc"))
    np.testing.assert_array_equal(back.sample_stats.energy, schools.sample_stats.energy)


@slow
def test_a_normaliser_by_quadrature_holds_over_a_wide_posterior():
    found = problems.truncated().fit()
    result, x = found.sample_params(), found._bound.sample.rows()[:, 0]

    def law(mu, sigma):
        return stats.truncnorm(-(mu / sigma)[..., None], np.inf, mu[..., None], sigma[..., None])

    def log_density(mu, sigma):
        return law(mu, sigma).logpdf(x).sum(1) - (mu**2 + sigma**2) / 18

    grid = {"mu": np.linspace(-14, 2, 200), "sigma": np.linspace(0.3, 5, 150)}
    assert_near(result, on_a_grid(log_density, **grid))
    laws = law(result.posterior.mu.values, result.posterior.sigma.values)
    np.testing.assert_allclose(result.log_likelihood.x, laws.logpdf(x), atol=1e-4)
    levels = laws.cdf(result.posterior_predictive.x.values)
    assert stats.kstest(levels.ravel(), "uniform").statistic < 0.03


@slow
def test_groups_give_the_posterior_of_a_mixed_model_with_labels():
    rng, subject = np.random.default_rng(0), np.repeat([*"gfedcba"], [1, 2, 3, 3, 4, 6, 9])
    table = pd.DataFrame({"subject": subject, "c": rng.normal(size=28)})
    table = table.assign(
        y=table.c + rng.normal(size=7)[pd.factorize(subject)[0]] + rng.normal(size=28)
    )

    def model(c, subject, y=None):
        b, tau = sample("b", dist.Normal(0, 2).expand([1])), sample("tau", dist.Exponential())
        with plate("subjects", 7):
            u = sample("u", dist.Normal(0, tau))
        sample("y", dist.Normal(b[0] * c + u[subject]), obs=y)

    def likelihoods(b, tau):
        for _, own in table.groupby("subject"):
            rest, n = own.y.values - b[..., None] * own.c.values, len(own)
            square = (rest**2).sum(-1) - rest.sum(-1) ** 2 * tau**2 / (1 + n * tau**2)
            yield -(square + np.log1p(n * tau**2) + n * np.log(2 * np.pi)) / 2

    found = fit(model, table, given={"c": "c", "subject": "subject"}, groups="subject")
    result = found.sample_params(labels={"b": ["c"]})
    grid = {"b": np.linspace(-1, 3, 200), "tau": np.arange(0.01, 6, 0.02)}
    exact = on_a_grid(lambda b, tau: sum(likelihoods(b, tau)) - b**2 / 8 - tau, **grid)
    assert_near(result, exact | {"b": exact["b"][:, None]})
    ours = result.posterior.b.sel(b_dim_0="c").values, result.posterior.tau.values
    assert list(result.log_likelihood.group.values) == [*"abcdefg"]
    np.testing.assert_allclose(result.log_likelihood.x, np.dstack([*likelihoods(*ours)]), atol=1e-3)


@slow
def test_particles_give_the_posterior_and_the_likelihood_of_a_network_too_large_to_list():
    """In Curie and Weiss's model, Z is a sum over the number of ones. With 30 rows it is wide."""
    ones = np.arange(25)
    sums = np.stack([2 * ones - 24, (2 * ones - 24) ** 2 / 48])

    def log_chances(field, tie):
        energies = field[..., None] * sums[0] + tie[..., None] * sums[1]
        return energies - special.logsumexp(energies, -1, special.comb(24, ones), True)

    def energy(params, x, z):
        return params["field"] * (2 * x - 1).sum() + params["tie"] * (2 * x - 1).sum() ** 2 / 48

    rng = np.random.default_rng(0)
    counts = rng.choice(
        25, 30, p=special.comb(24, ones) * np.exp(log_chances(*np.array([0.05, 0.7])))
    )
    x = rng.permuted(np.arange(24) < counts[:, None], axis=1)
    start = {"field": 0.0, "tie": 0.0}
    model = sml.Model.from_log_joint(energy, start, support=constraints.boolean)
    result = fit(model, x, prior=dict.fromkeys(start, dist.Normal())).sample_params()

    def log_density(field, tie):
        return log_chances(field, tie)[:, counts].sum(1) - (field**2 + tie**2) / 2

    grid = {"field": np.linspace(-0.5, 0.5, 200), "tie": np.linspace(-2, 2, 200)}
    assert_near(result, on_a_grid(log_density, **grid))
    exact = log_chances(result.posterior.field.values, result.posterior.tie.values)[..., counts]
    assert np.abs(result.log_likelihood.x.values - exact).mean() < 0.02


@slow
@pytest.mark.parametrize(
    "problem",
    [problems.poster, partial(problems.mixed, constraints.integer_interval(0, 8))],
    ids=["poster", "normalized"],
)
@pytest.mark.filterwarnings("ignore:The optimum is at the edge")
def test_latents_beside_a_normaliser(problem):
    assert_near(problem().fit().sample_params(), problem().reference(8000))


@slow
def test_missing_items_frequencies_and_a_sum_over_states():
    states = np.array(list(itertools.product([0, 1.0], repeat=3)))
    x, counts = (
        np.array([[1, 1, 1], [0, 0, 0], [1, np.nan, 0], [np.nan, np.nan, 1]]),
        [150, 90, 40, 20],
    )

    def energy(params, x, z=None):
        return params["a"] * x.sum(-1) + params["b"] * x[..., 0] * x[..., 1]

    def log_density(a, b):
        chances = special.softmax(energy({"a": a[:, None], "b": b[:, None]}, states), 1)
        fits = ((states == x[:, None]) | np.isnan(x[:, None])).all(2)
        return np.log(chances @ fits.T) @ counts - (a**2 + b**2) / 2

    model = sml.Model.from_log_joint(energy, {"a": 0.0, "b": 0.0}, support=constraints.boolean)
    prior = {"a": dist.Normal(), "b": dist.Normal()}
    result = fit(model, x, prior=prior, frequencies=counts, missing="marginalize").sample_params()
    assert_near(
        result, on_a_grid(log_density, a=np.linspace(-1.5, 1, 200), b=np.linspace(0, 4, 200))
    )
    assert result.log_likelihood.x.shape == (4, 1000, 300)


@slow
def test_an_angle_goes_round_and_binomial_trials_may_be_a_covariate():
    table = pd.DataFrame({"trials": 30, "at": np.linspace(-2, 2, 5), "y": [19, 10, 3, 12, 17]})

    def chance(angle, at):
        return (1 + 0.8 * jnp.cos(at - angle)) / 2

    def model(trials, at, y=None):
        sample(
            "y", dist.Binomial(trials, chance(sample("angle", dist.VonMises(0, 0.1)), at)), obs=y
        )

    def log_density(angle):
        chances = chance(angle[:, None], table["at"].values)
        return stats.binom.logpmf(table.y.values, 30, chances).sum(1) + np.cos(angle) / 10

    result = fit(model, table, given={"trials": "trials", "at": "at"}).sample_params()
    angles = result.posterior.angle.values
    exact = on_a_grid(log_density, angle=np.linspace(0, 2 * np.pi, 2000))["angle"]
    assert np.abs(angles).max() <= np.pi
    assert stats.ks_2samp(angles.ravel() % (2 * np.pi), exact).statistic < 0.05
    means = 30 * chance(angles[..., None], table["at"].values).mean((0, 1))
    np.testing.assert_allclose(
        result.posterior_predictive.x.mean(("chain", "draw")), means, atol=0.2
    )


@slow
@pytest.mark.filterwarnings("ignore::sm_latent.FitWarning")
def test_the_likelihood_is_refined_for_latents_with_heavy_tails():
    x = np.random.default_rng(0).standard_cauchy(10)

    def model(x):
        scale = sample("scale", dist.LogNormal(-1, 0.3))
        with plate("rows", len(x)):
            sample("x", dist.Normal(sample("z", dist.Cauchy(0, scale))), obs=x)

    result = fit(model, x).sample_params(draws=100)
    exact = special.voigt_profile(x, 1, result.posterior.scale.values[..., None])
    assert (result.log_likelihood.x.values - np.log(exact)).std() < 0.015


@slow
@pytest.mark.filterwarnings("ignore::sm_latent.FitWarning")
def test_frames_follow_curved_latents_into_the_neck_of_a_funnel():
    x = np.random.default_rng(0).lognormal(size=10)

    def model(x):
        noise, m = sample("noise", dist.HalfNormal(0.2)), sample("m", dist.Normal())
        with plate("rows", len(x)):
            sample("x", dist.Normal(sample("z", dist.LogNormal(m)), noise), obs=x)

    def log_density(noise, m):
        errors = stats.norm.ppf(np.arange(0.5, 200) / 200) * noise[:, None]
        each = [stats.lognorm.pdf(one - errors, 1, 0, np.exp(m)[:, None]).mean(1) for one in x]
        return np.log(each).sum(0) - (noise**2 / 0.04 + m**2) / 2

    result = fit(model, x).sample_params()
    grid = {"noise": np.arange(0.005, 0.9, 0.01), "m": np.linspace(-1.5, 1.5, 60)}
    assert_near(result, on_a_grid(log_density, **grid))
    assert result.sample_stats.diverging.mean() < 0.005


def test_another_mode_is_reported():
    def model(x):
        sample("x", dist.Cauchy(sample("m", dist.Normal(1, 20)), 0.3), obs=x)

    with pytest.warns(sml.FitWarning, match="another mode, at which 'm' is -9.9"):
        fit(model, [-10.1, -10, -9.8, 9.7, 10, 10.3], init={"m": 10}).sample_params()


X = np.random.default_rng(0).normal(size=20)
FLAT = dist.ImproperUniform(constraints.real, (), ())


def ridge(x):
    sample("x", dist.Normal(sample("a", FLAT) + sample("b", FLAT)), obs=x)


def level_tail(x):
    """With a flat prior on its logarithm, a variance has infinite mass near 0, however unlikely."""
    sample("x", dist.Normal(0, jnp.hypot(1, jnp.exp(sample("a", FLAT)))), obs=3 * x)


@pytest.mark.filterwarnings("ignore::sm_latent.FitWarning")
@pytest.mark.parametrize(
    ("model", "message"), [(ridge, "carry 'a' off"), (level_tail, "at one end of 'a'")]
)
def test_an_improper_posterior_is_refused(model, message):
    with pytest.raises(sml.ModelError, match=f"improper.*{message}"):
        fit(model, X).sample_params()


def test_a_fit_without_priors_has_no_posterior():
    found = fit(lambda x: sample("x", dist.Normal(param("m", 0.0)), obs=x), X)
    with pytest.raises(sml.ModelError, match="no priors"):
        found.sample_params()


@slow
def test_too_few_particles_are_refused(monkeypatch):
    def model(x):
        precision = sample("precision", dist.Gamma(2, 2))
        with plate("rows", len(x)):
            factor("x", -precision * (x**2).sum(-1) / 2)

    monkeypatch.setattr(supply, "_PER_ROW", 20)
    monkeypatch.setattr(supply, "_MOST_PARTICLES", 2000)
    found = fit(model, np.random.default_rng(0).normal(size=(50, 3)))
    with pytest.raises(sml.ModelError, match=r"noise would move the posterior .* limit is 2,000"):
        found.sample_params()
