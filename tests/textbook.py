"""Textbook models on random tables, from starts that know nothing of the data.

Each comes with its marginal log density, with any latent integrated out by hand. SciPy minimises
the objective of that in double precision, which gives an answer that owes nothing to the library.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro import factor, param, sample
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from scipy.optimize import minimize

import sm_latent as sml

ROWS = 1000
WRONG = 1.0  # Standard errors from the independent answer, in the worst direction.
CONSTRAINTS = {
    "s": constraints.positive,
    "t": constraints.positive,
    "k": constraints.positive,
    "L": constraints.lower_cholesky,
    "share": constraints.unit_interval,
}


def declare(**starts):
    return [
        param(name, start, constraint=CONSTRAINTS.get(name, constraints.real))
        for name, start in starts.items()
    ]


class Family(NamedTuple):
    """`simulate(rng)` gives rows of about unit size, and `shifts` says if the model has a mean."""

    model: Callable
    log_density: Callable
    simulate: Callable
    shifts: bool = True
    positive: bool = False


def observed(law, simulate, starts, **options):
    def model(x):
        sample("x", law(*declare(**starts)), obs=x)

    return Family(model, lambda p, x: law(*map(p.get, starts)).log_prob(x), simulate, **options)


def correlated(rng):
    """Three columns, with correlations of up to 0.999 in size."""
    r = (1 - 10 ** rng.uniform(-3, 0, 2)) * rng.choice([-1, 1], 2)
    e = rng.normal(size=(ROWS, 3))
    return np.c_[e[:, 0], r * e[:, :1] + np.sqrt(1 - r**2) * e[:, 1:]] * rng.uniform(0.5, 2, 3)


def random_effect(x):
    m, t, s = declare(m=0.0, t=1.0, s=1.0)
    sample("x", dist.Normal(sample("z", dist.Normal(m, t)), s), obs=x)


def one_factor(x):
    m, w, s = declare(m=np.zeros(4), w=np.full(4, 0.5), s=1.0)
    sample("x", dist.Normal(m + w * sample("z", dist.Normal()), s), obs=x)


def factor_log_density(x, w, s):
    log_volume = jnp.log(s**2 + w @ w) / 2 + (len(x) - 1) * jnp.log(s)
    return -(x @ x - (x @ w) ** 2 / (s**2 + w @ w)) / (2 * s**2) - log_volume


def mixture(x):
    m, s, share = declare(m=jnp.array([-1.0, 1.0]), s=jnp.ones(2), share=0.5)
    group = sample("group", dist.Categorical(jnp.array([share, 1 - share])))
    sample("x", dist.Normal(m[group], s[group]), obs=x)


def mixture_log_density(p, x):
    weights = jnp.array([p["share"], 1 - p["share"]])
    return jax.nn.logsumexp(dist.Normal(p["m"], p["s"]).log_prob(x) + jnp.log(weights))


def gamma_mixture(x):
    k, m, s = declare(k=5.0, m=0.0, s=1.0)
    sample("x", dist.Normal(m, s / jnp.sqrt(sample("z", dist.Gamma(k / 2, k / 2)))), obs=x)


def rectified(x):
    w, s = declare(w=np.array([0.5, 0.1]), s=1.0)
    z = sample("z", dist.ImproperUniform(constraints.positive, (), ()))
    factor("prior", -(z**2) / 2)
    sample("x", dist.Normal(w * z, s), obs=x)


def rectified_log_density(p, x):
    w, s = p["w"], p["s"]
    inside = jax.scipy.special.log_ndtr(x @ w / s / jnp.sqrt(s**2 + w @ w))
    return factor_log_density(x, w, s) + inside


def factor_rows(rng, z, columns, least_noise):
    loadings = rng.uniform(0.5, 2, columns) * rng.choice([-1, 1], columns)
    return z * loadings + least_noise ** rng.random() * rng.normal(size=(ROWS, columns))


PLAIN = {"m": 0.0, "s": 1.0}
STUDENT = observed(
    dist.StudentT, lambda rng: rng.standard_t(rng.uniform(1, 6), ROWS), {"k": 5.0} | PLAIN
)
FAMILIES = {
    "normal": observed(dist.Normal, lambda rng: rng.normal(size=ROWS), PLAIN),
    "logistic": observed(dist.Logistic, lambda rng: rng.logistic(size=ROWS), PLAIN),
    "Student": STUDENT,
    "gamma": observed(
        lambda k, s: dist.Gamma(k, 1 / s),
        lambda rng: rng.gamma(rng.uniform(0.7, 20), size=ROWS),
        {"k": 1.0, "s": 1.0},
        shifts=False,
        positive=True,
    ),
    "log-normal": observed(
        dist.LogNormal,
        lambda rng: rng.lognormal(0, rng.uniform(0.1, 1), ROWS),
        PLAIN,
        shifts=False,
        positive=True,
    ),
    "correlated normal": observed(
        lambda m, L: dist.MultivariateNormal(m, scale_tril=L),
        correlated,
        {"m": np.zeros(3), "L": np.eye(3)},
    ),
    "mixture": Family(
        mixture,
        mixture_log_density,
        lambda rng: rng.normal(size=ROWS) + rng.uniform(3, 8) * (rng.random(ROWS) < 0.35),
    ),
    "random effect": Family(
        random_effect,
        lambda p, x: factor_log_density(x - p["m"], jnp.full(3, p["t"]), p["s"]),
        lambda rng: rng.normal(size=(ROWS, 1)) + 0.03 ** rng.random() * rng.normal(size=(ROWS, 3)),
    ),
    "factor": Family(
        one_factor,
        lambda p, x: factor_log_density(x - p["m"], p["w"], p["s"]),
        lambda rng: factor_rows(rng, rng.normal(size=(ROWS, 1)), 4, 0.05),
    ),
    "Student by a gamma latent": STUDENT._replace(model=gamma_mixture),
    "rectified factor": Family(
        rectified,
        rectified_log_density,
        lambda rng: factor_rows(rng, np.abs(rng.normal(size=(ROWS, 1))), 2, 0.1),
        shifts=False,
    ),
}


class Trial(NamedTuple):
    family: str
    converged: bool
    distance: float  # In standard errors. NaN if the fit did not converge.
    steps: int
    findings: list[str]

    @property
    def wrong(self):
        return self.converged and not self.distance <= WRONG


def draw(number):
    """Scales and offsets run from 10⁻⁴ to 10⁶, and an offset is at most 10⁴ scales."""
    rng, name = np.random.default_rng([number, 9]), list(FAMILIES)[number % len(FAMILIES)]
    power = rng.uniform(-4, 6)
    offset = rng.choice([-1, 1]) * 10 ** rng.uniform(-4, min(6, power + 4)) * FAMILIES[name].shifts
    return name, offset + 10**power * FAMILIES[name].simulate(rng)


def with_warnings(call, *args, **options):
    """The result, and the messages of the library's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sml.FitWarning)
        result = call(*args, **options)
    return result, [str(one.message) for one in caught if one.category is sml.FitWarning]


