"""Gaussian joints with many cut-off latents: their weighted points, and their fits."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats
from sklearn.decomposition import PCA

import sm_latent as sml
from experiments._images import patches
from sm_latent._numbers import precision
from sm_latent.families import RectifiedGaussian
from tests import closed_forms as exact

RNG = np.random.default_rng(0)
SIGMA = np.full((5, 5), -0.2) + 1.2 * np.eye(5)
PARAMS = {"W": RNG.normal(size=(6, 5)), "Sigma": SIGMA, "sigma": 0.7}
X = exact.rectified_simulate(PARAMS, 4000, 0)
FAMILY = RectifiedGaussian(5, mean=False, noise="shared")


def test_log_prob_is_that_of_scipys_orthants():
    W, x = PARAMS["W"], X[:8]
    covariance = np.linalg.inv(np.linalg.inv(SIGMA) + W.T @ W / 0.7**2)
    given, before = (stats.multivariate_normal(cov=one, seed=0) for one in (covariance, SIGMA))
    chances = given.cdf(x @ W @ covariance / 0.7**2) / before.cdf(np.zeros(5))
    wanted = exact.linear_marginal(PARAMS, x).log_density + np.log(chances)
    found, errors = sml.Density(FAMILY, PARAMS, like=X).log_prob(x, return_error=True)
    np.testing.assert_allclose(found, wanted, atol=0.03)
    assert errors.max() < 0.02


def test_a_row_far_behind_a_wall_has_its_exact_density():
    params = PARAMS | {"W": np.eye(6, 5), "Sigma": np.eye(5)}
    x = np.ones((8, 6))
    x[:, 0] = -np.geomspace(1, 1000, 8)
    inside = special.log_ndtr(x[:, :5] / 0.7 / np.hypot(1, 0.7)).sum(1) + 5 * np.log(2)
    wanted = exact.linear_marginal(params, x).log_density + inside
    np.testing.assert_allclose(sml.Density(FAMILY, params, like=X).log_prob(x), wanted, 0, 0.01)


def test_draws_are_those_of_rejection_sampling():
    draws = sml.Density(FAMILY, PARAMS, like=X).sample(len(X))
    assert min(stats.ks_2samp(*pair).pvalue for pair in zip(draws.T, X.T, strict=True)) > 1e-3


@pytest.mark.parametrize(
    ("support", "more", "wanted"),
    [
        (constraints.positive, lambda x, z: -z.sum(), True),
        (constraints.real, lambda x, z: z[0] * x[1], True),
        (constraints.positive, lambda x, z: 1e-3 * jnp.log(z).sum(), False),
        (constraints.real, lambda x, z: -(jnp.maximum(-z, 0) ** 2).sum(), False),
        (constraints.real, lambda x, z: -(jnp.maximum(x - 30, 0) ** 2).sum(), False),
        (constraints.unit_interval, lambda x, z: 0.0, False),
    ],
)
@precision()
def test_only_a_quadratic_joint_is_taken_for_one(support, more, wanted):
    def log_joint(p, x, z):
        return more(x, z["z"]) - z["z"] @ z["z"] - 100 * ((x - p["W"] @ z["z"]) ** 2).sum()

    latents = {"z": sml.Latent(5, support)}
    model = sml.Model.from_log_joint(log_joint, {"W": PARAMS["W"]}, latents=latents)
    assert sml.Density(model, {"W": PARAMS["W"]}, like=X)._bound.gaussian == wanted


def test_a_rare_covariate_can_make_a_joint_not_quadratic():
    def model(x, flag):
        z = numpyro.sample("z", dist.Gamma(1 + 2.0 * flag, 1).expand([3]).to_event(1))
        numpyro.sample("x", dist.Normal(z, numpyro.param("s", 1.0)).to_event(1), obs=x)

    table = np.column_stack([np.abs(X[:600, :3]), np.arange(600) == 7])
    z = np.linspace(0, 30, 3001)
    each = stats.gamma.pdf(z, 3) * stats.norm.pdf(table[7, :3, None], z)
    for like in (table, table[8:]):  # The fitted rows have it, or only new ones.
        density = sml.Density(model, {"s": 1.0}, like=like, given={"flag": 3})
        found = density.log_prob(table[6:8])[1]
        assert found == pytest.approx(np.log(np.trapezoid(each, z)).sum(), abs=0.1)


def twice(observed):
    """Two independent copies of the model with two latents, whose likelihood has a closed form."""

    def model(x):
        W = numpyro.param("W", np.eye(2))
        r = numpyro.param("r", 0.0, constraint=constraints.interval(-1, 1))
        sigma = numpyro.param("sigma", 0.5, constraint=constraints.positive)
        z = numpyro.sample("z", dist.ImproperUniform(constraints.positive, (), (2, 2)))
        numpyro.factor("prior", (r * z.prod(1).sum() - (z**2).sum() / 2) / (1 - r**2))
        if observed:
            numpyro.sample("x", dist.Normal((z @ W.T).ravel(), sigma).to_event(1), obs=x)
        else:  # Nothing then peels, so the normaliser is an integral over x too.
            numpyro.factor("x", -((x - (z @ W.T).ravel()) ** 2).sum() / sigma**2 / 2)

    return model


@pytest.mark.slow
@pytest.mark.parametrize("observed", [True, False])
def test_the_likelihood_reaches_the_exact_maximum(observed):
    truth = exact.CASES["c"]
    x = exact.rectified_simulate(truth, 3000, 0)
    fit = sml.fit(twice(observed), x.reshape(-1, 4), objective=sml.Likelihood(), progress=False)
    assert "fit: converged" in str(fit) and "weighted points" in str(fit)
    r = float(fit.params["r"])
    found = {"W": fit.params["W"], "sigma": fit.params["sigma"], "Sigma": [[1, r], [r, 1]]}
    best = exact.rectified_minimiser(truth, x, likelihood=True)
    ours, most = (exact.rectified_marginal(one, x).log_density.sum() for one in (found, best))
    assert most - ours < 0.25**2 / 2  # What a quarter of a standard error costs.


def poster(x):
    W = numpyro.param("W", 0.1 * np.random.default_rng(0).normal(size=(len(x), 6)))
    root = numpyro.param("root", np.eye(6), constraint=constraints.corr_cholesky)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    z = numpyro.sample("z", dist.ImproperUniform(constraints.positive, (), (6,)))
    numpyro.factor("prior", -((z @ root) ** 2).sum() / 2)
    mean = numpyro.param("mean", np.zeros(len(x)))
    numpyro.sample("x", dist.Normal(mean + W @ z, sigma).to_event(1), obs=x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The optimum is at the edge")
@pytest.mark.parametrize("model", [RectifiedGaussian(6, noise="shared"), poster])
def test_a_default_fit_of_raw_patches_is_near_them(model):
    train, _ = patches(1000, side=4)
    fit = sml.fit(model, train, progress=False)
    assert fit.converged and "far from the rows" in str(fit)
    draws, spread = fit.sample(4000), train.std(0)
    assert (np.abs([draws.mean(0) - train.mean(0), draws.std(0) - spread]) < spread / 4).all()
    assert fit.log_prob(train).mean() > PCA(6).fit(train).score(train)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The optimum is at the edge")
def test_so_is_one_with_two_latents_which_have_no_rough_steps():
    train, _ = patches(1000, side=4)
    fit = sml.fit(RectifiedGaussian(2, noise="shared"), train, progress=False)
    assert fit.converged and "weighted points" in str(fit)
    draws, spread = fit.sample(4000), train.std(0)
    assert (np.abs([draws.mean(0) - train.mean(0), draws.std(0) - spread]) < spread / 4).all()
