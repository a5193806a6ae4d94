"""What is peeled from a NumPyro model must integrate to one, as the general method confirms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.reparam import CircularReparam
from scipy import integrate, stats

import sm_latent as sml
from sm_latent._numbers import precision
from sm_latent.frontends.numpyro_model.proper import SIMPLE

THREE, COVARIANCE = np.array([0.2, 0.5, 0.3]), np.array([[1.0, 0.4], [0.4, 2.0]])
ARGUMENTS = {
    **dict.fromkeys(["BernoulliLogits", "BernoulliProbs", "GeometricLogits"], (0.3,)),
    **dict.fromkeys(["GeometricProbs", "Poisson", "Exponential", "HalfNormal"], (0.7,)),
    **dict.fromkeys(["CategoricalLogits", "CategoricalProbs"], (THREE,)),
    **dict.fromkeys(["Chi2", "HalfCauchy"], (3.0,)),
    **dict.fromkeys(["AsymmetricLaplace", "AsymmetricLaplaceQuantile"], (0.0, 2.0, 0.3)),
    **dict.fromkeys(["BinomialLogits", "BinomialProbs"], (0.3, 7)),
    **dict.fromkeys(["NegativeBinomialLogits", "NegativeBinomialProbs"], (2.5, 0.3)),
    "BetaProportion": (0.3, 9.0),
    "BetaNegativeBinomial": (2.0, 9.0, 2.0),
    "Dagum": (2.0, 3.0, 1.5),
    "Gompertz": (2.0, 0.5),
    "BetaBinomial": (2.0, 3.0, 7),
    "Dirichlet": (np.array([2.0, 3.0]),),
    "DiscreteUniform": (2, 5),
    "LowRankMultivariateNormal": (np.zeros(2), np.ones((2, 1)), np.ones(2)),
    "MultivariateNormal": (np.zeros(2), COVARIANCE),
    "MultivariateStudentT": (9.0, np.zeros(2), np.linalg.cholesky(COVARIANCE)),
    "LogNormal": (0.5, 0.8),
    "OrderedLogistic": (0.3, np.array([-1.0, 1.0])),
    "StudentT": (3.0, 0.5, 2.0),
}


def total(fn):
    """The sum or the integral of its density, by SciPy's rules."""

    def density(x):
        return np.exp(fn.log_prob(jnp.asarray(x)))

    lower, upper = (
        getattr(fn.support, "lower_bound", None),
        getattr(fn.support, "upper_bound", None),
    )
    if fn.support.is_discrete:
        boolean = isinstance(fn.support, type(constraints.boolean))
        return density(np.arange(lower or 0, 1 + (1 if boolean else upper or 300))).sum()
    if isinstance(fn, dist.Dirichlet):
        return integrate.fixed_quad(lambda t: density(np.c_[t, 1 - t]), 0, 1, n=20)[0]
    if fn.event_shape:
        axis = np.linspace(-40, 40, 321)
        return density(np.dstack(np.meshgrid(axis, axis))).sum() * (axis[1] - axis[0]) ** 2
    ends = -np.inf if lower is None else float(lower), np.inf if upper is None else float(upper)
    # One piece ends at the location, where there may be a kink.
    middle = np.clip(float(getattr(fn, "loc", 2.5)), *ends)
    t, weights = np.polynomial.legendre.leggauss(200)
    found = 0
    for end in set(ends) - {middle}:
        low, high = sorted([0, np.arctan(end - middle)])
        angles = low + (high - low) * (t + 1) / 2
        found += (
            (high - low) / 2 * weights @ (density(middle + np.tan(angles)) / np.cos(angles) ** 2)
        )
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(SIMPLE))
def test_each_trusted_distribution_integrates_to_one(name):
    with precision():
        fn = getattr(dist, name)(*ARGUMENTS.get(name, (2.0, 3.0)))
        assert total(fn) == pytest.approx(1, abs=1e-4)


class Halved(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) - np.log(2)


def observe(x, fn):
    numpyro.sample("x", fn, obs=x)


def twice(x, m):
    numpyro.sample("again", dist.Normal(m), obs=x)
    observe(x, dist.Normal(m))


def tilted(x, m):
    observe(x, dist.Normal(m))
    numpyro.factor("tilt", x)


def dependent(x, m):
    observe(x, dist.Normal(m + x / 2))