def attempt(number, **options):
    name, x = draw(number)
    fit, told = with_warnings(
        sml.fit, FAMILIES[name].model, x, seed=number, progress=False, **options
    )
    climbed = "stage" in fit.history
    distance = (
        distance_to_minimum(FAMILIES[name], fit.params, x, climbed) if fit.converged else np.nan
    )
    return Trial(name, fit.converged, distance, len(fit.history), told)


def distance_to_minimum(family, params, x, likelihood=True):
    """Standard errors, in the worst direction, to the minimum that SciPy finds from `params`.

    That is of minus the log-likelihood, or else of the score-matching objective.
    """
    with jax.enable_x64(True):
        maps = {name: biject_to(CONSTRAINTS.get(name, constraints.real)) for name in params}
        start = ravel_pytree({name: maps[name].inv(jnp.array(params[name])) for name in params})[0]
        kernel = _derivatives(family.log_density, family.positive, _shapes(params), likelihood)

        def at(theta):
            return [np.asarray(part) for part in kernel(theta, x, np.median(x))]

        # In these coordinates the standard errors are about 1, whatever the data's units.
        start, (losses, gradients, hessian) = np.asarray(start), at(start)
        unit = np.where(np.diag(hessian) != 0, np.abs(np.diag(hessian)), np.inf) ** -0.5
        size = np.median((gradients.std(0) * unit)[unit > 0]) / np.sqrt(len(x))
        unit, origin = unit * size, losses.mean()
        found = minimize(
            lambda v: np.nan_to_num((at(start + unit * v)[0].mean() - origin) / size**2, nan=1e99),
            np.zeros(len(start)),
            method="trust-exact",
            jac=lambda v: at(start + unit * v)[1].mean(0) * unit / size**2,
            hess=lambda v: np.nan_to_num(at(start + unit * v)[2] * unit * unit[:, None] / size**2),
            options={"gtol": 1e-6, "maxiter": 300},
        ).x
        _, gradients, hessian = at(start + unit * found)
    pulled = np.linalg.lstsq((gradients * unit).T, unit * (hessian @ (unit * found)), 1e-9)[0]
    return float(len(x) * np.linalg.norm(pulled))


def _shapes(params):
    return tuple((name, np.shape(value)) for name, value in params.items())


@cache
def _derivatives(log_density, positive, shapes, likelihood):
    """Each row's loss and gradient, and the mean Hessian, in unconstrained parameters."""
    maps = {name: biject_to(CONSTRAINTS.get(name, constraints.real)) for name, _ in shapes}
    unravel = ravel_pytree({n: jnp.zeros(maps[n].inverse_shape(shape)) for n, shape in shapes})[1]

    def loss(theta, x, median):
        params = {name: maps[name](free) for name, free in unravel(theta).items()}
        if likelihood:
            return -log_density(params, x)
        score = jax.grad(log_density, 1)(params, x)
        curvature = jax.hessian(log_density, 1)(params, x).reshape(x.size, x.size).trace()
        if not positive:
            return (score**2).sum() / 2 + curvature
        h, slope = jax.value_and_grad(lambda x: x**2 / (median**2 + x**2))(x)
        return h * (score**2 / 2 + curvature) + slope * score

    def derivatives(theta, rows, median):
        def one(x):
            return *jax.value_and_grad(loss)(theta, x, median), jax.hessian(loss)(theta, x, median)

        # Four derivatives of a quadrature take gigabytes if all rows are held at once.
        losses, gradients, hessians = jax.lax.map(one, rows, batch_size=50)
        return losses, gradients, hessians.mean(0)

    return jax.jit(derivatives)
