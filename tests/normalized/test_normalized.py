"""`Normalized`, against distributions whose normalisers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import gammaln, i0e
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from scipy import optimize, special, stats

import sm_latent as sml
from sm_latent._numbers import precision

COUNTS = constraints.nonnegative_integer


def two_modes(x, a, b):
    """Each pair of weights has places of its own. The second mode is a tenth as wide."""
    first, second = np.array([(0, 1), (0, 1000), (-30, 7), (1000, 1100), (-700, 1234)]).T
    return jnp.logaddexp(a - (x - first) ** 2 / 2, b - ((x - second) * 10) ** 2 / 2)


# A formula with two parameters, its support, its log normaliser, and pairs at which to try it.
LAWS = {
    "normal": (
        lambda x, a, b: -(((x - a) / b) ** 2) / 2,
        constraints.real,
        lambda a, b: jnp.log(b * np.sqrt(2 * np.pi)),
        [(0, 1), (1e4, 1e-2), (0, 1e-8), (-3e7, 1e6)],
    ),
    "gamma": (
        lambda x, a, b: (a - 1) * jnp.log(x) - b * x,
        constraints.positive,
        lambda a, b: gammaln(a) - a * jnp.log(b),
        [(0.05, 1), (2, 1e-9), (1e4, 1e5)],
    ),
    "poisson": (
        lambda x, a, b: x * jnp.log(a * b) - gammaln(x + 1),
        COUNTS,
        lambda a, b: a * b,
        [(1e-3, 1), (3, 1), (70, 1), (400, 25)],
    ),
    "cauchy": (
        lambda x, a, b: -jnp.log1p(((x - a) / b) ** 2),
        constraints.real,
        lambda a, b: jnp.log(np.pi * b),
        [(0, 1), (1000, 0.5), (-5, 1e4)],
    ),
    "two modes": (
        two_modes,
        constraints.real,
        lambda a, b: jnp.log((jnp.exp(a) + jnp.exp(b) / 10) * np.sqrt(2 * np.pi)),
        [(1, 3)] * 5,
    ),
    "beta": (
        lambda x, a, b: (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x),
        constraints.unit_interval,
        lambda a, b: gammaln(a) + gammaln(b) - gammaln(a + b),
        [(0.1, 1), (1, 1), (300, 3)],
    ),
    "von Mises": (
        lambda x, a, b: b * jnp.cos(x - a),
        constraints.circular,
        lambda a, b: jnp.log(2 * np.pi * i0e(b)) + b,
        [(0, 0.1), (3, 2), (-3.14, 500)],
    ),
    "geometric": (
        lambda x, a, b: -(x - 2) * a / b,
        constraints.integer_greater_than(2),
        lambda a, b: -jnp.log(-jnp.expm1(-a / b)),
        [(1, 1), (1, 30), (1, 1e6)],
    ),
    "binomial": (
        lambda x, a, b: x * jnp.log(a / b) - gammaln(x + 1) - gammaln(2001 - x),
        constraints.integer_interval(0, 2000),
        lambda a, b: 2000 * jnp.log1p(a / b) - gammaln(2001.0),
        [(1, 1), (1, 1e4), (1e4, 1)],
    ),
    "table": (
        lambda x, a, b: a * jnp.array([0.0, 1.0, 5.0])[x - 1] + b,
        constraints.integer_interval(1, 3),
        lambda a, b: jnp.log(1 + jnp.exp(a) + jnp.exp(5 * a)) + b,
        [(1, 1), (-2, 100)],
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[pytest.mark.slow] * (i > 2)) for i, one in enumerate(LAWS)]
)
@precision()
def test_the_normaliser_and_two_derivatives(name):
    formula, support, closed, pairs = LAWS[name]

    def found(a, b):
        return sml.Normalized(lambda x: formula(x, a, b), support).log_normaliser

    def derivatives(function):
        """Along a line on which the mode moves by about its width, or less."""
        pair = np.array(pairs, float).T
        step = np.array([np.abs(pair).min(0), pair[1]]) / np.sqrt(1 + np.abs(closed(*pair)))

        def slope(t):
            return jax.jvp(lambda t: function(*(pair + t * step)), (t,), (1.0,))

        (value, first), (_, second) = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
        return np.array([value, first, second])

    gaps = np.abs(derivatives(found) - derivatives(closed)).max(1)
    assert (gaps < [1e-6, 1e-5, 1e-4]).all(), gaps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "support", "chance"),
    [
        (lambda y: (y == 180) | (y == 3650), COUNTS, stats.geom(1e-3).pmf([181, 3651]).sum()),
        (
            lambda y: y % 100 == 0,
            constraints.integer_interval(0, 15_999),
            stats.geom(1e-3).pmf(np.arange(1, 16_000, 100)).sum(),
        ),
        (lambda y: (y > 495) & (y < 496), constraints.positive, 0.999**495 - 0.999**496),
        (lambda y: jnp.abs(y - 495.5) < 0.5, constraints.positive, 0.999**495 - 0.999**496),
    ],
)
@precision()
def test_heaps_and_windows_between_the_nodes(chosen, support, chance):
    """An exponential law, in which the values with this `chance` are raised by h."""

    def log_z(h):
        return sml.Normalized(lambda y: y * np.log(0.999) + h * chosen(y), support).log_normaliser

    h = np.array([0.01, 5.0])
    value, slope = jax.jvp(log_z, (h,), (np.ones(2),))
    gain = 1 + chance * np.expm1(h)
    np.testing.assert_allclose(np.diff(value), np.diff(np.log(gain)), atol=1e-6)
    np.testing.assert_allclose(slope, chance * np.exp(h) / gain, atol=1e-5)


@pytest.mark.slow
@precision()
def test_heaps_too_many_to_visit_are_nan():
    law = sml.Normalized(lambda y: 3 * (y % 100 == 0) - y / 500, COUNTS)
    assert np.isnan([law.log_prob(2001), law.sample(jax.random.key(0))]).all()


@pytest.mark.slow
@precision()
def test_kinks_power_laws_and_bounds_that_are_arrays():
    laplace = sml.Normalized(lambda x: -jnp.abs(x - np.array([0, 3.3, -1e3])), constraints.real)
    np.testing.assert_allclose(laplace.log_normaliser, np.log(2), atol=1e-6)
    powers = np.array([1.7, 2, 4])
    zipf = sml.Normalized(lambda x: -powers * jnp.log(x), constraints.positive_integer)
    np.testing.assert_allclose(zipf.log_normaliser, np.log(special.zeta(powers)), atol=1e-6)

    def cut(low):
        return sml.Normalized(lambda x: -(x**2) / 2, constraints.greater_than(low)).log_prob(
            jnp.array(9.0)
        )

    low = np.array([-2.0, 0.0, 8.0])
    value, slope = jax.jvp(cut, (low,), (np.ones(3),))
    np.testing.assert_allclose(value, stats.truncnorm.logpdf(9, low, np.inf), atol=1e-6)
    np.testing.assert_allclose(slope, stats.norm.pdf(low) / stats.norm.sf(low), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "support"),
    [
        (lambda x, a: -(x**2) + a * x**3, constraints.real),
        (lambda x, a: -100 * a * jnp.log(x) - x, constraints.positive),
        (lambda x, a: -(2 - 100 * a) * jnp.log1p(x), COUNTS),
        (lambda x, a: -(x**2) / 2 + a * 100 * jnp.cos(1e4 * x), constraints.real),
    ],
)
@precision()
def test_an_integral_that_is_infinite_or_unresolved_is_nan(formula, support):
    found = sml.Normalized(lambda x: formula(x, np.array([0, 0.01])), support).log_prob(1)
    assert np.isnan(found).tolist() == [False, True]


def test_single_precision_broadcasting_and_draws():
    mean = np.array([[0.0], [500.0]])
    law = sml.Normalized(lambda x: -((x - mean) ** 2) / 2, constraints.real)
    values = mean + np.linspace(-2, 2, 12).reshape(4, 1, 3)
    assert law.batch_shape == (2, 1)
    np.testing.assert_allclose(law.log_prob(values), stats.norm.logpdf(values, mean), atol=1e-3)
    draws = law.sample(jax.random.key(0), (20_000,))
    assert draws.shape == (20_000, 2, 1)
    assert stats.kstest((draws - mean).ravel(), "norm").pvalue > 0.001


@pytest.mark.slow
@precision()
def test_draws_of_counts():
    rates = np.array([0.5, 40, 3000])
    law = sml.Normalized(lambda x: x * np.log(rates) - gammaln(x + 1), COUNTS)
    np.testing.assert_allclose([law.mean, law.variance], [rates, rates], 1e-6)
    draws = np.asarray(law.sample(jax.random.key(0), (20_000,)))
    shares = np.random.default_rng(0).random(draws.shape) * stats.poisson.pmf(draws, rates)
    assert (draws % 1 == 0).all()
    assert (
        stats.kstest((stats.poisson.cdf(draws, rates) - shares).ravel(), "uniform").pvalue > 0.001
    )


@pytest.mark.slow
def test_under_numpyros_own_inference():
    """A Poisson rate with a gamma prior, whose posterior is a gamma too."""
    y = np.random.default_rng(0).poisson(4.0, 50)
    exact = stats.gamma(2 + y.sum(), scale=1 / (1 + len(y)))

    def model(y=None):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        with numpyro.plate("rows", 50):
            law = sml.Normalized(lambda v: v * jnp.log(rate) - gammaln(v + 1), COUNTS)
            numpyro.sample("y", law, obs=y)

    key, chain = (
        jax.random.key(0),
        MCMC(NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False),
    )
    chain.run(key, y)
    rates = chain.get_samples()["rate"]
    assert abs(rates.mean() - exact.mean()) < 0.15 * exact.std()
    assert rates.std() == pytest.approx(exact.std(), 0.1)
    assert Predictive(model, {"rate": rates})(key)["y"].mean() == pytest.approx(exact.mean(), 0.02)
    guide = autoguide.AutoDelta(model)
    found = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO()).run(
        key, 500, y, progress_bar=False
    )
    assert guide.median(found.params)["rate"] == pytest.approx((1 + y.sum()) / (1 + len(y)), 1e-3)


def regression(y, x):
    b, power = numpyro.param("b", np.array([0.1, 0.0])), numpyro.param("power", 2.0)
    law = sml.Normalized(lambda v: -power * jnp.log1p((v - b[0] - b[1] * x) ** 2), constraints.real)
    numpyro.sample("y", law, obs=y)


@pytest.mark.slow
def test_a_fit_takes_the_exact_route():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = 20 + 3 * x + rng.standard_t(5, size=60) / np.sqrt(5)

    def loss(v):
        df = 2 * v[2] - 1
        return -stats.t.logpdf(y, df, v[0] + v[1] * x, df**-0.5).sum()

    result = sml.fit(regression, np.c_[y, x], given={"x": 1}, progress=False)
    assert result.converged
    assert "made of proper distributions" in str(result)
    found = [*result.params["b"], result.params["power"]]
    np.testing.assert_allclose(found, optimize.minimize(loss, [20, 3, 2]).x, atol=1e-3)
    assert result.predict([[1.0]]).mean.item() == pytest.approx(sum(found[:2]), abs=0.05)
    with pytest.raises(sml.ModelError, match=r"site 'y'.*Normalized site is NaN"):
        sml.fit(regression, np.c_[y, x], given={"x": 1}, init={"power": 0.4}, progress=False)


@pytest.mark.parametrize(
    ("formula", "support"), [(jnp.sin, constraints.simplex), (constraints.real, jnp.sin)]
)
def test_bad_arguments(formula, support):
    with pytest.raises(sml.ModelError, match="Normalized takes a function of one number"):
        sml.Normalized(formula, support)
