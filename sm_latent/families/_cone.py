"""A start for the rectified Gaussian, whose data fill a cone with blurred faces.

Factor analysis finds the cone's span. Within it, the coordinate that a face cuts off is a
half-normal plus noise, which is skew-normal. Third moments find those coordinates roughly, and
independent component analysis with skew-normal sources sharpens them.
"""

import numpy as np
from scipy.special import log_ndtr

_BLUR_LIMITS = 0.1, 1.5  # A source's noise, relative to the scale of its half-normal.
_SPARE_LOADING = 0.1
_STEPS = 30, 3  # With up to three sources, and with more, where further steps did not help the fit.
_ATTEMPTS = 8  # Random starts of the power method. With more sources than this, it has one.


def find_cone(
    rows: np.ndarray, latents: int, rng: np.random.Generator, *, free_apex: bool, shared: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The loadings and the noise of complete, standardised rows.

    The rows are about apex + loadings |e₁| + noise e₂, for standard normal e₁ and e₂. Unless
    `free_apex`, the apex is at zero.
    """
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
    return loadings, noise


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
    # Each source is a linear function of these. With a free apex, it has an intercept.
    if mean is None:
        rows = np.column_stack([white, np.ones(len(white))])
        start = np.column_stack([0.65 * rotation, np.full(size, 0.74)])
    else:
        rows, start = white + mean, np.copysign(0.65, rotation @ mean)[:, None] * rotation

    def cost(vector: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean of -log p, and its gradient. JAX would take far longer to compile that.

        A source over √(1 + τ²) is skew-normal, with the density 2 φ(t) Φ(t / τ).
        """
        blur, weights = np.exp(vector[:size]), vector[size:].reshape(size, -1)
        t = rows @ weights.T
        log_inside = log_ndtr(t / blur)
        pull = np.exp(-((t / blur) ** 2) / 2 - log_inside) / np.sqrt(2 * np.pi) / blur
        by_weights = (t - pull).T @ rows / len(t)
        by_weights[:, :size] -= np.linalg.pinv(weights[:, :size]).T
        value = (t**2 / 2 - log_inside).sum() / len(t) - np.linalg.slogdet(weights[:, :size])[1]
        return value, np.append((pull * t).mean(axis=0), by_weights)

    limits = [tuple(np.log(_BLUR_LIMITS))] * size + [(None, None)] * start.size
    options = {"maxiter": _STEPS[size > 3], "ftol": 1e-6}
    start = np.append(np.full(size, np.log(0.4)), start)
    found = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=limits, options=options).x
    blur = np.exp(found[:size])
    return found[size:].reshape(size, -1)[:, :size] * np.hypot(1, blur)[:, None], blur
