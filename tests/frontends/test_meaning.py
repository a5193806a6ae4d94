"""A model means what it means to NumPyro and to its author, or it is refused with a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro import factor, handlers, param, plate, sample
from numpyro.distributions import constraints
from scipy import special, stats

import sm_latent as sml
from sm_latent._jax import evaluate, stage
from sm_latent._numbers import precision
from tests.example_models import fit

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=400)
LIVES, ENDS = RNG.exponential([[2], [4]], (2, 400))
SURVIVAL = pd.DataFrame({"time": np.minimum(LIVES, ENDS), "alive": LIVES > ENDS})
SPENDING = np.exp(NORMAL / 2) * (np.arange(400) % 4 > 0)


def positive(name, start=1.0):
    return param(name, start, constraint=constraints.positive)


@pytest.mark.parametrize("as_factor", [False, True])
def test_a_latent_has_no_density_outside_the_support_that_observes_it(as_factor):
    def model(x):
        z = sample("z", dist.ImproperUniform(constraints.real, (), ()))
        half = dist.HalfNormal()
        factor("half", half.log_prob(z)) if as_factor else sample("half", half, obs=z)
        sample("x", dist.Normal(param("m", 0.0) + z), obs=x)

    x = np.array([-1.0, 0.5, 2.0])
    found = sml.Density(model, {"m": 0.0}, like=x).log_prob(x)
    np.testing.assert_allclose(found, stats.skewnorm.logpdf(x, 1, scale=2**0.5), atol=0.005)


def test_a_mixture_has_the_union_of_its_parts_supports():
    def model(x):
        parts = [dist.TruncatedNormal(2.0, low=2.0), dist.TruncatedNormal(param("m", 0.0), low=0.0)]
        sample("x", dist.MixtureGeneral(dist.Categorical(np.array([0.3, 0.7])), parts), obs=x)

    x = np.array([0.5, 2.5])
    expected = 0.3 * stats.halfnorm.pdf(x, 2) + 0.7 * stats.halfnorm.pdf(x)
    np.testing.assert_allclose(sml.Density(model, {"m": 0.0}, like=x).log_prob(x), np.log(expected))


def test_a_mixture_is_fitted_though_some_rows_lie_outside_a_part():
    def model(x):
        share = param("share", 0.5, constraint=constraints.unit_interval)
        parts = [dist.Uniform(-3, -1), dist.Gamma(positive("shape"), positive("rate"))]
        weights = dist.Categorical(jnp.array([share, 1 - share]))
        sample("x", dist.MixtureGeneral(weights, parts, support=constraints.real), obs=x)

    rng = np.random.default_rng(0)
    above = rng.gamma(3, size=300)
    result = fit(model, np.append(rng.uniform(-3, -1, 100), above))
    shape, _, scale = stats.gamma.fit(above, floc=0)
    assert result.converged
    found = [result.params[name] for name in ("share", "shape", "rate")]
    np.testing.assert_allclose(found, [0.25, shape, 1 / scale], rtol=1e-3)


def censored(alive, time=None):
    law = dist.Exponential(positive("rate"))
    sample("time", dist.RightCensoredDistribution(law, censored=alive == 1), obs=time)


def test_censored_times_are_fitted_and_predicted_and_the_checks_say_that_they_cannot():
    result = fit(censored, SURVIVAL, given={"alive": "alive"}, held_out=SURVIVAL)
    rate = (~SURVIVAL.alive).sum() / SURVIVAL.time.sum()
    assert result.params["rate"] == pytest.approx(rate, rel=1e-4)
    expected = ~SURVIVAL.alive * np.log(rate) - rate * SURVIVAL.time
    np.testing.assert_allclose(result.log_prob(SURVIVAL), expected, atol=1e-3)
    np.testing.assert_allclose(result.predict(SURVIVAL[:9]).mean, 1 / rate, rtol=0.05)
    for check in (result.total_variation, lambda: sml.goodness_of_fit(result, SURVIVAL)):
        with pytest.raises(sml.ModelError, match="'time' is censored"):
            check()
    assert result.diagnose().ok
    assert np.isnan(sml.compare({"one": result}, SURVIVAL).total_variation.item())


def test_score_matching_does_not_claim_to_fit_them():
    with pytest.warns(sml.FitWarning, match="chance and not a density"):
        result = fit(censored, SURVIVAL, given={"alive": "alive"}, objective=sml.Implicit())
    assert not result.converged


@pytest.mark.slow
def test_censoring_by_intervals_is_the_remedy_for_rounding():
    def model(x):
        law = dist.IntervalCensoredDistribution(dist.Normal(0.0, positive("s")), False, False)
        sample("x", law, obs=x)

    x, grid = NORMAL.round()[:, None] + [-0.5, 0.5], np.linspace(0.8, 1.2, 401)
    heights = np.log(np.diff(special.ndtr(x / grid[:, None, None]))).sum((1, 2))
    result = fit(model, x)
    assert result.params["s"] == pytest.approx(grid[heights.argmax()], abs=1e-3)
    assert result.sample(2000).std() == pytest.approx(result.params["s"], rel=0.07)


def hurdle(x):
    gate = param("gate", 0.5, constraint=constraints.unit_interval)
    sample("x", dist.HurdleLogNormal(gate, param("m", 0.0), positive("s")), obs=x)


def test_a_hurdle_keeps_its_zeros():
    result, logs = fit(hurdle, SPENDING), np.log(SPENDING[SPENDING > 0])
    assert [*result.params.values()] == pytest.approx([0.25, logs.mean(), logs.std()], abs=1e-3)
    assert (result.sample(4000) == 0).mean() == pytest.approx(0.25, abs=0.03)
    mean = 0.75 * np.exp(logs.mean() + logs.var() / 2)
    assert result.predict(SPENDING[:1]).mean.item() == pytest.approx(mean, rel=0.04)
    assert result.diagnose().ok
    with pytest.raises(sml.ModelError, match="no density to integrate"):
        result.log_prob(SPENDING, method="annealing")


def test_chances_that_are_written_as_factors_are_refused():
    def survival(alive, time=None):
        factor("f", (1 - alive) * jnp.log(positive("rate")) - positive("rate") * time)

    def zeros(x):
        factor("f", jnp.where(x == 0, param("gate", 0.0), -x / positive("s")))

    for model, table, given in (survival, SURVIVAL, {"alive": "alive"}), (zeros, SPENDING, None):
        with pytest.raises(sml.ModelError, match=r"'f' gives some rows a chance.*Hurdle"):
            fit(sml.Model.from_numpyro(model, support=constraints.positive), table, given=given)


def test_a_site_that_observes_a_logarithm_is_refused():
    def model(x):
        sample("y", dist.Normal(param("m", 0.0)), obs=jnp.log(x))

    with pytest.raises(sml.ModelError, match="'y' observes a curved function"):
        fit(model, np.exp(NORMAL))


def test_rows_that_a_covariate_masks_out_do_not_count():
    def model(y, c):
        with handlers.mask(mask=c[0] == 1):
            sample("y", dist.Normal(param("m", 0.0), positive("s")), obs=y)

    result = fit(model, np.c_[NORMAL, NORMAL < 1], given=[1])
    assert result.params["s"] == pytest.approx(NORMAL[NORMAL < 1].std(), abs=1e-3)


def test_a_scale_by_a_covariate_is_refused_and_a_precision_is_not():
    def scaled(y, c):
        with handlers.scale(scale=c[0]):
            sample("y", dist.Normal(param("m", 0.0)), obs=y)

    def precise(y, c):
        sample("y", dist.Normal(param("m", 0.0), 1 / jnp.sqrt(c[0])), obs=y)

    table = np.c_[NORMAL, LIVES]
    with pytest.raises(sml.ModelError, match="'y' is scaled by a covariate"):
        fit(scaled, table, given=[1])
    found = fit(precise, table, given=[1]).params["m"]
    assert found == pytest.approx(np.average(NORMAL, weights=LIVES), abs=1e-4)


def test_a_latent_that_a_covariate_indexes_is_refused_and_a_loading_is_not():
    def shared(y, group):
        with plate("groups", 4):
            u = sample("u", dist.Normal())
        sample("y", dist.Normal((positive("t") * u)[group]), obs=y)

    def own(y, group):
        means = param("a", np.zeros(4)) + sample("z", dist.Normal(0, 0.1).expand([2])).sum()
        sample("y", dist.Normal(means[group]), obs=y)

    table, given = np.c_[NORMAL, np.arange(400) % 4], {"group": 1}
    with pytest.raises(sml.ModelError, match="indexes the latent 'u'"):
        fit(shared, table, given=given)
    sml.Stepper(own, table, given=given)


def rated(y, c):
    cuts = param("cuts", np.array([-1.0, 1.0]), constraint=constraints.ordered_vector)
    sample("y", dist.OrderedLogistic(param("b", 0.0) * c[0], cuts), obs=y)


def test_an_order_is_the_declared_one_and_plain_text_has_none():
    codes, words = np.digitize(NORMAL + RNG.logistic(size=400), [-1, 1]), ["low", "middle", "high"]

    def slope(y, frame=pd.DataFrame):
        return fit(rated, frame({"y": y, "c": NORMAL}), given=["c"]).params["b"]

    expected, text = slope(codes), np.array(words)[codes]
    for labels in (words, [3, 2, 1], [10, 20, 50]):
        assert slope(pd.Categorical.from_codes(codes, labels, ordered=True)) == expected
    assert slope(pl.Series(text, dtype=pl.Enum(words)), pl.DataFrame) == expected
    for y in (text, pd.Categorical(text)):
        with pytest.raises(sml.DataError, match=r"merely sorted.*ordered=True"):
            slope(y)


def test_complex_numbers_and_debugging_calls_do_no_harm():
    def chain(x):
        jax.debug.print("{}", x)
        factor("f", param("k", 1.0) * jnp.exp(1j * x[1:] - 1j * x[:-1]).real.sum())

    steps = RNG.vonmises(0, 2, (400, 5))
    model = sml.Model.from_numpyro(chain, support=constraints.circular)
    x = (steps.cumsum(1) + RNG.uniform(0, 7, (400, 1))) % (2 * np.pi)
    assert fit(model, x).params["k"] == pytest.approx(2, abs=0.25)


@precision()
def test_incomplete_gamma_and_beta_functions_have_second_derivatives():
    v, h = np.array([2.5, 1.5, 0.6]), 1e-4 * np.eye(3)
    for ours, theirs in (
        (lambda v: jax.scipy.special.gammainc(v[0], v[1]), lambda v: special.gammainc(*v[:2])),
        (lambda v: jax.scipy.special.gammaincc(v[0], v[1]), lambda v: special.gammaincc(*v[:2])),
        (lambda v: jax.scipy.special.betainc(*v), lambda v: special.betainc(*v)),
    ):
        signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
        expected = [
            [sum(s * t * theirs(v + s * a + t * b) for s, t in signs) for a in h] for b in h
        ]
        found = evaluate(jax.hessian(stage(ours, v)), v)
        np.testing.assert_allclose(found, np.array(expected) / 4e-8, atol=1e-5)


def test_a_normaliser_with_no_derivative_is_refused_by_name():
    def model(x):
        s = positive("s")
        log_z = jax.pure_callback(np.log, s, s, vmap_method="sequential")
        factor("f", -((x / s) ** 2) / 2 - log_z)

    with pytest.raises(sml.ModelError, match="part of a normaliser, leave it out"):
        fit(model, NORMAL)


def test_a_weight_on_a_log_density_is_refused():
    def weighted(y, c):
        factor("f", c[0] * dist.Normal(param("m", 0.0), positive("s")).log_prob(y))

    with pytest.raises(sml.ModelError, match="covariate 1 multiplies a normalised"):
        fit(weighted, np.c_[NORMAL, LIVES], given=[1])


def test_a_truncation_by_a_factor_is_refused_and_one_by_the_support_is_right():
    def plain(x):
        sample("x", dist.Poisson(positive("rate")), obs=x)

    def corrected(x):
        plain(x)
        factor("cut", -jnp.log1p(-jnp.exp(-positive("rate"))))

    x = np.random.default_rng(1).poisson(1.0, 500)
    with pytest.raises(sml.ModelError, match=r"\['cut'\] depend on no modelled.*`support=`"):
        fit(corrected, x[x > 0])
    model = sml.Model.from_numpyro(plain, support=constraints.positive_integer)
    rate = fit(model, x[x > 0]).params["rate"]
    assert rate / -np.expm1(-rate) == pytest.approx(x[x > 0].mean(), abs=1e-3)


def test_censoring_may_follow_from_the_value_itself():
    def tobit(x):
        sample("x", dist.LeftCensoredDistribution(dist.Normal(param("m", 1.0)), x <= 0), obs=x)

    x = NORMAL.clip(0)
    data = stats.CensoredData(x[x > 0], left=x[x <= 0])
    expected = stats.norm.fit(data, fscale=1)[0]
    assert fit(tobit, x).params["m"] == pytest.approx(expected, abs=1e-3)
