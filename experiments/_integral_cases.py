"""Densities whose integrals are known in closed form, by quadrature or by enumeration.

`poster` and `items` are NumPyro models, whose structure the library can read. The others are bare
log joints, which leave it only its general method. No exact answer uses the library.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpy.random import Generator
from numpyro.distributions import constraints
from scipy import special, stats

import sm_latent as sml
from tests import closed_forms
from tests.sampling import examples
from tests.supports import laws

from ._integral_checks import (
    EXACT_DRAWS,
    EXACT_SAMPLE,
    Check,
    Rows,
    impute,
    log_prob,
    predict,
    sample,
    two_moments,
)

ROWS, HARD_ROWS = 32, 12  # The second where each row has a normaliser or a law of its own.


class Case(NamedTuple):
    """A function that makes a new density, and the calls to check on it."""

    density: Callable[[], sml.Density]
    checks: list[Check]


def _density(
    log_joint: Callable, params: dict, like: Rows, given: list | None = None, **options: object
) -> Callable[[], sml.Density]:
    model = sml.Model.from_log_joint(log_joint, params, **options)
    return partial(sml.Density, model, params, like=like, given=given)


def _choose(points: np.ndarray, log_weights: np.ndarray, rng: Generator) -> np.ndarray:
    """Exact draws among `points` for each row of `log_weights`, with the draws' axis first."""
    chances = special.softmax(log_weights, axis=1)
    return np.stack([rng.choice(points, EXACT_DRAWS, p=row) for row in chances], axis=1)


def _hide(x: np.ndarray, counts: np.ndarray, rng: Generator) -> np.ndarray:
    """`x` with so many holes in each row, at random places."""
    ranks = rng.random(x.shape).argsort(1)
    return np.where(ranks < counts[:, None], np.nan, x)


def poster(rng: Generator) -> Case:
    """The rectified Gaussian of two columns and two positive latents, in its case a."""
    params = closed_forms.CASES["a"]
    exact = closed_forms.rectified_simulate(params, EXACT_SAMPLE, rng)
    x, grid = exact[:ROWS], np.arange(-2, 8, 0.01)
    table = _hide(x[:HARD_ROWS], np.ones(HARD_ROWS), rng)
    lines = np.where(np.isnan(table[:, None]), grid[:, None], table[:, None])
    along = np.stack([closed_forms.rectified_marginal(params, one).log_density for one in lines])
    mean, draws = special.softmax(along, axis=1) @ grid, _choose(grid, along, rng)
    checks = [
        sample(exact),
        log_prob(x, closed_forms.rectified_marginal(params, x).log_density),
        impute(table, mean[:, None].repeat(2, 1), draws[..., None]),
    ]
    return Case(partial(examples.rectified, params), checks)


def _rectified(params: dict) -> Callable[[], sml.Density]:
    def log_joint(p, x, z):
        return -(z["z"] @ z["z"] + (((x - p["W"] @ z["z"]) / p["sigma"]) ** 2).sum()) / 2

    columns, latents = params["W"].shape
    positive = {"z": sml.Latent(latents, constraints.positive)}
    return _density(log_joint, params, np.zeros((1, columns)), latents=positive)


def stiff(rng: Generator) -> Case:
    """Case a with so little noise that x and z pin each other."""
    params = {"W": closed_forms.CASES["a"]["W"], "sigma": 0.002}
    exact = closed_forms.rectified_simulate(params, EXACT_SAMPLE, rng)
    # The rows nearest to the cone's faces have the posteriors that its edges cut.
    depth = np.linalg.solve(params["W"], exact[:2000].T).min(0)
    x = np.vstack([exact[: ROWS - 8], exact[depth.argsort()[:8]]])
    values = closed_forms.rectified_marginal(params, x).log_density
    return Case(_rectified(params), [sample(exact), log_prob(x, values)])


