"""A start for the rectified Gaussian, whose data fill a cone with blurred faces.

Factor analysis finds the cone's span. Within it, the coordinate that a face cuts off is a
half-normal plus noise, which is skew-normal. Third moments find those coordinates roughly, and
independent component analysis with skew-normal sources sharpens them.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

HALF_NORMAL_MEAN = (2 / np.pi) ** 0.5
_BLUR_LIMITS = 0.1, 1.5  # A source's noise, relative to the scale of its half-normal.
_SPARE_LOADING = 0.1
_STEPS = 30, 3  # With up to three sources, and with more, where further steps did not help the fit.
_ATTEMPTS = 8  # Random starts of the power method. With more sources than this, it has one.


class Cone(NamedTuple):
    """Rows are about `apex` + `loadings` |e₁| + `noise` e₂, for standard normal e₁ and e₂."""

    apex: np.ndarray
    loadings: np.ndarray
    noise: np.ndarray


def find_cone(
    rows: np.ndarray, latents: int, rng: np.random.Generator, *, free_apex: bool, shared: bool
) -> Cone:
    """The cone of complete, standardised rows. Unless `free_apex`, its apex is at zero."""
    count, width = rows.shape
    mean, rank = rows.mean(axis=0), min(latents, width)
    loadings = _SPARE_LOADING * rng.normal(size=(width, latents))
    noise = np.ones(width)
    if count > rank + 1 and rows.std(axis=0).all():
        centred = rows - mean
        noise, basis = _factors(centred.T @ centred / count, rank, shared)
        project = np.linalg.pinv(basis / noise[:, None]) / noise
        white = centred @ project.T
        unmixing, blur = _faces(
            white, _most_skewed(white, rng), None if free_apex else project @ mean
        )
        loadings[:, :rank] = basis @ np.linalg.pinv(unmixing)
        if rank == width:  # No direction holds noise alone, so only the faces' blur shows it.
            noise = noise * np.mean(blur / np.linalg.norm(unmixing @ project * noise, axis=1))
    return Cone(free_apex * (mean - HALF_NORMAL_MEAN * loadings.sum(axis=1)), loadings, noise)


def _factors(covariance: np.ndarray, rank: int, shared: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each column's noise, and the `rank` leading axes, each as long as the data's deviation."""
    width = len(covariance)
    floor = 1e-6 * np.diag(covariance).mean()
    variance = np.ones(width)
    if rank < width:
        variance *= max(np.linalg.eigvalsh(covariance)[:-rank].mean(), floor)
    least = variance / 10
    for _ in range(1 if shared or rank == width else 15):
        noise = np.sqrt(variance)
        values, axes = np.linalg.eigh(covariance / np.outer(noise, noise))
        values, axes = values[-rank:], noise[:, None] * axes[:, -rank:]
        variance = np.maximum(np.diag(covariance) - axes**2 @ np.maximum(values - 1, 0), least)
    return noise, axes * np.sqrt(np.maximum(values, floor))


def _most_skewed(white: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Orthonormal rows that maximise the summed skewness, by the power method."""
    white = white / np.maximum(np.abs(white).max(axis=1, keepdims=True) / 5, 1)  # Tame outliers.
    size = white.shape[1]
    best, height = np.eye(size), -np.inf
    for _ in range(_ATTEMPTS if size <= _ATTEMPTS else 1):
        rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
        for _ in range(100):
            sources = white @ rotation.T
            pull = (sources**2).T @ white / len(white)
            skewness = (pull * rotation).sum(axis=1)
            sign = np.where(skewness < 0, -1.0, 1.0)[:, None]
            left, _, right = np.linalg.svd(pull + 0.1 * sign * rotation)
            previous, rotation = rotation, left @ right
            if np.abs(rotation - previous).max() < 2e-3:
                break
        if np.abs(skewness).sum() > height:
            best, height = rotation, np.abs(skewness).sum()
    return best


def _faces(
    white: np.ndarray, rotation: np.ndarray, mean: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The unmixing V and blur τ under which V(y - apex) is likeliest as independent |e₁| + τe₂.

    `white` is centred. `mean` is its centre as seen from the apex, if that is known.
    """
    from scipy.optimize import minimize

    size = len(rotation)

    def cost(vector: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean of -log p, and its gradient. JAX would take far longer to compile that."""
        blur, shift, unmixing = np.exp(vector[:size]), vector[size : 2 * size], vector[2 * size :]
        unmixing = unmixing.reshape(size, size)
        width = np.sqrt(1 + blur**2)
        t = (white @ unmixing.T + (shift if mean is None else unmixing @ mean)) / width
        edge = t / blur
        log_inside = log_ndtr(edge)
        hazard = np.exp(-(edge**2) / 2 - log_inside) / np.sqrt(2 * np.pi)
        slope = (t - hazard / blur) / len(white)

        value = (t**2 / 2 - log_inside).mean(axis=0) + np.log(width)
        by_blur = (1 - (slope * t).sum(axis=0)) * (blur / width) ** 2 + (hazard * edge).mean(axis=0)
        by_shift = slope.sum(axis=0) / width
        by_unmixing = (slope / width).T @ white - np.linalg.pinv(unmixing).T
        if mean is not None:
            by_shift, by_unmixing = 0 * by_shift, by_unmixing + np.outer(by_shift, mean)
        gradient = np.concatenate([by_blur, by_shift, by_unmixing.ravel()])
        return value.sum() - np.linalg.slogdet(unmixing)[1], gradient

    if mean is not None:
        rotation = rotation * np.where(rotation @ mean < 0, -1, 1)[:, None]
    start = np.append(np.repeat([np.log(0.4), HALF_NORMAL_MEAN], size), 0.7 * rotation)
    limits = [tuple(np.log(_BLUR_LIMITS))] * size + [(None, None)] * (size + size**2)
    options = {"maxiter": _STEPS[size > 3], "ftol": 1e-6}
    found = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=limits, options=options).x
    return found[2 * size :].reshape(size, size), np.exp(found[:size])
