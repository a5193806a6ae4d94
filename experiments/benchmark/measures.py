"""The error of a set of parameters, by code that shares nothing with any method."""

from collections.abc import Callable

import numpy as np
from scipy import special

from tests import closed_forms as exact
from tests.closed_forms import Array, Params

Measure = Callable[[Params], float]


def total_variation(reference: Params, draws: int = 5000) -> Measure:
    """Total variation to a rectified Gaussian with two latents.

    It is the mean of max(0, 1 − q / p) over exact draws from the reference p, with both densities
    in closed form. That is within about 2% of itself, cheap enough for every point of a trace, and
    needs no grid fine enough for a small σ.
    """
    x = exact.rectified_simulate(reference, draws)
    log_p = exact.rectified_marginal(reference, x).log_density

    def measure(params: Params) -> float:
        log_q = exact.rectified_marginal(params, x).log_density
        return float(-np.expm1(np.minimum(log_q - log_p, 0)).mean())

    return measure


def score_error(truth: Params, draws: int = 200) -> Measure:
    """The root mean square error of the score on fresh rows, relative to the true score's size."""
    x = exact.rectified_simulate(truth, draws)
    score = rectified_score(truth, x)
    return lambda p: float(np.linalg.norm(rectified_score(p, x) - score) / np.linalg.norm(score))


def rectified_score(params: Params, x: Array, sweeps: int = 8) -> Array:
    """The score (W⟨z⟩ − x) / σ² with any number of latents, by expectation propagation.

    The posterior is a normal restricted to z > 0. Each restriction is replaced by the normal
    factor exp(shift·z − ½ stiffness·z²) that gives the same mean and variance.
    """
    W, variance = np.asarray(params["W"], float), np.asarray(params["sigma"], float) ** 2
    precision = np.linalg.inv(np.asarray(params["Sigma"], float)) + (W.T / variance) @ W
    pull = (x / variance) @ W
    stiffness, shift = np.zeros_like(pull), np.zeros_like(pull)
    for _ in range(sweeps):
        covariance = np.linalg.inv(precision + stiffness[:, None] * np.eye(len(precision)))
        mean, spread = (
            np.einsum("nij,nj->ni", covariance, pull + shift),
            covariance.diagonal(0, 1, 2),
        )
        cavity_sd = (1 / spread - stiffness) ** -0.5
        t = (mean / spread - shift) * cavity_sd
        hazard = np.sqrt(2 / np.pi) / special.erfcx(-t / np.sqrt(2))
        mean, spread = cavity_sd * (t + hazard), cavity_sd**2 * (1 - hazard * (t + hazard))
        stiffness, shift = 1 / spread - cavity_sd**-2, mean / spread - t / cavity_sd
    return (mean @ W.T - x) / variance


def checkerboard_divergence(draws: int = 50_000) -> Measure:
    """The true log-density, log 2, less an RBM's exact test log-likelihood, in nats a row."""
    x = exact.checkerboard_simulate(draws)
    return lambda params: float(np.log(2) - exact.rbm_log_likelihood(params, x).mean())
