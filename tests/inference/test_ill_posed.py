"""Questions that score matching cannot answer are found before the search, and no others."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, param, sample
from numpyro.distributions import constraints

import sm_latent as sml
from sm_latent.data import read_table
from sm_latent.frontends import bind
from sm_latent.inference.findings import before_fitting
from sm_latent.inference.findings.holes import informative_holes
from sm_latent.inference.findings.sites import cancelled_factors, undeclared_covariates

ROWS = 2000
POSITIVE, UNIT = constraints.positive, constraints.unit_interval


def found(model, rows, objective=None, given=None):
    """All that is said of the model and the rows without a fit."""
    bound = bind(model, read_table(rows, missing=True, given=given).sample())
    findings = [*undeclared_covariates(bound), *cancelled_factors(bound)]
    findings += before_fitting(bound, objective or sml.Implicit())
    return dict([*findings, *informative_holes(bound)])


def bowl(support=None):
    """A model that leaves the rows to speak."""
    return sml.Model.from_log_joint(
        lambda p, x, z, *c: -p["a"] * jnp.sum(x**2), {"a": 1.0}, support=support
    )


def normal(rng, width):
    return rng.normal(size=(ROWS, width))


def unit_length(rng):
    x = normal(rng, 3) + 1
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def holed(x, lost):
    return np.column_stack([np.where(lost, np.nan, x[:, 0]), x[:, 1:]])


ILL_POSED = {
    "shares": ("tied columns", UNIT, lambda rng: rng.dirichlet([2, 5, 3, 4], ROWS)),
    "whole percentages": (
        "tied columns",
        POSITIVE,
        lambda rng: (100 * rng.dirichlet([2, 5, 3], ROWS)).round(),
    ),
    "a total": (
        "tied columns",
        None,
        lambda rng: normal(rng, 3) @ [[1, 0, 1, 0], *np.eye(4)[1::2]],
    ),
    "unit length": ("tied columns", None, unit_length),
    "a floor": ("cut data", POSITIVE, lambda rng: 1 + rng.exponential(3, ROWS)),
    "a ceiling": ("cut data", UNIT, lambda rng: 0.7 * rng.beta(3, 1, ROWS)),
    "no support": ("bounded data", None, lambda rng: rng.exponential(3, ROWS)),
    "holes by level": (
        "missing entries",
        None,
        lambda rng: holed(x := normal(rng, 3), x[:, 2] > 1),
    ),
    "holes by spread": (
        "missing entries",
        None,
        lambda rng: holed(x := normal(rng, 3), abs(x[:, 2]) > 1.5),
    ),
}
HEALTHY = {
    "normal": (None, lambda rng: normal(rng, 4) @ rng.normal(size=(4, 4))),
    "nearly collinear": (None, lambda rng: normal(rng, 2) @ [[1, 1], [0, 0.01]]),
    "rounded": (None, lambda rng: (3 * normal(rng, 3)).round(1)),
    "wide": (None, lambda rng: rng.normal(size=(150, 60))),
    "heavy tails": (None, lambda rng: rng.standard_t(1.5, (ROWS, 3))),
    "two modes": (None, lambda rng: normal(rng, 2) + 8 * (rng.random((ROWS, 1)) < 0.1)),
    "exponential": (POSITIVE, lambda rng: rng.exponential(3, (ROWS, 3))),
    "far from its bound": (POSITIVE, lambda rng: rng.gamma(40, 1, (ROWS, 2))),
    "log-normal": (POSITIVE, lambda rng: np.exp(normal(rng, 2) @ [[1, 0.7], [0, 0.7]])),
    "uniform": (UNIT, lambda rng: rng.random((ROWS, 3))),
    "small proportions": (UNIT, lambda rng: rng.beta(2, 10, (ROWS, 3))),
    "angles": (constraints.circular, lambda rng: rng.vonmises(0, 0.3, (ROWS, 2))),
    "random holes": (None, lambda rng: holed(normal(rng, 3), rng.random(ROWS) < 0.2)),
}


@pytest.mark.parametrize("case", ILL_POSED)
def test_rows_with_no_smooth_density_are_found(case):
    name, support, simulate = ILL_POSED[case]
    for seed in range(3):
        assert list(found(bowl(support), simulate(np.random.default_rng(seed)))) == [name]


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_rows_raise_nothing(case):
    support, simulate = HEALTHY[case]
    for seed in range(5):
        assert not found(bowl(support), simulate(np.random.default_rng(seed)))


def test_the_remedies_end_the_warnings():
    rng = np.random.default_rng(0)
    assert not found(bowl(constraints.greater_than(1)), 1 + rng.exponential(3, ROWS))
    assert not found(bowl(), unit_length(rng), sml.Denoising(0.1))
    x = normal(rng, 3)
    assert not found(bowl(), holed(x, x[:, 2] > 1), given=[2])


def test_an_edge_that_a_covariate_explains_is_not_the_columns_own():
    rng = np.random.default_rng(0)
    c = rng.exponential(size=(ROWS, 1))
    rows = np.hstack([c, c + 0.01 * normal(rng, 1)])
    assert "bounded data" in found(bowl(), rows[:, 1])
    assert not found(bowl(), rows, given=[0])


def regression(x):
    sample("wage", dist.Normal(param("b", 1.0) * x[0] + sample("z", dist.Normal())), obs=x[1])


def residual(x):
    sample("error", dist.Normal(), obs=x[1] - param("b", 1.0) * x[0])


def as_a_factor(x):
    factor("wage", -jnp.log1p((x[1] - param("a", 0.0) - param("b", 0.0) * x[0]) ** 2))


def ill_conditioned(x):
    factor("x", -((x[0] + x[1]) ** 2) - param("a", 1e-6, constraint=POSITIVE) * x[0] ** 2)


def both_modelled(x):
    sample("school", dist.Normal(), obs=x[0])
    regression(x)


def with_a_factor(x):
    factor("school", -(x[0] ** 4))
    regression(x)


def with_a_prior(x):
    sample("prior", dist.Normal(), obs=param("b", 1.0))
    both_modelled(x)


def with_a_constant(x):
    factor("constant", 3.0)
    with numpyro.plate("columns", 2):
        sample("x", dist.Normal(param("m", jnp.zeros(2))), obs=x)


@pytest.mark.parametrize(
    ("model", "name", "words"),
    [
        (regression, "covariate", "no density for column 'school'"),
        (residual, "covariate", "only 1 of the 2"),
        (as_a_factor, "covariate", "along a line in column 'school', column 'wage'"),
        (ill_conditioned, None, None),
        (with_a_prior, "prior", "['prior']"),
        (both_modelled, None, None),
        (with_a_factor, None, None),
        (with_a_constant, None, None),
    ],
)
def test_sites_that_do_not_mean_what_was_meant(model, name, words):
    rows = pd.DataFrame(normal(np.random.default_rng(0), 2), columns=["school", "wage"])
    findings = found(model, rows)
    assert list(findings) == ([name] if name else [])
    assert not name or words in findings[name]


def test_a_column_with_no_density_is_refused_or_spoils_a_named_objective():
    model = sml.Model.from_log_joint(lambda p, x, z: -((x[1] - p["m"]) ** 2) / 2, {"m": 0.0})
    rows = normal(np.random.default_rng(0), 2)
    with pytest.raises(sml.ModelError, match=r"no density for column 0.*`given=`.*`clusters=`"):
        sml.fit(model, rows)
    with pytest.warns(sml.FitWarning, match="no density for column 0"):
        result = sml.fit(model, rows, objective=sml.Implicit(), progress=False)
    assert "given=" in str(result)
    assert not result.converged
