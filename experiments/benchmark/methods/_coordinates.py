"""The unconstrained coordinates in which the rivals optimise, and their starts from the data.

Rectified Gaussian: `W`, `log_sigma` and `lower`, whose strict lower triangle plus the identity is
the Cholesky factor of the latents' precision.

RBM, on standardised data y, with centred units: −½‖(y − b) / σ‖² + (c + Wᵀy / σ²)·(h − ½).
"""

import numpy as np

from . import Params


def rectified_start(data: np.ndarray, latents: int) -> Params:
    """Probabilistic PCA, turned towards the most skewed directions and signed by the mean."""
    mean = data.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(data.T))
    rest = variances[:-latents]
    noise = rest.mean() if rest.size else variances[0] / 4
    variances, axes = variances[-latents:], axes[:, -latents:]

    white = (data - mean) @ axes / np.sqrt(variances)
    turn = np.eye(latents)
    for _ in range(20):  # FastICA with the third moment as its contrast
        left, _, right = np.linalg.svd(white.T @ (white @ turn) ** 2)
        turn = left @ right

    W = axes * np.sqrt((variances - noise) / (1 - 2 / np.pi)) @ turn
    W *= np.sign(np.linalg.lstsq(W, mean)[0])
    return _single({"W": W, "lower": np.zeros((latents, latents)), "log_sigma": np.log(noise) / 2})


def rectified_params(free: Params) -> Params:
    """W, Sigma and sigma."""
    root = np.eye(len(free["lower"])) + np.tril(free["lower"], -1)
    return {
        "W": np.asarray(free["W"]),
        "Sigma": np.linalg.inv(root @ root.T),
        "sigma": np.exp(free["log_sigma"]),
    }


def rbm_start(columns: int, hidden: int, seed: int, spread: float, sigma: float) -> Params:
    """Random weights, and units that are half on at the data's mean."""
    W = spread * np.random.default_rng(seed).standard_normal((columns, hidden))
    log_sigma = np.full(columns, np.log(sigma))
    return _single({"W": W, "b": np.zeros(columns), "c": np.zeros(hidden), "log_sigma": log_sigma})


def rbm_params(free: Params, mean: np.ndarray, sd: np.ndarray) -> Params:
    """W, b, c and sigma in the data's own units, with units in {0, 1}."""
    W, sigma = sd[:, None] * np.asarray(free["W"]), sd * np.exp(free["log_sigma"])
    return {
        "W": W,
        "b": mean + sd * np.asarray(free["b"]) - W.sum(axis=1) / 2,
        "c": np.asarray(free["c"]) - (mean / sigma**2) @ W,
        "sigma": sigma,
    }


def _single(params: Params) -> Params:
    return {name: np.asarray(value, np.float32) for name, value in params.items()}
