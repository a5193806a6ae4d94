"""Annealing from a normalised base to a target, for one population or for a batch of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logsumexp

from sm_latent.sampling.hamiltonian import Particles


def anneal(
    particles: Particles,
    schedule: Callable[[Particles, Any], Any],
    move: Callable[[Particles, Any], Particles],
    resample: np.random.Generator | None = None,
) -> tuple[Particles, np.ndarray]:
    """Carry draws from the base to β = 1. The mean of their weights estimates the normaliser.

    `schedule` gives the β that follows a given one, and `move` leaves its density invariant.
    This is annealed importance sampling (Neal 2001) or, with a generator to `resample` by,
    sequential Monte Carlo (Del Moral et al. 2006).
    """
    beta, log_weights = 0.0, np.zeros(particles.target.shape)
    while np.any(beta < 1):
        previous, beta = beta, schedule(particles, beta)
        log_weights += (beta - previous) * np.where(beta > previous, log_ratios(particles), 0)
        if resample:
            particles = particles.take(
                systematic(resample, log_weights, particles.target.shape[-1])
            )
            log_weights[...] = log_mean(log_weights)[..., None]
        particles = move(particles, beta)
    return particles, log_weights


def systematic(rng: np.random.Generator, log_weights: np.ndarray, count: int) -> np.ndarray:
    """Places drawn in proportion to the weights along the last axis, with one uniform for each."""
    log_weights = np.nan_to_num(log_weights)
    bounds = np.exp(log_weights - log_weights.max(-1, keepdims=True)).cumsum(-1)
    edges = np.floor(count * (bounds / bounds[..., -1:]) + rng.random(bounds[..., :1].shape))
    copies = np.diff(edges.astype(int), prepend=0)
    places = np.repeat(np.arange(copies.size) % copies.shape[-1], copies.ravel())
    return places.reshape(*copies.shape[:-1], count)


def log_mean(log_weights: np.ndarray) -> np.ndarray:
    return np.asarray(logsumexp(log_weights, -1) - np.log(log_weights.shape[-1]))


def effective_share(log_weights: np.ndarray) -> np.ndarray:
    """The effective sample size along the last axis, as a share of the actual one."""
    weights = np.exp(log_weights - log_weights.max(-1, keepdims=True))
    return weights.mean(-1) ** 2 / (weights**2).mean(-1)


def log_ratios(particles: Particles) -> np.ndarray:
    """log(target / base), or -∞ where either is undefined."""
    defined = np.isfinite(particles.target) & np.isfinite(particles.base)
    return np.where(defined, particles.target, -np.inf) - np.where(
        defined, particles.base, 0.0
    ).astype(float)
