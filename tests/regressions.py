"""Random regressions on raw designs, each with an answer that owes nothing to the library.

That answer is Newton's, on an orthonormal basis of the design, with derivatives worked out by hand.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, param, sample
from numpyro.distributions import constraints
from scipy.special import expit

import sm_latent as sml
from tests.textbook import Trial, with_warnings

KINDS = "linear", "logistic", "Poisson"
# Few distinct sizes, so that problems share compiled code.
SIZES = 2, 6, 12, 30, 3, 6, 12, 80, 2, 30, 6, 12, 3, 30, 80, 250, 600, 1000
FORMS = list(itertools.product(KINDS, (True, False), ("Implicit", "Likelihood")))
PROBLEMS = len(SIZES) * len(FORMS)


def line(c):
    b = param("b", np.zeros(len(c) + 1))
    return b[0] + b[1:] @ c


def scale():
    return param("s", 1.0, constraint=constraints.positive)


def unnormalised(log_density, support):
    return sml.Model.from_numpyro(lambda y, c: factor("y", log_density(y, c)), support=support)


MODELS = {  # With and without the normaliser.
    "linear": (
        lambda y, c: sample("y", dist.Normal(line(c), scale()), obs=y),
        unnormalised(lambda y, c: -(((y - line(c)) / scale()) ** 2) / 2, constraints.real),
    ),
    "logistic": (
        lambda y, c: sample("y", dist.Bernoulli(logits=line(c)), obs=y),
        unnormalised(lambda y, c: y * line(c), constraints.boolean),
    ),
    "Poisson": (
        lambda y, c: sample("y", dist.Poisson(jnp.exp(line(c))), obs=y),
        unnormalised(
            lambda y, c: y * line(c) - jax.scipy.special.gammaln(y + 1),
            constraints.nonnegative_integer,
        ),
    ),
}


def years(rng, rows, room):
    return rng.integers(2021 - rng.choice([3, 20]), 2021, (rows, 1))


def polynomial(rng, rows, room):
    """A cubic in the calendar year, or a quartic in age."""
    low, high, degree = (1990, 2021, 3) if rng.random() < 0.5 else (18, 90, 4)
    return rng.integers(low, high, (rows, 1)).astype(float) ** np.arange(1, degree + 1)


def times(rng, rows, room):
    """Unix times, which span from five minutes to three years."""
    return 1.7e9 + rng.uniform(0, 10 ** rng.uniform(2.5, 8), (rows, 1))


def fixed_effects(rng, rows, room):
    levels = rng.integers(1, room + 1) + 1
    return np.eye(levels)[rng.permutation(rows) % levels, 1:]


def rare_levels(rng, rows, room):
    """Each holds three to eight rows."""
    sizes = rng.integers(3, 9, min(room, 5))
    codes = np.zeros(rows, int)
    codes[: sizes.sum()] = np.repeat(np.arange(len(sizes)) + 1, sizes)
    return np.eye(len(sizes) + 1)[rng.permutation(codes), 1:]


def near_copies(rng, rows, room):
    return rng.normal(size=(rows, 1)) + 10 ** rng.uniform(-7, -2) * rng.normal(size=(rows, 2))


def design(rng, rows, width):
    """The awkward kinds of columns in random order, and then plain ones in any units."""
    parts = [np.zeros((rows, 0))]
    for kind in rng.permutation(
        [years, polynomial, times, fixed_effects, rare_levels, near_copies]
    ):
        if room := width - sum(part.shape[1] for part in parts):
            parts.append(kind(rng, rows, room)[:, :room])
    room = width - sum(part.shape[1] for part in parts)
    parts.append((rng.normal(size=(rows, room)) + 3) * 10 ** rng.uniform(-3, 4, room))
    return np.hstack(parts)


def basis(c):
    """Orthonormal columns that span the design with its intercept."""
    return np.linalg.qr(np.column_stack([np.ones(len(c)), c - c.mean(0)]))[0]


def respond(rng, kind, c):
    """The model is not true: the noise is uneven, or the rows vary more than it allows."""
    rows, width = c.shape
    signal = np.tanh(basis(c)[:, 1:] @ rng.normal(size=width) * np.sqrt(rows / width))
    if kind == "linear":
        noise = rng.standard_t(6, rows) * np.exp(signal / 2)
        return 10 ** rng.uniform(-2, 4) * (rng.uniform(-20, 20) + 2 * signal + noise)
    signal += 0.3 * rng.normal(size=rows)
    y = rng.random(rows) < expit(signal) if kind == "logistic" else rng.poisson(np.exp(1 + signal))
    for column in c.T[np.isin(c, (0, 1)).all(0)]:  # A level with one outcome has no finite optimum.
        y[np.flatnonzero(column)[:2]] = 0, 1
    return y.astype(float)


def derivatives(kind, objective, y, t):
    """The first two of each row's loss in its linear predictor t."""
    if kind == "linear":
        return t - y, np.ones(len(y))
    if kind == "logistic":  # Score matching gives the likelihood here.
        return expit(t) - y, expit(t) * expit(-t)
    if objective == "Likelihood":
        return np.exp(t) - y, np.exp(t)
    # The loss is log(1 + p(y + 1) / p(y)) + log(1 + p(y - 1) / p(y)).
    up, down = np.exp(t) / (np.exp(t) + y + 1), y / (np.exp(t) + y)
    return up - down, up * (1 - up) + down * (1 - down)


def distance_to_minimum(kind, objective, y, c, b):
    """That of the coefficients b, in robust standard errors along the worst direction.

    It is infinite if the design separates some rows, so that there is no minimum.
    """
    q, t = basis(c), np.zeros(len(y))
    for _ in range(100):
        slope, bend = derivatives(kind, objective, y, t)
        step = q @ np.linalg.solve(q.T * bend @ q, q.T @ slope)
        t -= step if kind == "linear" else step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-9 * (1 + np.abs(t).max()):
            break
    else:
        return np.inf
    fitted = b[0] + b[1:] @ c.mean(0) + (c - c.mean(0)) @ b[1:]
    pull = q.T @ (bend * (fitted - t))
    return float(np.linalg.norm(np.linalg.lstsq(q.T * slope, pull)[0]))


def draw(number):
    """The form of the model and of the fit, the response, and the covariates."""
    rng, size = np.random.default_rng([number, 19]), SIZES[number // len(FORMS) % len(SIZES)]
    kind, normalised, objective = FORMS[number % len(FORMS)]
    c = design(rng, max(1000, 8 * size), size - 1)
    return kind, normalised, objective, respond(rng, kind, c), c


def fit(model, y, c, **options):
    given = list(range(1, c.shape[1] + 1))
    return sml.fit(model, np.column_stack([y, c]), given=given, progress=False, **options)


def attempt(number):
    kind, normalised, objective, y, c = draw(number)
    options = {"objective": getattr(sml, objective)(), "seed": number}
    result, told = with_warnings(fit, MODELS[kind][not normalised], y, c, **options)
    distance = distance_to_minimum(kind, objective, y, c, result.params["b"])
    family = f"{kind} regression, by {objective}"
    return Trial(family, result.converged, distance, len(result.history), told)