def wide(rng: Generator) -> Case:
    """24 columns that lie close to a cone of 12 positive latents."""
    W, sigma = rng.normal(size=(24, 12)), 0.05
    params, across = {"W": W, "sigma": sigma}, np.linalg.svd(W)[0][:, 12:]
    exact = closed_forms.rectified_simulate(params, EXACT_SAMPLE, rng)
    x = exact[:HARD_ROWS]
    # The linear Gaussian's density, times the orthant's chance given x, over its chance before.
    covariance = np.linalg.inv(np.eye(12) + W.T @ W / sigma**2)
    orthant = stats.multivariate_normal(cov=covariance, seed=rng).cdf(x @ W @ covariance / sigma**2)
    values = closed_forms.linear_marginal(params, x).log_density + np.log(orthant * 2**12)
    checks = [sample(exact, lambda x: np.hstack([x, x**2, (x @ across) ** 2])), log_prob(x, values)]
    return Case(_rectified(params), checks)


def rbm(rng: Generator) -> Case:
    """Eight modes of unequal weights, at least seven deviations apart."""
    params = examples.separated_rbm_params()
    exact = closed_forms.rbm_simulate(params, EXACT_SAMPLE, rng)
    values = closed_forms.rbm_log_likelihood(params, exact[:ROWS])
    return Case(partial(examples.rbm, params), [sample(exact), log_prob(exact[:ROWS], values)])


def narrow(rng: Generator) -> Case:
    """A narrow mode with 70% of the mass, to which only one of the two rows of `like` points."""
    shares, means, scales = np.array([0.3, 0.7]), np.array([-3.0, 3.0]), np.array([1.0, 0.05])

    def log_joint(p, x, z):
        each = np.log(shares) + dist.Normal(p["means"], scales).log_prob(x[:, None]).sum(0)
        return jnp.logaddexp(*each)

    def features(x: np.ndarray) -> np.ndarray:
        """A row's mode, and its place and spread within that."""
        mode = (x.mean(1, keepdims=True) > 0).astype(int)
        within = (x - means[mode]) / scales[mode]
        return np.column_stack([mode, within.mean(1), (within**2).mean(1)])

    mode = rng.choice(2, (EXACT_SAMPLE, 1), p=shares)
    exact = means[mode] + scales[mode] * rng.normal(size=(EXACT_SAMPLE, 8))
    each = np.log(shares) + stats.norm.logpdf(exact[:ROWS, :, None], means, scales).sum(1)
    density = _density(log_joint, {"means": means}, np.array([[-2.99] * 8, [3.01] * 8]))
    return Case(
        density, [sample(exact, features), log_prob(exact[:ROWS], special.logsumexp(each, 1))]
    )


def bounded(rng: Generator) -> Case:
    """A positive column, one in an interval with a pole at its end, and an angle."""
    exact, shapes = examples.simulate_on_supports(EXACT_SAMPLE, rng), examples.SHAPES
    x = exact[:ROWS]
    values = (
        stats.gamma.logpdf(x[:, 0], shapes["gamma"], scale=50)
        + stats.beta.logpdf(x[:, 1], *shapes["beta"], 2, 3)
        + stats.vonmises.logpdf(x[:, 2], shapes["kappa"], np.pi)
    )
    return Case(partial(examples.on_supports, shapes, x), [sample(exact), log_prob(x, values)])


def simplex(rng: Generator) -> Case:
    """Dirichlet's law of four shares, one of which piles up at zero."""
    alpha = np.array([0.8, 1.5, 3.0, 6.0])
    exact = rng.dirichlet(alpha, EXACT_SAMPLE)
    x = exact[:ROWS]
    checks = [
        sample(exact, lambda x: np.hstack([two_moments(x), np.log(x)])),
        log_prob(x, stats.dirichlet(alpha).logpdf(x.T)),
    ]
    return Case(partial(sml.Density, laws.dirichlet(4), {"alpha": alpha}, like=x), checks)


