"""A Conway-Maxwell-Poisson regression: counts that vary more, or less, than Poisson's.

    p̃(y | dose) = λ^y / (y!)^ν,    log λ = intercept + slope · dose

ν = 1 is Poisson's law, and a larger one is narrower (Sellers and Shmueli 2010). The normaliser is
an infinite sum that differs from row to row.
"""

import numpy as np
import pandas as pd
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from scipy import special

import sm_latent as sml

TRUTH = {"intercept": 2.0, "slope": 0.8, "nu": 1.7}


def log_density(params, y, _, dose):
    return y * (params["intercept"] + params["slope"] * dose) - params["nu"] * gammaln(y + 1)


model = sml.Model.from_log_joint(
    log_density,
    {"intercept": 0.0, "slope": 0.0, "nu": 1.0},
    constraints={"nu": constraints.positive},
    support=constraints.nonnegative_integer,
)
given = {"dose": "dose"}


def simulate(rows, seed=0):
    rng, counts = np.random.default_rng(seed), np.arange(100)
    dose = rng.uniform(-2, 2, rows)
    log_rate = TRUTH["intercept"] + TRUTH["slope"] * dose[:, None]
    log_weights = counts * log_rate - TRUTH["nu"] * special.gammaln(counts + 1)
    y = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(1)
    return pd.DataFrame({"y": y, "dose": dose})


if __name__ == "__main__":
    print(sml.fit(model, simulate(4000), given=given, objective=sml.Likelihood()).summary())
    print("Truth:", TRUTH)
