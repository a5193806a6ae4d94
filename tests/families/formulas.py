"""Each family's log-density as its documentation states it, in NumPy, with example parameters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sm_latent import families
from tests import closed_forms as exact

ROWS, WIDTH, HIDDEN = 600, 3, 4
UNITS, OFFSETS = np.array([0.5, 2.0, 3.0]), np.array([4.0, -3.0, 0.0])
TEMPERATURE = 0.7


def autoencoder(params, x):
    sigma, alpha = params.get("sigma", TEMPERATURE), params.get("alpha", 1.0)
    hidden = alpha * np.logaddexp(0, x @ params["W"].T + params["b"]) / np.mean(np.square(sigma))
    return hidden.sum(axis=1) - 0.5 * (((x - params["c"]) / sigma) ** 2).sum(axis=1)


def truncated(params, x):
    K = np.diag(params["diagonal"]) + params["edges"]
    return x @ params["linear"] - 0.5 * (x @ K * x).sum(axis=1)


def torus(params, x):
    first, second = (x[:, side] for side in np.triu_indices(x.shape[1], 1))
    waves = [wave(first + sign * second) for sign in (-1, 1) for wave in (np.cos, np.sin)]
    nodes = np.cos(x) @ params["nodes"][:, 0] + np.sin(x) @ params["nodes"][:, 1]
    return nodes + (np.stack(waves, axis=-1) * params["edges"]).sum(axis=(1, 2))


def experts(params, x):
    return -np.log1p(((x - params["mean"]) @ params["W"]) ** 2 / 2) @ params["alpha"]


def derivatives(log_density, params, x, step=1e-3):
    """The score and the curvature, by central differences."""
    centre = log_density(params, x)
    left, right = (
        np.column_stack(
            [log_density(params, x + sign * h) - centre for h in step * np.eye(x.shape[1])]
        )
        for sign in (-1, 1)
    )
    return exact.Marginal(centre, (right - left) / (2 * step), (right + left) / step**2)


def gibbs(log_density, params, grid, width, rows, seed=0, sweeps=15):
    """Independent draws, by Gibbs sampling over a fine grid for each column."""
    rng = np.random.default_rng(seed)
    x = rng.choice(grid, (rows, width))
    for column in np.tile(np.arange(width), sweeps):
        # Along a column, the log-density is linear in two functions, so three points fix it.
        basis = (np.cos, np.sin) if log_density is torus else (np.positive, np.square)
        features = lambda t, basis=basis: np.stack([np.ones_like(t), *(f(t) for f in basis)])  # noqa: E731
        knots = np.array([0.0, 1.0, 2.0])
        heights = [log_density(params, np.where(np.arange(width) == column, t, x)) for t in knots]
        logits = np.transpose(heights) @ np.linalg.solve(features(knots), features(grid))
        totals = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
        x[:, column] = grid[(totals < rng.random((rows, 1)) * totals[:, -1:]).sum(axis=1)]
    return x + (grid[1] - grid[0]) * rng.uniform(-0.5, 0.5, x.shape)


class Example(NamedTuple):
    """`x` holds rows at which the density is not small. Every example has the same shape."""

    family: object
    log_density: Callable
    params: dict
    x: np.ndarray


def _examples():
    rng = np.random.default_rng(0)
    x = OFFSETS + UNITS * rng.normal(size=(ROWS, WIDTH))
    W = rng.normal(size=(WIDTH, HIDDEN)) / UNITS[:, None]
    bias, alpha = rng.normal(size=HIDDEN) - OFFSETS @ W, rng.uniform(1, 2, HIDDEN)

    rectified = {
        "W": UNITS[:, None] * [[1.0, -0.2], [0.1, 0.7], [-0.5, 0.4]],
        "Sigma": np.array([[0.8, -0.4], [-0.4, 2.0]]),
        "sigma": UNITS * [0.3, 0.4, 0.35],
        "mean": OFFSETS,
    }
    rbm = {"W": W * UNITS[:, None] ** 2, "b": OFFSETS, "c": bias, "sigma": UNITS}
    plain = {"W": W.T, "b": bias, "c": OFFSETS}
    edges = np.array([[0, 0.4, -0.3], [0.4, 0, 0], [-0.3, 0, 0]]) / np.outer(UNITS, UNITS)
    return {
        "rectified": Example(
            families.RectifiedGaussian(2),
            lambda params, x: exact.rectified_marginal(params, x).log_density,
            rectified,
            exact.rectified_simulate(rectified, ROWS),
        ),
        "rbm": Example(
            families.GaussianBernoulliRBM(HIDDEN),
            exact.rbm_log_likelihood,
            rbm,
            exact.rbm_simulate(rbm, ROWS),
        ),
        "autoencoder": Example(
            families.DenoisingAutoencoder(HIDDEN),
            autoencoder,
            plain | {"alpha": alpha, "sigma": UNITS},
            x,
        ),
        "plain autoencoder": Example(
            families.DenoisingAutoencoder(HIDDEN, sigma=TEMPERATURE, generalized=False),
            autoencoder,
            plain,
            x,
        ),
        "truncated": Example(
            families.TruncatedGaussianGraph(),
            truncated,
            {"edges": edges, "diagonal": UNITS**-2, "linear": rng.normal(size=WIDTH) / UNITS},
            np.abs(x - OFFSETS),
        ),
        "torus": Example(
            families.TorusGraph(),
            torus,
            {"nodes": rng.normal(size=(WIDTH, 2)), "edges": rng.normal(size=(WIDTH, 4))},
            rng.uniform(0, 2 * np.pi, x.shape),
        ),
        "experts": Example(
            families.ProductOfExperts(HIDDEN), experts, {"W": W, "alpha": alpha, "mean": OFFSETS}, x
        ),
    }


EXAMPLES = _examples()
SAMPLED = ("rectified", "experts")


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
