"""Persistent contrastive divergence, compiled in JAX.

This is CD at its best: both conditionals are drawn exactly by Gibbs samplers written for each
family, which a general model would not allow. Every row keeps a posterior chain, and the chains on
the joint persist. Adam's rate decays along a cosine, and the answer is an average of the path that
favours its end.

Tuning: on data that the benchmark does not use, over rates from 0.0003 to 0.03, batches from 128 to
512, 1 to 100 sweeps and 1,000 to 40,000 steps. Each problem has the cheapest setting tried whose
final error was near the lowest; cases a, b and c share one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.special import ndtr, ndtri

from . import Params, Record, Task, _coordinates

RECORDS = 40


class Settings(NamedTuple):
    """`sweeps` is the number of Gibbs sweeps of the persistent chains at each step."""

    steps: int
    rate: float
    batch: int
    sweeps: int


SETTINGS = {
    **dict.fromkeys("abc", Settings(steps=4000, rate=0.005, batch=256, sweeps=3)),
    "stiff": Settings(steps=20_000, rate=0.001, batch=256, sweeps=3),
    "20x5": Settings(steps=1000, rate=0.002, batch=256, sweeps=1),
    "64x32": Settings(steps=2000, rate=0.001, batch=512, sweeps=3),
    "checkerboard": Settings(steps=4000, rate=0.01, batch=256, sweeps=3),
}


class Gibbs(NamedTuple):
    """A joint and its two conditionals. Arrays have one column for each chain."""

    log_joint: Callable[[Params, Array, Array], Array]
    draw_latents: Callable[[Params, Array, Array, Array], Array]
    draw_data: Callable[[Params, Array, Array], Array]


def _root(p: Params) -> Array:
    return jnp.eye(len(p["lower"])) + jnp.tril(p["lower"], -1)


def _rectified_log_joint(p: Params, x: Array, z: Array) -> Array:
    misfit = ((x - p["W"] @ z) ** 2).sum(0) * jnp.exp(-2 * p["log_sigma"])
    return -0.5 * (((_root(p).T @ z) ** 2).sum(0) + misfit)


def _rectified_latents(p: Params, x: Array, z: Array, key: Array) -> Array:
    """One sweep over the latents, each drawn from its truncated normal by inversion."""
    weighted = p["W"].T * jnp.exp(-2 * p["log_sigma"])
    precision, pull = _root(p) @ _root(p).T + weighted @ p["W"], weighted @ x
    uniform = jax.random.uniform(key, z.shape, minval=1e-6)

    def draw(i: Array, z: Array) -> Array:
        sd = jax.lax.rsqrt(precision[i, i])
        t = z[i] / sd + sd * (pull[i] - (precision[i][:, None] * z).sum(0))
        # Far below zero the inversion underflows, and the truncated normal is an exponential.
        height = jnp.where(t > -8, t - ndtri(uniform[i] * ndtr(t)), jnp.log(uniform[i]) / t)
        return z.at[i].set(sd * jnp.maximum(height, 0))

    return jax.lax.fori_loop(0, len(z), draw, z)


def _rectified_data(p: Params, z: Array, key: Array) -> Array:
    mean = p["W"] @ z
    return mean + jnp.exp(p["log_sigma"]) * jax.random.normal(key, mean.shape)


def _rbm_logits(p: Params, x: Array) -> Array:
    return p["c"][:, None] + (p["W"].T * jnp.exp(-2 * p["log_sigma"])) @ x


def _rbm_log_joint(p: Params, x: Array, h: Array) -> Array:
    """The hidden units are summed out, which removes their noise from the gradient."""
    logits, scaled = _rbm_logits(p, x), (x.T - p["b"]) * jnp.exp(-p["log_sigma"])
    return jnp.logaddexp(logits / 2, -logits / 2).sum(0) - 0.5 * (scaled**2).sum(1)


def _rbm_latents(p: Params, x: Array, h: Array, key: Array) -> Array:
    return jax.random.bernoulli(key, jax.nn.sigmoid(_rbm_logits(p, x))).astype(h.dtype)


def _rbm_data(p: Params, h: Array, key: Array) -> Array:
    mean = p["b"][:, None] + p["W"] @ (h - 0.5)
    return mean + jnp.exp(p["log_sigma"])[:, None] * jax.random.normal(key, mean.shape)


RECTIFIED = Gibbs(_rectified_log_joint, _rectified_latents, _rectified_data)
RBM = Gibbs(_rbm_log_joint, _rbm_latents, _rbm_data)


class State(NamedTuple):
    step: Array
    params: Params
    average: Params
    optimizer: optax.OptState
    posterior: Array  # one chain for each row
    fantasy: tuple[Array, Array]  # the persistent chains on the joint


def _adam(settings: Settings) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(settings.rate, settings.steps, 0.05), b2=0.99)


@partial(jax.jit, static_argnums=0)
def _start(settings: Settings, params: Params, x: Array, z: Array) -> State:
    fantasy = x[:, : settings.batch], z[:, : settings.batch]
    return State(jnp.int32(0), params, params, _adam(settings).init(params), z, fantasy)


@partial(jax.jit, static_argnums=(0, 1))
def _advance(gibbs: Gibbs, settings: Settings, state: State, data: Array, seed: int) -> State:
    """Run one of the fit's `RECORDS` stretches."""

    def step(_: Array, state: State) -> State:
        p = state.params
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.step), 3)
        first = jax.random.randint(keys[0], (), 0, data.shape[1])
        rows = (first + jnp.arange(settings.batch)) % data.shape[1]
        x = data[:, rows]
        z = gibbs.draw_latents(p, x, state.posterior[:, rows], keys[1])

        def sweep(chains: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
            z = gibbs.draw_latents(p, *chains, key[0])
            return (gibbs.draw_data(p, z, key[1]), z), None

        sweep_keys = jax.random.split(keys[2], (settings.sweeps, 2))
        fantasy, _ = jax.lax.scan(sweep, state.fantasy, sweep_keys)

        def contrast(p: Params) -> Array:
            return (gibbs.log_joint(p, *fantasy) - gibbs.log_joint(p, x, z)).mean()

        update, optimizer = _adam(settings).update(jax.grad(contrast)(p), state.optimizer)
        p = optax.apply_updates(p, update)
        average = optax.incremental_update(p, state.average, 4 / (state.step + 4))
        posterior = state.posterior.at[:, rows].set(z)
        return State(state.step + 1, p, average, optimizer, posterior, fantasy)

    return jax.lax.fori_loop(0, settings.steps // RECORDS, step, state)


def fit(task: Task, data: np.ndarray, seed: int, record: Record) -> Params:
    settings = SETTINGS[task.name]
    if task.family == "rbm":
        mean, sd = data.mean(axis=0), data.std(axis=0)
        gibbs, constrain = RBM, partial(_coordinates.rbm_params, mean=mean, sd=sd)
        start = _coordinates.rbm_start(len(mean), task.latents, seed, spread=0.5, sigma=0.5)
        data, z = (data - mean) / sd, np.zeros((task.latents, len(data)))
    else:
        gibbs, constrain = RECTIFIED, _coordinates.rectified_params
        start = _coordinates.rectified_start(data, task.latents)
        z = np.maximum(np.linalg.pinv(start["W"]) @ data.T, 0)
    record(constrain(start))

    x, z = jax.device_put((data.T.astype(np.float32), z.astype(np.float32)))
    state = _start(settings, start, x, z)
    for _ in range(RECORDS):
        state = _advance(gibbs, settings, state, x, seed)
        params = constrain(jax.device_get(state.average))
        record(params)
    return params
