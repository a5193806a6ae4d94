"""Starting points: broken symmetry, and the best of several runs."""

import warnings
from collections.abc import Iterator

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.errors import FitWarning, ModelError
from sm_latent.fitting.run import Run
from sm_latent.fitting.searches import Search, State, Status
from sm_latent.frontends import BoundModel
from sm_latent.model.parameters import flatten, unflatten
from sm_latent.sampling import Density

_TRIAL_ROWS, _RANKING_ROWS = 4096, 1000


def break_symmetry(bound: BoundModel, theta: np.ndarray, seed: int) -> np.ndarray:
    """θ with repeated entries nudged apart. At a start of zeros, a gradient can vanish for good."""
    noise = np.random.default_rng(random_key(seed, 1)).normal(size=len(theta))
    for name in set(bound.space.owners) - set(bound.space.constraints):
        own = bound.space.owners == name
        if len(np.unique(theta[own])) < own.sum() or not theta[own].any():
            theta = theta + own * 0.01 * _size(theta[own]) * noise
    return theta


def best_of(
    search: Search, first: np.ndarray, count: int, max_steps: int, seed: int, progress: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The end of the best of `count` runs on some of the rows, and each run's (J, log-likelihood).

    The likelihood ranks them, because J hardly sees the weights of well separated modes.
    """
    evaluator, ends = search.evaluator, []
    rows = min(max(_TRIAL_ROWS, 10 * len(first)), evaluator.count)
    for start in _starts(evaluator.bound, first, count, seed):
        ends.append(Run(search, search.start(start, rows), max_steps).finish(progress))
        if ends[-1].status == Status.INTERRUPTED:
            raise Interrupted(min(ends, key=lambda end: np.nan_to_num(end.loss, nan=np.inf)))
        if evaluator.sampler:
            evaluator.sampler.forget()
    scores = np.array([[end.loss, _log_likelihood(search, end, seed)] for end in ends])
    ranks = np.nan_to_num(scores, nan=np.inf) * [1, -1]
    return ends[np.lexsort(ranks.T)[0]].theta, scores


class Interrupted(Exception):
    """Ctrl-C among the restarts. It carries the best run so far."""


def _starts(bound: BoundModel, first: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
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


def _log_likelihood(search: Search, end: State, seed: int) -> float:
    """The mean over some training rows, or -∞ for a run that failed or has no normaliser."""
    bound = search.evaluator.bound
    if end.status in (Status.NOT_FINITE, Status.COLLAPSED):
        return -np.inf
    density = Density._of(bound, bound.space.params(end.theta))
    rows = bound.sample.rows(slice(None, None, -(-len(bound.sample) // _RANKING_ROWS)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        try:
            return float(np.nan_to_num(density.log_prob(rows, seed=seed).mean(), nan=-np.inf))
        except ModelError:
            return -np.inf
