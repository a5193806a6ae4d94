"""Starting points: broken symmetry, random restarts, and the likelihood that ranks those."""

import warnings
from collections.abc import Iterator

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.density import Density
from sm_latent.errors import DataError, FitWarning, ModelError
from sm_latent.frontends import BoundModel

_RANKING_ROWS = 1000
_NUDGE = 0.01  # Of an entry's own size, or of the change that would alter ℓ by its own range,
_NUDGED_ROWS = 16  # over so many rows.


def break_symmetry(bound: BoundModel, theta: np.ndarray, seed: int) -> np.ndarray:
    """θ with repeated entries nudged apart. At a start of zeros, a gradient can vanish for good."""
    space, sizes = bound.space, _sizes(bound, theta)
    for name in space.free_shapes:
        own = space.owners == name
        distinct = len(np.unique(theta[own])) == own.sum() and theta[own].any()
        if distinct or name in space.constraints:
            sizes[own] = 0
    if not sizes.any():
        return theta
    # An entry that multiplies a large covariate, such as a year, must not swamp the log density.
    rows = np.linspace(0, len(bound.sample) - 1, _NUDGED_ROWS, dtype=int)
    values, slopes = bound.slopes(theta, bound.sample.take(rows))
    effects = np.abs(slopes).max(0) * np.sqrt(len(theta)) / max(np.ptp(values), 1)
    noise = np.random.default_rng(random_key(seed, 1)).normal(size=len(theta))
    return theta + _NUDGE * noise * sizes / np.maximum(sizes * effects, 1)


def restarts(bound: BoundModel, first: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
    """`first`, any that the priors suggest, and others at random: a family's, or around it."""
    known = [bound.space.free(bound.prior.centre)] if bound.prior and bound.prior.centre else []
    yield from (first, *known)
    rng, own = np.random.default_rng(random_key(seed, 2)), bound.description.restart
    spread = np.where(bound.space.bounded, 0.5, np.maximum(_sizes(bound, first), 0.5))
    for _ in range(count - 1 - len(known)):
        yield bound.space.free(own(rng)) if own else rng.normal(first, spread)


def usual_restarts(bound: BoundModel) -> int:
    return bound.model._restarts + bool(bound.prior and bound.prior.centre)


def _sizes(bound: BoundModel, theta: np.ndarray) -> np.ndarray:
    """For each entry, the root mean square of its parameter, or 1 if that is all zeros."""
    owners = np.unique(bound.space.owners, return_inverse=True)[1]
    sizes = np.sqrt(np.bincount(owners, theta**2) / np.bincount(owners))[owners]
    return np.where(sizes > 0, sizes, 1)


def log_likelihood(bound: BoundModel, theta: np.ndarray, seed: int) -> float:
    """The mean over some training rows, or -∞ if the density has no normaliser."""
    density = Density._of(bound, bound.space.params(theta))
    rows = bound.sample.subset(_RANKING_ROWS)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        try:
            return np.fmax(rows.dependence.mean(density._likelihood(rows, seed).values), -np.inf)
        except (ModelError, DataError):  # Rows that a margin hides may have no density.
            return -np.inf
