"""Chains keep their posterior, catch up when it moves, and lead fits to the exact minimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpyro import sample
from scipy import stats

import sm_latent as sml
from sm_latent._numbers import random_key
from sm_latent.data import read_table
from sm_latent.estimating import Request, Sweep
from sm_latent.frontends import bind
from sm_latent.posterior.frame import Frame
from sm_latent.posterior.moves import move
from tests import closed_forms as exact
from tests.example_models import as_closed_form, fit, rectified, slow
from tests.textbook import FAMILIES, Family, declare, distance_to_minimum

CASE_A = exact.rectified_simulate(exact.CASES["a"], 2000, 0)


def sweep_of(model, x):
    table = read_table(x)
    return Sweep.of(bind(model, table), table, sml.Implicit(), sml.HMC(), 0)


@pytest.mark.parametrize("engine", [sml.HMC(), slow(sml.NUTS())])
def test_transitions_keep_a_skewed_law_and_bring_back_a_stranded_chain(engine):
    joint = sweep_of(FAMILIES["random effect"].model, np.eye(3)).problem.joint
    law, count = stats.loggamma(0.7), 20_000

    def log_density(e):
        return (0.7 * e - jnp.exp(e)).sum()

    def one(key, epsilon):
        frame, current = Frame(jnp.zeros(1), jnp.eye(1)), log_density(epsilon)
        return move(joint, engine, log_density, frame, 0.9, key, epsilon, current, 1.0, False)[0]

    @jax.jit
    def walk(epsilon):
        keys = jax.random.split(jax.random.key(0), (8, count))
        return jax.lax.scan(lambda e, keys: (jax.vmap(one)(keys, e),) * 2, epsilon, keys)[1]

    start = law.rvs((count, 1), random_state=0).astype("float32")
    path = np.asarray(walk(start))[..., 0]
    assert np.corrcoef(start[:, 0], path[1])[0, 1] < 0.5
    assert min(stats.kstest(path[step], law.cdf).pvalue for step in (0, 7)) > 1e-3
    assert (np.abs(walk(np.full_like(start, 60))[1]) < 30).mean() > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_the_first_gradient_after_a_leap_in_the_parameters_is_right(seed):
    sweep = sweep_of(rectified, CASE_A)
    space, chains = sweep.bound.space, sweep.new_state()
    far = {"W": np.array([[3.0, -2], [1, 4]]), "sigma": 2.0, "r": -0.5}
    near = {"W": np.array([[1.1, 0.1], [0.3, 0.9]]), "sigma": 0.15, "r": 0.2}
    for index, params in enumerate([far, near]):
        theta = space.free({name: np.asarray(params[name]) for name in space.free_shapes})
        request = Request(theta, len(CASE_A), 2, by_row=True)
        seen, commit, _ = sweep.measure(request, chains, random_key(seed, index))
        chains = commit()

    def objective(at):
        params = as_closed_form(space.params(at["theta"]))
        return exact.rectified_marginal(params, CASE_A).objective

    answer = exact.central_differences(objective, {"theta": theta}, 1e-3)["theta"]
    error = np.linalg.norm(seen.roots.noise, axis=0) / np.sqrt(seen.rows)
    assert (np.abs(seen.gradient - answer) < 5 * error).all()
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(answer)


@pytest.mark.slow
def test_every_frame_of_many_positive_latents_comes_to_fit():
    """One row in a hundred without a frame makes the gradient ten times as noisy."""
    loadings = np.random.default_rng(1).normal(size=(64, 32)) / 8
    x = exact.rectified_simulate({"W": loadings, "Sigma": np.eye(32), "sigma": 0.25}, 1024, 0)
    sweep = sweep_of(sml.families.RectifiedGaussian(32, mean=False, noise="shared"), x)
    start = sweep.bound.space.free(sweep.bound.description.params)
    chains = sweep.new_state()
    commit = sweep.measure(Request(start, len(x)), chains, random_key(0, 0))[1]
    assert commit().chains[0].rows.fits[: len(x)].all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_long_first_order_steps_are_not_undone_by_lagging_rows(seed):
    x = exact.rectified_simulate(exact.CASES["c"], 2000, seed)
    result = fit(rectified, x, optimizer=optax.adam(0.1), seed=seed)
    best = exact.rectified_minimiser(exact.CASES["c"], x)
    assert result.converged
    assert exact.rectified_total_variation(as_closed_form(result.params), best, 80) < 0.01


def funnel(x):
    t, s = declare(t=1.0, s=1.0)
    z, v = sample("z", dist.Normal(jnp.zeros(3))), sample("v", dist.Normal())
    sample("x", dist.Normal(z * jnp.exp(t * v / 2), s), obs=x)


def funnel_rows(rng, rows):
    widths = np.exp(0.75 * rng.normal(size=(rows, 1)))
    return widths * rng.normal(size=(rows, 3)) + rng.normal(0, 0.5, (rows, 3))


def sources(x):
    w, s = declare(w=np.eye(2), s=0.7)
    sample("x", dist.Normal(w @ sample("z", dist.Laplace(jnp.zeros(2), 1.0)), s), obs=x)


def sources_log_density(p, x):
    """The second source is integrated in closed form, and the first on each side of its kink."""
    nodes, weights = np.polynomial.legendre.leggauss(60)
    first, (u, v), s = 6 * np.r_[nodes + 1, -nodes - 1], p["w"].T, p["s"]
    rest = x - first[:, None] * u
    slopes = (np.array([[1], [-1]]) * (rest @ v) / s**2 - 1) * s / jnp.sqrt(v @ v)
    second = jax.nn.logsumexp(slopes**2 / 2 + jax.scipy.special.log_ndtr(slopes), 0)
    own = np.log(np.tile(weights, 2)) - np.abs(first) - (rest**2).sum(1) / (2 * s**2)
    return jax.nn.logsumexp(own + second)


def sources_rows(rng, rows):
    return rng.laplace(size=(rows, 2)) @ [[1, -0.3], [0.5, 1]] + rng.normal(0, 0.5, (rows, 2))


HARD = {
    "Cauchy": FAMILIES["Student by a gamma latent"]._replace(
        simulate=lambda rng, rows: 1 + 2 * rng.standard_cauchy(rows)
    ),
    "Laplace sources": Family(sources, sources_log_density, sources_rows),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", HARD)
def test_hard_posteriors_lead_to_the_exact_minimiser(name, seed):
    x = HARD[name].simulate(np.random.default_rng(seed), 2000)
    result = fit(HARD[name].model, x, seed=seed, objective=sml.Implicit())
    assert result.converged
    # A quarter of a standard error, and the Monte Carlo error that is allowed in each direction.
    promised = np.hypot(0.25, 0.15) * np.sqrt(sum(map(np.size, result.params.values())))
    assert distance_to_minimum(HARD[name], result.params, x, likelihood=False) < promised


@pytest.mark.slow
def test_a_funnel_whose_gradient_is_too_noisy_claims_no_minimum():
    with pytest.warns(sml.FitWarning, match="noise hides the minimum"):
        result = fit(funnel, funnel_rows(np.random.default_rng(0), 500), objective=sml.Implicit())
    assert not result.converged
