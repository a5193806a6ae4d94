"""Time and peak memory of a default fit against the rows of a long table with uneven groups.

The model is a logistic regression with an intercept for each group. The groups' sizes follow a
power law from 1 to 1,000 with a mean of ten, and the rows are shuffled.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import special

from ._growth import against_slope_one, fit_apart
from ._output import save

ROWS, MEAN_SIZE, LARGEST = (10**4, 10**5, 10**6), 10, 1000
POWER = 1.74  # It gives the sizes about that mean.
TRUTH = {"intercept": -0.5, "slope": 1.0, "deviation": 0.8}
LIMIT = 900  # Seconds.


def model(y: Any, x: Any, group: Any) -> None:
    deviation = numpyro.param("deviation", 1.0, constraint=constraints.positive)
    with numpyro.plate("groups", ROWS[-1] // MEAN_SIZE):
        u = numpyro.sample("u", dist.Normal())
    line = numpyro.param("intercept", 0.0) + numpyro.param("slope", 0.0) * x
    numpyro.sample("y", dist.Bernoulli(logits=line + deviation * u[group]), obs=y)


def sizes(rows: int) -> np.ndarray:
    """Evenly spaced quantiles of the power law, with the rows that are over given to the least."""
    chances = np.arange(1, LARGEST + 1) ** -POWER
    quantiles = np.linspace(0, 1, rows // MEAN_SIZE)
    found = 1 + np.searchsorted(chances.cumsum()[:-1] / chances.sum(), quantiles)
    over = rows - found.sum()
    found[np.flatnonzero(found + np.sign(over) > 0)[: abs(over)]] += np.sign(over)
    return found


def simulate(rows: int) -> np.ndarray:
    rng, counts = np.random.default_rng(0), sizes(rows)
    group = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    x, u = rng.normal(size=len(group)), rng.normal(size=len(counts))
    logits = TRUTH["intercept"] + TRUTH["slope"] * x + TRUTH["deviation"] * u[group]
    return np.column_stack([rng.binomial(1, special.expit(logits)), x, group])


def main() -> None:
    costs, fits = [], []
    for rows in ROWS:
        options = {"given": {"x": 1, "group": 2}, "groups": 2}
        params, cost = fit_apart(model, simulate(rows), LIMIT, **options)
        print(f"{rows:,} rows: {cost}", flush=True)
        costs.append(cost)
        fits.append({"rows": rows, **cost._asdict(), "estimate": params})
    ratios = np.exp(np.diff(np.log([cost.seconds for cost in costs])))
    label = f"rows, in a tenth as many groups of 1 to {LARGEST:,}"
    figure = against_slope_one(label, "rows", ROWS, costs)
    save("groups", figure, {"truth": TRUTH, "time_ratios": ratios, "fits": fits})


if __name__ == "__main__":
    main()
