"""Entries of θ that have lost all effect, such as those of a component far from every row."""

import jax
import numpy as np
from jax import Array

from sm_latent import _jax
from sm_latent._numbers import as_float, random_key
from sm_latent.data import Row
from sm_latent.estimating import Stats, Sweep
from sm_latent.estimating.batch import evaluate
from sm_latent.model import Space
from sm_latent.solvers.base import Task
from sm_latent.solvers.check import Verdict


def dead_entries(
    sweep: Sweep, task: Task, theta: np.ndarray, stats: Stats, verdict: Verdict
) -> np.ndarray:
    """Those that change no row's score at θ, though they would at moderate values of θ and x.

    An edge or an exact zero may switch other entries off, and that is no plateau.
    """
    held = verdict.at_edge | task.held(theta, task.gradient(theta, stats))
    if stats.variance.ndim == 1 or held.any():
        return np.zeros(len(theta), bool)
    dead = np.diag(stats.curvature + stats.penalty_curvature) == 0
    if not dead.any():
        return dead
    rng = np.random.default_rng(0)
    batch, chains = sweep.batch(sweep.places(sweep.count)[: sweep.size], sweep.new_chains(), True)
    x, moderate = as_float((rng.normal(size=batch.rows.x.shape), rng.normal(0, 0.3, len(theta))))
    batch = batch._replace(rows=batch.rows._replace(x=sweep.devices.place(x)))
    responses = evaluate(sweep.problem, moderate, batch, chains, random_key(0))[0].responses
    return dead & (sweep.devices.total(np.abs(np.nan_to_num(responses)).sum((0, 1))) > 0)


def revive(space: Space, theta: np.ndarray, dead: np.ndarray, key: np.ndarray) -> np.ndarray:
    """θ with each dead entry beside the live ones of its parameter, which splits a component."""
    noise, theta = np.random.default_rng(key).normal(0, 0.02, len(theta)), theta.copy()
    for name in set(space.owners[dead]):
        own = space.owners == name
        live = theta[own & ~dead]
        copies = np.resize(live, (own & dead).sum())
        theta[own & dead] = copies + noise[own & dead] * np.where(
            space.bounded[own & dead], 1, copies
        )
    return theta


def weighs_modes(sweep: Sweep, theta: np.ndarray) -> np.ndarray:
    """Entries that move the log density of some rows against that of others."""
    problem, rows = sweep.problem, sweep.bound.rows(sweep.bound.sample)
    u = as_float(np.ones(problem.joint.size))

    def log_joint(theta: Array, row: Row) -> Array:
        return problem.joint.given(row.c)(problem.constrain(theta), row.x, 0 * u, u)

    gradients = _jax.evaluate(jax.vmap(jax.grad(log_joint), (None, 0)), as_float(theta), rows)
    return np.ptp(np.nan_to_num(gradients), axis=0) > 0.01
