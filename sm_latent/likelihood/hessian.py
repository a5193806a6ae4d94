"""Hessians in θ, between the columns of a `basis` that whitens one row's information.

With latents, ∂²θ log p̃ is a small difference of two noisy terms. Secants of the gradient, with the
same random numbers at both ends, are far quieter. The rows' Hessian and the normaliser's may
nearly cancel, so either both are taken by secants or neither is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sm_latent._numbers import next_key
from sm_latent._progress import counted
from sm_latent.estimating import Request, Sweep, commit
from sm_latent.estimating.sweep import WARM_UP

_SECANT = 0.04  # A standard error of 600 rows. Longer ones bend, and shorter ones are noisy.


def by_secants(
    gradient: Callable[[np.ndarray], np.ndarray], theta: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    steps = counted(_SECANT * basis.T, "direction")
    changes = [gradient(theta + step) - gradient(theta - step) for step in steps]
    return np.reshape(changes, basis.T.shape) @ basis / (2 * _SECANT)


def rows_hessian(
    sweep: Sweep, theta: np.ndarray, basis: np.ndarray, key: np.ndarray, weights: Any
) -> np.ndarray:
    """The mean of -∂²θ log p̃ over a sweep's rows. With `weights` for them, it is by secants."""
    request = Request(theta, sweep.count, 1, by_row=True)
    if weights is None:
        return basis.T @ (sweep.hessian(request, key) @ basis)
    if chains := sweep.tuned_chains(theta, key, sweep.count):
        warmed = sweep.halves(request, chains, next_key(key), WARM_UP)
        chains = commit(chains, [part for one in warmed for part in one.update])

    def gradient(theta: np.ndarray) -> np.ndarray:
        batches = sweep.halves(request._replace(theta=theta), chains, key)
        parts = np.vstack([one.gradients[0] for one in batches])
        return np.nansum(np.reshape(weights, (-1, 1)) * parts, 0) / sweep.count

    return by_secants(gradient, theta, basis)
