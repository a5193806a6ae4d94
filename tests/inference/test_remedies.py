"""Each remedy that a message names is followed, and works for that model."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, param, sample
from numpyro.distributions import constraints
from scipy import special, stats

import sm_latent as sml
from tests.example_models import fit, gaussian
from tests.likelihood.problems import positive

pytestmark = pytest.mark.slow
NORMAL = np.random.default_rng(0).normal(size=(600, 2))


def normal(x):
    sample("x", dist.Normal(param("m", 0.0), positive("s")), obs=x)


def test_a_prior_in_place_of_a_factor_gives_the_posterior_mode():
    def plain(x):
        factor("x", -((x - param("m", 0.0)) ** 2).sum() / 8)

    def with_prior(x):
        plain(x)
        factor("prior", -(param("m") ** 2) / 2)

    x = 5 + 2 * NORMAL[:10]
    with pytest.warns(sml.FitWarning, match="For a prior, use `prior=`"):
        fit(with_prior, x)
    result = fit(plain, x, prior={"m": dist.Normal()})
    assert result.params["m"] == pytest.approx(x.sum() / (x.size + 4), abs=1e-3)


def test_a_declared_bound_mends_cut_data():
    def exponential(x):
        sample("x", dist.Exponential(positive("rate")), obs=x)

    x = 1 + np.random.default_rng(0).exponential(3, 2000)
    with pytest.warns(sml.FitWarning, match="stop abruptly.*`support=`"):
        fit(exponential, x)
    result = fit(sml.Model.from_numpyro(exponential, support=constraints.greater_than(1)), x)
    assert result.params["rate"] == pytest.approx(1 / (x.mean() - 1), rel=1e-3)


def test_a_declared_bound_mends_bounded_data():
    x = np.abs(NORMAL[:, 0])
    assert "bounded data" in fit(normal, x).diagnose()
    assert fit(sml.Model.from_numpyro(normal, support=constraints.positive), x).diagnose().ok


def test_a_discrete_support_mends_ties():
    x = NORMAL[:, 0].round()
    assert "ties" in fit(normal, x).diagnose()
    bare = sml.Model.from_log_joint(
        lambda p, x, z: p["a"] * x - p["b"] * x**2,
        {"a": 0.0, "b": 1.0},
        support=constraints.integer_interval(-9, 9),
    )
    assert fit(bare, x).diagnose().ok


def test_a_constraint_holds_up_a_collapsing_scale():
    def spike(floor):
        def model(x):
            s = param("s", 0.3, constraint=constraints.greater_than(floor))
            parts = dist.Normal(0.0, jnp.array([s, 1.0]))
            sample("x", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), parts), obs=x)

        return model

    x = NORMAL[:, 0] * (np.arange(600) % 2)
    with pytest.warns(sml.FitWarning, match="collapsing.*by its constraint"):
        assert not fit(spike(0.0), x).converged
    with pytest.warns(sml.FitWarning, match="edge of the constraint"):
        assert fit(spike(0.05), x).converged


def test_a_penalty_mends_separation():
    def logistic(y, c):
        sample("y", dist.Bernoulli(logits=param("b", 0.0) * c[0]), obs=y)

    c = np.sign(NORMAL[:, 0])
    with pytest.warns(sml.FitWarning, match="no finite optimum.*`penalty=`"):
        assert not fit(logistic, np.c_[c > 0, c], given=[1]).converged
    b = fit(logistic, np.c_[c > 0, c], given=[1], penalty=lambda p: p["b"] ** 2 / 200).params["b"]
    assert special.expit(-b) == pytest.approx(b / 100, rel=1e-2)


def test_a_forgotten_column_of_groups_is_sent_to_clusters():
    table = pd.DataFrame(NORMAL, columns=["a", "b"]).assign(patient=np.arange(600) // 20)
    for labels in (table.patient, "p" + table.patient.astype(str)):
        with pytest.raises(sml.DataError, match=r"(?s)'patient'.*`clusters=`"):
            fit(gaussian, table.assign(patient=labels))
        assert fit(gaussian, table.assign(patient=labels), clusters="patient").converged


def test_a_fixed_place_mends_a_change_point():
    def at(place):
        def model(y, c):
            sample("y", dist.Normal(param("b", 0.0) * (c[0] > place)), obs=y)

        return model

    t = np.linspace(0, 10, 600)
    train, test = (np.c_[2 * (t > 7) + noise, t] for noise in NORMAL.T)
    fits = {place: fit(at(place), train, given=[1]) for place in (6.0, 7.0, 8.0)}
    assert sml.compare(fits, test).index[0] == 7


def test_a_bound_that_differs_between_rows_is_met_by_the_distance_from_it():
    def model(gap, c):
        factor("life", dist.Weibull(positive("scale"), 2.0).log_prob(gap + c[0]))

    rng = np.random.default_rng(0)
    life, entry = stats.weibull_min.rvs(2, 0, 3, 600, random_state=rng), rng.uniform(0, 3, 600)
    life, entry = life[life > entry], entry[life > entry]
    model = sml.Model.from_numpyro(model, support=constraints.positive)
    found = fit(model, np.c_[life - entry, entry], given=[1]).params["scale"]
    assert found == pytest.approx(np.mean(life**2 - entry**2) ** 0.5, rel=1e-3)
