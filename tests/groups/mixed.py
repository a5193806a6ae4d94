"""A linear mixed model as a user writes it, and its closed forms.

y = a + b·x + s·u[group] + noise·e, so a group's rows are jointly normal.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from scipy import optimize, stats

import sm_latent as sml

TRUTH = {"a": 3.0, "b": -1.0, "s": 1.5, "noise": 0.8}
READING = {"given": {"x": "x", "g": "g"}, "groups": "g"}


def positive(name, start=1.0):
    return numpyro.param(name, start, constraint=constraints.positive)


def effects(count=40):
    with numpyro.plate("groups", count):
        return numpyro.sample("u", dist.Normal())


def centre(x, g, count=40):
    return numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x + positive("s") * effects(count)[g]


def model(y, x, g):
    numpyro.sample("y", dist.Normal(centre(x, g), positive("noise")), obs=y)


def bare(y, x, g):
    """The same without the normaliser, which here is free of the latent."""
    numpyro.factor("y", -(((y - centre(x, g)) / positive("noise")) ** 2) / 2)


def table(sizes=(1, 2, 3, 4, 6) * 8, seed=0):
    """Shuffled, and with labels whose order is not that of the rows."""
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(len(sizes)), sizes)
    x, e = rng.normal(size=(2, len(codes)))
    u = rng.normal(size=len(sizes))[codes]
    y = TRUTH["a"] + TRUTH["b"] * x + TRUTH["s"] * u + TRUTH["noise"] * e
    frame = pd.DataFrame({"y": y, "x": x, "g": [f"site {7 * code % 101}" for code in codes]})
    return frame.sample(frac=1, random_state=seed)


def fit(own, rows, **options):
    return sml.fit(own, rows, progress=False, **READING | options)


def law(p, rows):
    """The mean and covariance of one group's y."""
    return p["a"] + p["b"] * rows.x.to_numpy(), p["s"] ** 2 + p["noise"] ** 2 * np.eye(len(rows))


def log_likelihood(p, rows):
    rows = rows.dropna()
    return stats.multivariate_normal(*law(p, rows)).logpdf(rows.y.to_numpy())


def hyvarinen(p, rows, blur=0.0):
    """The objective of one group. With `blur`, its mean when noise of that deviation is added."""
    mean, covariance = law(p, rows)
    precision = np.linalg.inv(covariance)
    score = precision @ (rows.y.to_numpy() - mean)
    return (score @ score + blur**2 * (precision**2).sum()) / 2 - np.trace(precision)


def minimum(loss, frame, penalty=lambda p: 0.0):
    """The estimates that minimise the mean of `loss` over rows, and their errors by group."""
    groups = [rows for _, rows in frame.groupby("g")]

    def losses(v):
        return np.array([loss(dict(zip(TRUTH, v, strict=True)), rows) for rows in groups])

    def slopes(v):
        return np.array([losses(v + h) - losses(v - h) for h in 1e-4 * np.eye(4)]).T / 2e-4

    def total(v):
        return losses(v).sum() / len(frame) + penalty(dict(zip(TRUTH, v, strict=True)))

    best = optimize.minimize(total, [*TRUTH.values()], method="BFGS", tol=1e-8).x
    hessian = [(slopes(best + h) - slopes(best - h)).sum(0) / 2e-3 for h in 1e-3 * np.eye(4)]
    moves = np.linalg.solve(hessian, slopes(best).T)
    errors = np.sqrt(moves.var(1, ddof=1) * len(groups))
    return pd.DataFrame({"estimate": best, "standard_error": errors}, list(TRUTH))


def maximum_likelihood(frame, **options):
    return minimum(lambda p, rows: -log_likelihood(p, rows), frame, **options)


def assert_agrees(result, exact, within=0.01, errors=0.01):
    """The estimates to so many standard errors, and those to this share."""
    assert result.converged
    gaps = (pd.Series(result.params, dtype=float) - exact.estimate) / exact.standard_error
    assert gaps.abs().max() < within, gaps
    if errors:
        found = result.summary().standard_error[exact.index]
        np.testing.assert_allclose(found, exact.standard_error, errors)


def posterior_of_u(p, rows):
    """The mean and the deviation, given one group's rows."""
    rows = rows.dropna()
    precision = 1 + len(rows) * (p["s"] / p["noise"]) ** 2
    total = (rows.y - p["a"] - p["b"] * rows.x).sum()
    return p["s"] * total / p["noise"] ** 2 / precision, precision**-0.5


def squared_slope(p):
    return p["b"] ** 2 / 4
