"""Priors in `fit`: the mode, the normal approximation, and what is refused."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, handlers, param, plate, sample
from numpyro.distributions import constraints, transforms
from scipy import optimize, stats

import sm_latent as sml
from sm_latent.data import read_table
from sm_latent.fitting.storage import container, priors
from sm_latent.frontends import bind
from tests.bayes import problems

fit = partial(sml.fit, progress=False)
RNG = np.random.default_rng(0)
X = RNG.normal(2, 1, 12)
TABLE = pd.DataFrame({"c": RNG.normal(size=12), "y": X})
PRIOR = {"m": dist.Normal(0, 0.5)}
PRECISION = len(X) + 4  # Of m, given X and PRIOR.


def one_row(x):
    sample("x", dist.Normal(param("m", 0.0)), obs=x)


def plated(x):
    m = sample("m", PRIOR["m"])
    with plate("rows", len(x)):
        sample("x", dist.Normal(m), obs=x)


def plateless(x):
    sample("x", dist.Normal(sample("m", PRIOR["m"])), obs=x)


def with_a_factor(x):
    m = sample("m", dist.ImproperUniform(constraints.real, (), ()))
    factor("prior", -2 * m**2)
    with plate("rows", 12):
        factor("x", -((x - m) ** 2) / 2)


LOG_JOINT = sml.Model.from_log_joint(lambda p, x, z: x * p["m"] - x**2 / 2, {"m": 0.0})


@pytest.mark.parametrize(
    ("model", "prior"),
    [
        (one_row, PRIOR),
        (LOG_JOINT, PRIOR),
        (plated, None),
        (plateless, None),
        (with_a_factor, None),
    ],
)
def test_each_way_to_write_a_prior_gives_the_conjugate_answer(model, prior):
    found = fit(model, X, prior=prior)
    row = found.summary().loc["m"]
    assert row.estimate == pytest.approx(X.sum() / PRECISION, abs=0.01)
    assert row.standard_error == pytest.approx(PRECISION**-0.5, rel=1e-3)
    assert "normal approximation" in row.note
    assert "Posterior-mode fit: converged" in str(found)


def test_frequencies_count_as_rows_and_a_constant_column_has_a_mode():
    def model(x):
        sample("x", dist.Bernoulli(param("p", 0.5)), obs=x)

    found = fit(model, np.zeros(2), frequencies=[7, 13], prior={"p": dist.Beta(3, 2)})
    assert found.params["p"] == pytest.approx(2 / 23, abs=2e-3)  # With no Jacobian.


def test_a_prior_narrows_a_constraint_and_its_edge_is_reported():
    with pytest.warns(sml.FitWarning, match="edge of the constraint of 'm'"):
        found = fit(one_row, X, prior={"m": dist.Uniform(-1, 0.5)})
    assert 0.49 < found.params["m"] < 0.5


def test_latents_are_integrated_out_of_the_mode():
    y, sigma = problems.SCHOOLS.y * 3, problems.SCHOOLS.sigma

    def loss(point):
        prior = stats.norm.logpdf(point[0], 0, 5) + stats.cauchy.logpdf(point[1], 0, 5)
        return -prior - stats.norm.logpdf(y, point[0], np.hypot(point[1], sigma)).sum()

    found = fit(problems.schools_model, problems.SCHOOLS.assign(y=y), given={"sigma": "sigma"})
    mode = optimize.minimize(loss, [0, 20], method="Nelder-Mead").x
    np.testing.assert_allclose([found.params["mu"], found.params["tau"]], mode, atol=0.3)


def test_a_familys_priors_are_on_what_users_see_and_count_each_edge_once():
    rows = np.abs(RNG.normal(5, 3, (30, 3)))
    prior = {"edges": dist.Normal(0.1, 2), "diagonal": dist.Uniform(1, 3)}
    bound = bind(sml.families.TruncatedGaussianGraph(), read_table(rows).sample(), prior=prior)
    theta = RNG.normal(size=9)
    params = bound.export(bound.space.params(theta))
    assert ((params["diagonal"] > 1) & (params["diagonal"] < 3)).all()
    edges = stats.norm.logpdf(params["edges"][np.triu_indices(3, 1)], 0.1, 2).sum()
    assert bound.log_prior(jnp.asarray(theta)) == pytest.approx(edges - 3 * np.log(2), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": {"n": dist.Normal()}}, r"keys among \['m'\], not \['n'\]"),
        ({"prior": dist.Normal()}, "must be a dict"),
        ({"prior": {"m": dist.Normal().expand([2])}}, r"prior of 'm' has the batch shape \(2,\)"),
        ({"prior": {"m": dist.Dirichlet(np.ones(2))}}, "prior of 'm' has the batch shape"),
        ({"prior": {"m": dist.Poisson(1.0)}}, "prior of 'm' must be a continuous"),
        ({"prior": {"m": stats.norm()}}, "prior of 'm' must be a continuous NumPyro"),
        ({"prior": {"m": dist.HalfNormal()}}, "'m' starts on or beyond the edge of its prior"),
        ({"prior": {"m": dist.HalfNormal()}, "init": {"m": -1}}, "'m' is -1.0, which is on or"),
        ({"objective": sml.Implicit()}, "is no likelihood"),
        ({"penalty": sml.L1(1)}, "Write it as a prior"),
        ({"clusters": np.arange(12) // 2}, "`groups=`"),
        ({"lags": 1}, "`lags` say"),
        ({"weights": np.arange(1, 13)}, "`frequencies=`"),
    ],
)
def test_what_is_no_posterior_is_refused(options, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(one_row, X, **{"prior": PRIOR} | options)


def discrete(c, y):
    sample("y", dist.Normal(sample("k", dist.Poisson(2.0)) * c), obs=y)


def prior_from_the_data(c, y):
    sample("y", dist.Normal(sample("k", dist.Normal(y.mean(), 1)) * c), obs=y)


def prior_from_the_count(c, y):
    sample("y", dist.Normal(sample("k", dist.Normal(0, len(y) ** -0.5)) * c), obs=y)


def centred_inside(c, y):
    sample("y", dist.Normal(sample("k", dist.Normal()) * (c - c.mean())), obs=y)


def tempered(c, y):
    k = sample("k", dist.Normal())
    with handlers.scale(scale=0.25):
        sample("y", dist.Normal(k * c), obs=y)


def from_outside(c, y):
    sample("y", dist.Normal(sample("k", dist.Normal()) * c + X), obs=y)


def bare_scale(c, y):
    k = sample("k", dist.Normal(0, param("s", 1.0, constraint=constraints.positive)))
    with plate("rows", len(y)):
        sample("y", dist.Normal(k * c), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (discrete, "'k' lies outside .* cannot be discrete"),
        (prior_from_the_data, "prior of 'k' depends on the rows"),
        (prior_from_the_count, "prior of 'k' depends on the rows, on their number"),
        (centred_inside, "'y' links the rows"),
        (tempered, "'y' is scaled"),
        (from_outside, "entry for each row of the table"),
        (bare_scale, "'k' lies outside .* a `param` with no prior"),
    ],
)
def test_a_model_that_one_row_would_misread_is_refused(model, message):
    with pytest.raises(sml.ModelError, match=message):
        fit(model, TABLE, given={"c": "c"})


def test_priors_that_would_count_twice_or_not_at_all_are_refused():
    def normalised_by_hand(x):
        m = sample("m", dist.Normal())
        factor("log Z", -12 * m**2 / 2)
        with plate("rows", 12):
            factor("x", x * m - x**2 / 2)

    with pytest.raises(sml.ModelError, match="'m' has a prior in the model, and another"):
        fit(plated, X, prior=PRIOR)
    with pytest.raises(sml.ModelError, match="Only `fit` takes priors"):
        sml.value_and_grad(plated, {"m": 0.0}, X)
    with pytest.raises(sml.ModelError, match="'log Z' is the normaliser"):
        fit(normalised_by_hand, X)


class Own(dist.Normal):
    """A distribution that is code."""


@pytest.mark.parametrize(
    "law",
    [
        dist.StudentT(3, 1, 2).expand([2]).to_event(1),
        dist.MultivariateNormal(np.ones(2), precision_matrix=np.array([[2, 1.0], [1, 3]])),
        dist.TransformedDistribution(dist.Normal().expand([2]), transforms.OrderedTransform()),
        dist.MixtureGeneral(dist.Categorical(np.ones(2) / 2), [dist.Normal(), dist.Cauchy()]),
        dist.TruncatedNormal(low=-1.0),
        dist.ImproperUniform(constraints.positive, (), ()),
    ],
    ids=lambda law: type(law).__name__,
)
def test_numpyros_distributions_are_saved_as_data(law, tmp_path):
    container.write(tmp_path / "laws.nc", {"prior": priors.describe_priors({"m": law})})
    back = priors.restore_priors(container.read(tmp_path / "laws.nc")["prior"], None)["m"]
    value = np.array([0.3, 1.7])
    assert type(back) is type(law)
    np.testing.assert_allclose(back.log_prob(value), law.log_prob(value), rtol=1e-6)


def test_a_loaded_fit_needs_the_priors_that_were_code_and_notices_others(tmp_path):
    fit(one_row, X, prior={"m": Own(0, 0.5)}).save(path := tmp_path / "fit.nc")
    with pytest.raises(sml.ModelError, match=r"were not saved: \['m'\]"):
        sml.load(path, one_row)
    with pytest.raises(sml.ModelError, match="its priors differ"):
        sml.load(path, one_row, prior={"m": Own(0, 2)})
    errors = sml.load(path, one_row, prior={"m": Own(0, 0.5)}).standard_errors
    assert errors["m"] == pytest.approx(PRECISION**-0.5, rel=1e-3)