def funnel(rng: Generator) -> Case:
    """Three columns whose log scale is a latent, which follows a covariate."""

    def log_joint(p, x, z, c):
        prior = ((z["z"] - p["slope"] * c[0]) / 0.7) ** 2
        return -(prior + x @ x * jnp.exp(-2 * z["z"])) / 2 - 3 * z["z"]

    c = rng.normal(size=(HARD_ROWS, 1))
    scales = np.exp(rng.normal(c, 0.7, (EXACT_DRAWS, HARD_ROWS, 1)))
    exact = scales * rng.normal(size=(EXACT_DRAWS, HARD_ROWS, 3))
    z, step = np.linspace(-10, 10, 2001, retstep=True)
    given_z = stats.norm.logpdf(exact[0, ..., None], 0, np.exp(z)).sum(1)
    values = special.logsumexp(stats.norm.logpdf(z, c, 0.7) + given_z, 1) + np.log(step)
    table = np.hstack([exact[0], c])
    density = _density(log_joint, {"slope": 1.0}, table, [3], latents={"z": sml.Latent(())})
    return Case(density, [log_prob(table, values), predict(table, np.zeros((HARD_ROWS, 3)), exact)])


def tilted(rng: Generator) -> Case:
    """Two noisy copies of a positive latent that a covariate tilts, with holes."""

    def log_joint(p, x, z, c):
        return p["tilt"] * c[0] * z["z"] - z["z"] ** 2 / 2 - (((x - z["z"]) / 0.7) ** 2).sum() / 2

    def law(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and draws of x, where z has these weights."""
        mean = special.softmax(log_weights, axis=1) @ z
        noise = rng.normal(0, 0.7, (EXACT_DRAWS, HARD_ROWS, 2))
        return mean[:, None].repeat(2, 1), _choose(z, log_weights, rng)[..., None] + noise

    c, z = rng.normal(0, 1.5, (HARD_ROWS, 1)), np.arange(0.0005, 14, 0.001)
    prior = special.log_softmax(c * z - z**2 / 2, axis=1)
    mean, exact = law(prior)
    x = _hide(exact[0], np.resize([1, 0, 1, 1, 0, 2], HARD_ROWS), rng)
    joint = prior + np.nansum(stats.norm.logpdf(x[..., None], z, 0.7), axis=1)
    table, positive = np.hstack([x, c]), {"z": sml.Latent((), constraints.positive)}
    checks = [
        log_prob(table, special.logsumexp(joint, 1)),
        predict(table, mean, exact),
        impute(table, *law(joint)),
    ]
    return Case(_density(log_joint, {"tilt": 1.0}, table, [2], latents=positive), checks)


def ising(rng: Generator) -> Case:
    """A network of 19 binary items. Its rows lack from none of them to all but one."""
    size = 19
    params, coupling = laws.ising_params(size, rng), np.zeros((size, size))
    coupling[np.triu_indices(size, 1)] = params["coupling"]
    states = (np.arange(2**size)[:, None] >> np.arange(size) & 1).astype(np.int8)
    log_p = special.log_softmax(((params["field"] + states @ coupling) * states).sum(1))
    exact = rng.choice(states, EXACT_SAMPLE, p=np.exp(log_p)).astype(float)
    table = _hide(exact[:HARD_ROWS], np.array([0, 0, 0, 0, 1, 3, 6, 10, 14, 16, 17, 18]), rng)
    values, means, draws = [], [], []
    for row in table:
        agrees = ((states == row) | np.isnan(row)).all(1)
        chances = special.softmax(log_p[agrees])
        values.append(special.logsumexp(log_p[agrees]))
        means.append(chances @ states[agrees])
        draws.append(rng.choice(states[agrees], EXACT_DRAWS, p=chances))
    checks = [
        sample(exact, lambda x: np.hstack([x, x * np.roll(x, 1, axis=1)])),
        log_prob(table, np.array(values)),
        impute(table, np.array(means), np.stack(draws, axis=1)),
    ]
    return Case(partial(sml.Density, laws.ising(size), params, like=exact[:ROWS]), checks)


def counts(rng: Generator) -> Case:
    """A Conway-Maxwell-Poisson regression, whose means run from under 1 to over 100."""
    params, c = {"a": 1.0, "b": 1.2, "nu": 0.7}, np.linspace(-2, 2, ROWS)
    table, log_p = laws.conway_rows(params, c, rng), laws.conway_law(params, c)
    mean, exact = np.exp(log_p) @ laws.COUNTS, _choose(laws.COUNTS, log_p, rng)
    checks = [
        log_prob(table, log_p[np.arange(ROWS), table.y]),
        predict(table, mean[:, None], exact[..., None]),
    ]
    return Case(partial(sml.Density, laws.CONWAY, params, like=table, given=["c"]), checks)


def mixed(rng: Generator) -> Case:
    """A real column, a binary one and a direction, which one latent ties together."""
    params = laws.MIXED_PARAMS
    exact = laws.mixed_rows(params, EXACT_SAMPLE, rng).astype(float)
    x, table = exact[:ROWS], exact[:HARD_ROWS].copy()
    table[["y", "yes"]] = _hide(table.to_numpy()[:, :2], np.resize([1, 1, 2], HARD_ROWS), rng)

    # A missing y integrates to a constant, as if it sat at its mean. A missing `yes` is summed.
    z, (y, yes, *direction) = np.linspace(-12, 12, 4801), table.to_numpy().T[..., None]
    y = np.where(np.isnan(y), params["load"] * z, y)
    off, on = (laws.mixed_energy(params, y, value, direction, z) for value in (0, 1))
    log_weights = np.select([yes == 0, yes == 1], [off, on], np.logaddexp(off, on))

    def means_given(z: np.ndarray) -> np.ndarray:
        chance = special.expit(params["bias"] + params["slope"] * z)
        return np.stack([params["load"] * z, chance, 0 * z, 0 * z], axis=-1)

    draws = means_given(_choose(z, log_weights, rng))
    draws[..., 0], draws[..., 1] = rng.normal(draws[..., 0]), rng.binomial(1, draws[..., 1])
    checks = [
        sample(exact.to_numpy()),
        log_prob(x, laws.mixed_log_prob(params, x.to_numpy())),
        impute(table, special.softmax(log_weights, axis=1) @ means_given(z), draws),
    ]
    return Case(partial(sml.Density, laws.mixed(), params, like=x), checks)


def items(rng: Generator) -> Case:
    """Twelve binary items and one trait, normalised as written. Rows lack up to eight answers."""
    size, (z, step) = 12, np.linspace(-8, 8, 1601, retstep=True)
    params = {"bias": rng.normal(size=size), "slope": rng.uniform(0.5, 2, size)}

    def chances(z: np.ndarray) -> np.ndarray:
        return special.expit(params["bias"] + params["slope"] * z[..., None])

    x = rng.binomial(1, chances(rng.normal(size=HARD_ROWS))).astype(float)
    table = _hide(x, np.resize([0, 1, 4, 8], HARD_ROWS), rng)
    given_z = (table == 1) @ np.log(chances(z)).T + (table == 0) @ np.log1p(-chances(z)).T
    joint = given_z + stats.norm.logpdf(z) + np.log(step)
    draws = rng.binomial(1, chances(_choose(z, joint, rng)))
    checks = [
        log_prob(table, special.logsumexp(joint, 1)),
        impute(table, special.softmax(joint, axis=1) @ chances(z), draws),
    ]
    return Case(partial(sml.Density, laws.item_model(size), params, like=x), checks)


CASES = {
    case.__name__: case
    for case in (
        *(poster, stiff, wide, rbm, narrow, bounded, simplex),
        *(funnel, tilted, ising, counts, mixed, items),
    )
}
