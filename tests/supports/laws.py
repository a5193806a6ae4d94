"""Models with no normaliser, and their laws worked out in NumPy and SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.flatten_util import ravel_pytree
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from scipy import optimize, special, stats

from sm_latent import Latent, Model


def ising(size, support=constraints.boolean):
    upper = np.triu_indices(size, 1)

    def log_joint(p, x, z):
        return p["field"] @ x + p["coupling"] @ jnp.outer(x, x)[upper]

    start = {"field": np.zeros(size), "coupling": np.zeros(len(upper[0]))}
    return Model.from_log_joint(log_joint, start, support=support)


def ising_params(size, seed=0):
    rng, pairs = np.random.default_rng(seed), size * (size - 1) // 2
    return {"field": rng.normal(0, 0.5, size), "coupling": rng.normal(0, 1.5 / size**0.5, pairs)}


def ising_energy(params, x):
    first, second = np.triu_indices(x.shape[-1], 1)
    return x @ params["field"] + (x[..., first] * x[..., second]) @ params["coupling"]


def ising_law(params):
    """All states, and their log probabilities."""
    states = np.array(list(itertools.product([0.0, 1.0], repeat=len(params["field"]))))
    return states, special.log_softmax(ising_energy(params, states))


def ising_rows(params, count, rng):
    states, log_p = ising_law(params)
    return states[rng.choice(len(states), count, p=np.exp(log_p))]


def _conway(p, x, z, c):
    return x * (p["a"] + p["b"] * c[0]) - p["nu"] * gammaln(x + 1)


CONWAY = Model.from_log_joint(
    _conway, {"a": 0.0, "b": 0.0, "nu": 1.0}, support=constraints.nonnegative_integer
)
COUNTS = np.arange(3000)


def conway_law(p, c):
    """Log probabilities, with the axes (rows, `COUNTS`)."""
    energy = COUNTS * (p["a"] + p["b"] * c[:, None]) - p["nu"] * special.gammaln(COUNTS + 1)
    return special.log_softmax(energy, axis=1)


def conway_rows(p, c, rng):
    y = (np.exp(conway_law(p, c)).cumsum(1) < rng.random((len(c), 1))).sum(1)
    return pd.DataFrame({"y": y, "c": c})


def fisher(size):
    start = {"eta": np.zeros(size)}
    return Model.from_log_joint(lambda p, x, z: p["eta"] @ x, start, support=constraints.sphere)


def fisher_law(eta):
    return stats.vonmises_fisher(eta / np.linalg.norm(eta), np.linalg.norm(eta))


def dirichlet(size):
    return Model.from_log_joint(
        lambda p, x, z: (p["alpha"] - 1) @ jnp.log(x),
        {"alpha": np.ones(size)},
        support=constraints.simplex,
    )


# A real column, a binary one, and a direction in the plane. `z` is normal or, if `hidden`, binary.
MIXED_PARAMS = {"load": 0.8, "slope": 1.1, "bias": -0.4, "pull": np.array([1.5, -0.5])}
MIXED_SUPPORT = {"yes": constraints.boolean, ("east", "north"): constraints.sphere}


def mixed_energy(p, y, yes, direction, z):
    along = (p["pull"][0] + p["pull"][1] * z) * direction[0] + z * direction[1]
    return -(z**2) / 2 - (y - p["load"] * z) ** 2 / 2 + yes * (p["bias"] + p["slope"] * z) + along


def mixed(hidden=False):
    return Model.from_log_joint(
        lambda p, x, z: mixed_energy(p, x[0], x[1], x[2:], z["z"]),
        {"load": 0.3, "slope": 0.3, "bias": 0.0, "pull": np.zeros(2)},
        latents={"z": Latent((), constraints.boolean if hidden else constraints.real)},
        support=MIXED_SUPPORT,
    )


def _latent_grid(hidden):
    return (np.array([0.0, 1.0]), 1.0) if hidden else (np.linspace(-12, 12, 481), 0.05)


def _mixed_parts(p, z):
    """For each z: the log mass with all columns summed out, and the direction's natural vector."""
    eta = np.stack([p["pull"][0] + p["pull"][1] * z, z])
    circle = np.log(2 * np.pi * special.i0(np.hypot(*eta)))
    binary = np.logaddexp(0, p["bias"] + p["slope"] * z)
    return -(z**2) / 2 + np.log(2 * np.pi) / 2 + binary + circle, eta


def mixed_log_marginal(p, x, hidden=False):
    """log p̃ of each row of an array."""
    z, step = _latent_grid(hidden)
    y, yes, *direction = x.T[..., None]
    return special.logsumexp(mixed_energy(p, y, yes, direction, z), axis=1) + np.log(step)


def mixed_log_prob(p, x, hidden=False):
    z, step = _latent_grid(hidden)
    log_z = special.logsumexp(_mixed_parts(p, z)[0]) + np.log(step)
    return mixed_log_marginal(p, x, hidden) - log_z


def mixed_rows(p, count, rng, hidden=False):
    grid = _latent_grid(hidden)[0]
    z = rng.choice(grid, count, p=special.softmax(_mixed_parts(p, grid)[0]))
    eta = _mixed_parts(p, z)[1]
    angle = rng.vonmises(np.arctan2(eta[1], eta[0]), np.hypot(*eta))
    yes = rng.random(count) < special.expit(p["bias"] + p["slope"] * z)
    y = p["load"] * z + rng.normal(size=count)
    return pd.DataFrame({"y": y, "yes": yes, "east": np.cos(angle), "north": np.sin(angle)})


def assert_same_mean(drawn, exact):
    """Each column of `drawn` has the mean `exact`. Draws may be worth only half their number."""
    error = drawn.std(0) * np.sqrt(2 / len(drawn))
    np.testing.assert_array_less(np.abs(drawn.mean(0) - exact), 4.5 * error + 1e-9)


def item_model(count):
    def model(x):
        slope = numpyro.param("slope", jnp.ones(count))
        logits = numpyro.param("bias", jnp.zeros(count)) + slope * numpyro.sample(
            "z", dist.Normal()
        )
        numpyro.sample("x", dist.Bernoulli(logits=logits).to_event(1), obs=x)

    return model


def item_log_prob(p, x):
    z = np.linspace(-8, 8, 3201)
    logits = p["bias"] + p["slope"] * z[:, None]
    given_z = x @ logits.T - np.logaddexp(0, logits).sum(1) + stats.norm.logpdf(z)
    return special.logsumexp(given_z, axis=1) + np.log(z[1] - z[0])


def slopes_of(function, params, step=1e-5):
    """Central differences in each entry of a dict of arrays."""
    found = {}
    for name, value in params.items():
        moves = step * np.eye(np.size(value)).reshape(-1, *np.shape(value))
        ends = [[function(params | {name: value + s * move}) for s in (1, -1)] for move in moves]
        found[name] = np.subtract(*np.transpose(ends)).reshape(np.shape(value)) / (2 * step)
    return found


def maximum_of(function, start):
    """By BFGS, over a dict of arrays."""
    with jax.enable_x64(True):
        flat, unflatten = ravel_pytree(jax.tree.map(np.float64, start))

        def as_dict(vector):
            return jax.tree.map(np.asarray, unflatten(vector))

        return as_dict(optimize.minimize(lambda v: -function(as_dict(v)), flat, tol=1e-7).x)
