"""Two mixed models for the coverage experiment, and long tables from each.

The 100 groups have from 1 to 20 rows. Both models have an intercept for each group, and a covariate
that varies within groups.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import special

import sm_latent as sml

SIZES = np.geomspace(1, 20, 100).round().astype(int)
OPTIONS = (("given", {"x": 1, "group": 2}), ("groups", 2))
LOGISTIC = {"intercept": -0.5, "slope": 0.7, "deviation": 1.0}
DISPERSED = LOGISTIC | {"nu": 0.5}
SCORES = np.arange(7)
LOG_WAYS = np.log(special.comb(SCORES[-1], SCORES))


def _predictor(x: Any, group: Any) -> Any:
    deviation = numpyro.param("deviation", 0.5, constraint=constraints.positive)
    with numpyro.plate("groups", len(SIZES)):
        u = numpyro.sample("u", dist.Normal())
    return numpyro.param("intercept", 0.0) + numpyro.param("slope", 0.0) * x + deviation * u[group]


def logistic(y: Any, x: Any, group: Any) -> None:
    numpyro.sample("y", dist.Bernoulli(logits=_predictor(x, group)), obs=y)


def dispersed(y: Any, x: Any, group: Any) -> None:
    """A score out of six, with the Conway–Maxwell-binomial law (Kadane 2016)."""
    eta, log_ways = _predictor(x, group), numpyro.param("nu", 1.0) * LOG_WAYS
    law = sml.Normalized(lambda y: y * eta + log_ways[y], constraints.integer_interval(0, 6))
    numpyro.sample("y", law, obs=y)


def _design(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's true predictor, its covariate and its group."""
    group = rng.permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    x, u = rng.normal(size=len(group)), rng.normal(size=len(SIZES))
    eta = LOGISTIC["intercept"] + LOGISTIC["slope"] * x + LOGISTIC["deviation"] * u[group]
    return eta, x, group


def outcomes(rng: np.random.Generator) -> np.ndarray:
    eta, *covariates = _design(rng)
    return np.column_stack([rng.binomial(1, special.expit(eta)), *covariates])


def scores(rng: np.random.Generator) -> np.ndarray:
    eta, *covariates = _design(rng)
    logits = np.outer(eta, SCORES) + DISPERSED["nu"] * LOG_WAYS
    return np.column_stack([(logits + rng.gumbel(size=logits.shape)).argmax(1), *covariates])
