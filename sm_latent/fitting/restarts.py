"""Starting points: broken symmetry, and the best of several runs."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.density import Density
from sm_latent.errors import DataError, FitWarning, ModelError
from sm_latent.fitting.loop import Progress, Run
from sm_latent.frontends import BoundModel
from sm_latent.model.parameters import flatten, unflatten
from sm_latent.solvers import Status

_TRIAL_ROWS, _RANKING_ROWS = 4096, 1000
_NUDGE = 0.01  # Of an entry's own size, or of the change that would alter ℓ by its own range,
_NUDGED_ROWS = 16  # over so many rows.


def break_symmetry(bound: BoundModel, theta: np.ndarray, seed: int) -> np.ndarray:
    """θ with repeated entries nudged apart. At a start of zeros, a gradient can vanish for good."""
    space, sizes = bound.space, np.zeros(len(theta))
    for name in set(space.owners) - set(space.constraints):
        own = space.owners == name
        if len(np.unique(theta[own])) < own.sum() or not theta[own].any():
            sizes[own] = _size(theta[own])
    if not sizes.any():
        return theta
    # An entry that multiplies a large covariate, such as a year, must not swamp the log density.
    values, slopes = bound.slopes(
        theta, np.linspace(0, len(bound.sample) - 1, _NUDGED_ROWS, dtype=int)
    )
    effects = np.abs(slopes).max(0) * np.sqrt(len(theta)) / max(np.ptp(values), 1)
    noise = np.random.default_rng(random_key(seed, 1)).normal(size=len(theta))
    return theta + _NUDGE * noise * sizes / np.maximum(sizes * effects, 1)


def best_of(
    run: Run, first: Progress, count: int, seed: int, show: bool
) -> tuple[Progress, np.ndarray | None]:
    """A start at the best of `count` runs on some of the rows, and each one's (J, log-likelihood).

    The likelihood ranks them, because J hardly sees the weights of well separated modes. After
    Ctrl-C, it gives the lowest run so far, and None.
    """
    bound, trial, ends = run.sweep.bound, on_trial(run), []
    for number, theta in enumerate(starts(bound, first.state.theta, count, seed)):
        begun = trial.start(theta, random_key(seed, 3, number), first.stage)
        end, interrupted = trial.finish(begun, show)
        ends.append(end._replace(state=end.state._replace(carried=None)))
        if interrupted:
            return min(ends, key=lambda end: np.nan_to_num(_loss(end), nan=np.inf)), None
    scores = np.array([[_loss(end), _log_likelihood(bound, end, seed)] for end in ends])
    ranks = np.nan_to_num(scores, nan=np.inf) * [1, -1]
    best = ends[np.lexsort(ranks.T)[0]].state.theta
    return run.start(best, first.state.key, first.stage), scores


def on_trial(run: Run) -> Run:
    """`run` on some of the rows, and without its check."""
    task = run.solver.task
    task = replace(task, rows=min(max(_TRIAL_ROWS, 10 * len(task.floor)), task.rows))
    return replace(run, solver=replace(run.solver, task=task), held_out=None, checked=False)


def _loss(end: Progress) -> float:
    return end.history[-1, 0] if len(end.history) else np.nan


def starts(bound: BoundModel, first: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    yield first
    rng, space = np.random.default_rng(random_key(seed, 2)), bound.space
    for _ in range(count - 1):
        if bound.description.restart:
            yield space.free(bound.description.restart(rng))
        else:
            parts = unflatten(first, space.free_shapes)
            sizes = np.concatenate(
                [np.full(flatten(parts[n]).size, _size(flatten(parts[n]))) for n in sorted(parts)]
            )
            yield first + np.where(space.bounded, 0.5, np.maximum(sizes, 0.5)) * rng.normal(
                size=len(first)
            )


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) or 1.0


def _log_likelihood(bound: BoundModel, end: Progress, seed: int) -> float:
    """The mean over some training rows, or -∞ for a run that failed or has no normaliser."""
    if end.status in (Status.NOT_FINITE, Status.COLLAPSED):
        return -np.inf
    density = Density._of(bound, bound.space.params(end.state.theta))
    rows = bound.sample.take(
        np.arange(0, len(bound.sample), -(-len(bound.sample) // _RANKING_ROWS))
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        try:
            return float(np.nan_to_num(density._likelihood(rows, seed).values.mean(), nan=-np.inf))
        except (ModelError, DataError):  # Rows that a margin hides may have no density.
            return -np.inf