# Each looks like a proper model and is not. Its true density follows, at m = 1.
IMPOSTORS = {
    "a factor": (tilted, stats.norm(2)),
    "a scale": (handlers.scale(lambda x, m: observe(x, dist.Normal(m)), 4.0), stats.norm(1, 0.5)),
    "a subclass": (lambda x, m: observe(x, Halved(m)), stats.norm(1)),
    "a function of x": (lambda x, m: observe(2 * x, dist.Normal(m)), stats.norm(0.5, 0.5)),
    "two sites": (twice, stats.norm(1, 0.5**0.5)),
    "its own parent": (dependent, stats.norm(2, 2)),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_what_is_not_shown_to_be_proper_is_normalised(name):
    body, truth = IMPOSTORS[name]
    x = np.array([0.5, 1.0, 2.5])
    density = sml.Density(lambda x: body(x, numpyro.param("m", 0.0)), {"m": 1.0}, like=x)
    np.testing.assert_allclose(density.log_prob(x), truth.logpdf(x), atol=1e-6)


def test_a_narrower_support_is_normalised():
    def normal(x):
        observe(x, dist.Normal(numpyro.param("m", 0.0)))

    x, model = np.array([0.5, 2.0]), sml.Model.from_numpyro(normal, support=constraints.positive)
    exact = stats.truncnorm.logpdf(x, -1, np.inf, 1)
    np.testing.assert_allclose(sml.Density(model, {"m": 1.0}, like=x).log_prob(x), exact, atol=2e-3)


def test_chances_that_do_not_sum_to_one_are_normalised():
    """Only the last line of the table is at fault."""

    def model(x):
        table = jnp.vstack([THREE, THREE, numpyro.param("last", np.ones(3))])
        observe(x, dist.Categorical(table[numpyro.sample("class", dist.Categorical(THREE))]))

    x = np.arange(3)
    found = sml.Density(model, {"last": np.ones(3)}, like=x).log_prob(x)
    np.testing.assert_allclose(np.exp(found), (0.7 * THREE + 0.3) / 1.6)


def test_an_unwrapped_angle_is_integrated_over_one_turn():
    def plain(x):
        angle = numpyro.sample("angle", dist.VonMises(0.0, 1.0))
        observe(x, dist.Normal(numpyro.param("a", 2.0) * jnp.cos(angle), 0.7))

    x, grid = np.array([-2.0, 0.0, 2.0]), np.linspace(-np.pi, np.pi, 500, endpoint=False)
    terms = stats.vonmises.pdf(grid, 1) * stats.norm.pdf(x[:, None], 2 * np.cos(grid), 0.7)
    density = sml.Density(handlers.reparam(plain, {"angle": CircularReparam()}), {"a": 2.0}, like=x)
    np.testing.assert_allclose(density.log_prob(x), np.log(2 * np.pi * terms.mean(1)), atol=2e-3)


LATENTS = [
    lambda m: dist.Normal(m, 0.8),
    lambda m: dist.Gamma(4.0, 3 + jnp.tanh(m)),
    lambda m: dist.Beta(3 + jnp.tanh(m), 3.0),
    lambda m: dist.Bernoulli(logits=m),
]
COLUMNS = [
    lambda m: dist.Normal(m, 0.7),
    lambda m: dist.LogNormal(jnp.tanh(m), 0.5),
    lambda m: dist.Poisson(2 + jnp.tanh(m)),
    lambda m: dist.Bernoulli(logits=m),
    lambda m: dist.TruncatedNormal(m, 1.0, low=0.0, high=3.0),
]


def random_model(rng):
    """Up to two latents and three columns, each with random parents, and perhaps a factor."""
    count = rng.integers(3)
    laws = [*rng.choice(LATENTS, count), *rng.choice(COLUMNS, 3)]
    weights = rng.normal(0, 0.7, (len(laws),) * 2) * (rng.random((len(laws),) * 2) < 0.6)
    tilted, scaled = rng.integers(2 * len(laws)), rng.integers(3 * len(laws))

    def model(x):
        values, shift = [], numpyro.param("shift", 0.2)
        for place, law in enumerate(laws):
            mean = shift + sum(w * jnp.tanh(1.0 * v) for w, v in zip(weights[place], values))  # noqa: B905
            with handlers.scale(scale=1.3 if place == scaled else 1):
                seen = x[place - count] if place >= count else None
                values.append(numpyro.sample(f"site{place}", law(mean), obs=seen))
            if place == tilted:
                numpyro.factor("tilt", jnp.sin(1.0 * values[-1]))

    return model


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_peeling_agrees_with_annealing_the_whole_model(seed):
    model = random_model(np.random.default_rng(seed))
    density = sml.Density(model, {"shift": 0.2}, like=np.ones((1, 3)))
    x = np.where(np.arange(3) == seed % 3, np.nan, np.ones((1, 3)))
    peeled, whole = (
        density.log_prob(x, method=method, return_error=True) for method in ("auto", "annealing")
    )
    assert whole[1].max() < 0.06
    np.testing.assert_array_less(np.abs(peeled[0] - whole[0]), 4 * np.hypot(peeled[1], whole[1]))
