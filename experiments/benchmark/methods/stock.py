"""Latent score matching as a careful user writes it with stock NumPyro and Optax.

Each row keeps one NUTS chain on the logs of its two latents (step size 0.15, tree depth 5, no
adaptation). A visit discards 5 draws and keeps 200, and every posterior mean in the objective is
taken over those same draws. Adam runs 600 steps on batches of 128, with a rate that decays from
0.05 to a twentieth of that, and the second half of the path is averaged.

Tuning: the same-draws gradient has a bias that only more draws reduce, so their number trades time
for error. The start is a fixed guess that suits case a, the only problem that this method runs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro.infer.hmc import HMCState, hmc

from . import Params, Record, Task

STEPS, BATCH, DISCARDED, DRAWS = 600, 128, 5, 200
START = {"W": [[0.6, -0.1], [0.1, 0.5]], "atanh_r": 0.0, "log_sigma": -0.3}


def _log_joint(p: Params, x: Array, log_z: Array) -> Array:
    z, r = jnp.exp(log_z), jnp.tanh(p["atanh_r"])
    prior = (jnp.sum(z**2) - 2 * r * z[0] * z[1]) / (1 - r**2)
    misfit = jnp.sum((x - jnp.sum(p["W"] * z, axis=1)) ** 2) * jnp.exp(-2 * p["log_sigma"])
    return jnp.sum(log_z) - (prior + misfit) / 2


def _potential(p: Params, x: Array) -> Callable[[Array], Array]:
    return lambda log_z: -_log_joint(p, x, log_z)


def _objective(p: Params, x: Array, draws: Array) -> Array:
    """One row's J. Self-normalised weights carry the posterior's dependence on the parameters."""

    def at_draws(function: Callable[..., Array]) -> Array:
        return jax.vmap(function, (None, None, 0))(p, x, draws)

    log_joint, slope = at_draws(_log_joint), at_draws(jax.grad(_log_joint, 1))
    laplacian = jnp.trace(at_draws(jax.hessian(_log_joint, 1)), axis1=1, axis2=2)
    weights = jax.nn.softmax(log_joint - jax.lax.stop_gradient(log_joint))
    score = weights @ slope
    return weights @ (laplacian + jnp.sum(slope**2, axis=1)) - score @ score / 2


def _constrain(path: list[Params]) -> Params:
    """The answer so far: the latest point, or the mean of what there is of the second half."""
    kept = path[STEPS // 2 :] or path[-1:]
    p = {name: np.mean([point[name] for point in kept], axis=0) for name in START}
    r = np.tanh(p["atanh_r"])
    return {"W": p["W"], "Sigma": np.array([[1, r], [r, 1]]), "sigma": np.exp(p["log_sigma"])}


def fit(task: Task, data: np.ndarray, seed: int, record: Record) -> Params:
    new_chain, transition = hmc(potential_fn_gen=_potential, algo="NUTS")
    adam = optax.adam(optax.cosine_decay_schedule(0.05, STEPS, alpha=0.05))
    p = {name: jnp.asarray(value, jnp.float32) for name, value in START.items()}
    x = jnp.asarray(data, jnp.float32)

    def begin(row: Array, key: Array) -> HMCState:
        return new_chain(
            jnp.full(2, -0.5),
            num_warmup=0,
            step_size=0.15,
            adapt_step_size=False,
            adapt_mass_matrix=False,
            max_tree_depth=5,
            model_args=(p, row),
            rng_key=key,
        )

    def visit(p: Params, row: Array, chain: HMCState) -> tuple[HMCState, Array]:
        def move(chain: HMCState, _: None) -> tuple[HMCState, Array]:
            chain = transition(chain, model_args=(p, row))
            return chain, chain.z

        # The parameters have moved since the last visit, so the stored energy is stale.
        energy, slope = jax.value_and_grad(_potential(p, row))(chain.z)
        chain = chain._replace(potential_energy=energy, z_grad=slope)
        chain, draws = jax.lax.scan(move, chain, length=DISCARDED + DRAWS)
        return chain, draws[DISCARDED:]

    @jax.jit
    def step(
        p: Params, moments: Any, chains: HMCState, rows: Array
    ) -> tuple[Params, Any, HMCState]:
        visited = jax.tree.map(lambda leaf: leaf[rows], chains)
        visited, draws = jax.vmap(visit, (None, 0, 0))(p, x[rows], visited)
        objectives = jax.vmap(_objective, (None, 0, 0))
        gradient = jax.grad(lambda p: objectives(p, x[rows], draws).mean())(p)
        update, moments = adam.update(gradient, moments)
        chains = jax.tree.map(lambda leaf, new: leaf.at[rows].set(new), chains, visited)
        return optax.apply_updates(p, update), moments, chains

    chains = jax.jit(jax.vmap(begin))(x, jax.random.split(jax.random.PRNGKey(seed), len(x)))
    moments, rng, path = adam.init(p), np.random.default_rng(seed), []
    for _ in range(STEPS):
        p, moments, chains = step(p, moments, chains, rng.choice(len(x), BATCH, replace=False))
        path.append(jax.device_get(p))
        if len(path) % 10 == 0:
            record(_constrain(path))
    return _constrain(path)
