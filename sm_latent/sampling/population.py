"""The shape of a population of particles, read from their positions and gradients."""

from typing import NamedTuple

import numpy as np

from sm_latent.sampling.hamiltonian import MOST_CORRELATED

_LEAST_CLUSTER = 6
_SEPARATION = 2.2  # Halves of a uniform density are 1.7 times their summed deviations apart.


class Metric(NamedTuple):
    """Axes, as the columns of `root` or its diagonal, and the population's variance along each."""

    root: np.ndarray
    variances: np.ndarray


def fit_metric(
    position: np.ndarray, gradient: np.ndarray, weights: np.ndarray | None = None
) -> Metric:
    """The geometric mean of Cov(position) and the inverse of Cov(gradient).

    For a Gaussian it is the covariance, wherever the particles are. A variance well above 1
    marks an axis along which the population is wider than its curvature suggests.
    """
    weights = np.ones(len(position)) if weights is None else weights
    position, gradient = (
        np.sqrt(weights / weights.sum())[:, None] * (a - np.average(a, 0, weights))
        for a in (position.astype(float), gradient.astype(float))
    )
    spread = np.maximum(np.linalg.norm(position, axis=0), 1e-30)
    position, gradient = position / spread, gradient * spread
    count, size = position.shape
    if size > MOST_CORRELATED or count < 2 * size:
        variances = np.linalg.norm(gradient, axis=0).clip(1e-2, 1e30)
        scales = spread / np.sqrt(variances)
        return Metric(scales if size > MOST_CORRELATED else np.diag(scales), variances)
    values, vectors = np.linalg.eigh(position.T @ position)
    half = vectors * np.sqrt(values.clip(min=1e-14))
    whitened = gradient @ half
    values, vectors = np.linalg.eigh(whitened.T @ whitened)
    variances = np.sqrt(values.clip(min=1e-4))
    return Metric(spread[:, None] * (half @ vectors) / np.sqrt(variances), variances)


def whiten(offsets: np.ndarray, root: np.ndarray) -> np.ndarray:
    return offsets / root if root.ndim == 1 else offsets @ np.linalg.inv(root).T


def robust_weights(*populations: np.ndarray) -> np.ndarray:
    """Weights under which no particle adds more to a covariance than the outer tenth do."""
    weights = np.ones(len(populations[0]))
    for values in populations:
        offsets = np.abs(values - np.median(values[:255], axis=0)).astype(float)
        typical = np.quantile(offsets[:255], 0.75, axis=0)
        radii = ((offsets / np.where(typical > 0, typical, np.inf)) ** 2).sum(1) + 1e-12
        weights = np.minimum(weights, np.quantile(radii, 0.9) / radii)
    return weights


def unwrap(position: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """The same positions, with each angle within half a turn of its circular mean."""
    position = position.astype(float)
    turns = np.exp(1j * position[:, periodic])
    mean = np.angle(turns.sum(0))
    position[:, periodic] = mean + np.angle(turns * np.exp(-1j * mean))
    return position


def find_clusters(
    position: np.ndarray, gradient: np.ndarray, log_density: np.ndarray, most: int
) -> list[np.ndarray]:
    """The members of each well separated group, found by splitting in two again and again."""
    waiting = [np.arange(len(position))]
    done: list[np.ndarray] = []
    while waiting and len(waiting) + len(done) < most:
        members = waiting.pop(0)
        side = _split(position[members], gradient[members], log_density[members])
        if side is None:
            done.append(members)
        else:
            waiting += [members[side], members[~side]]
    return done + waiting


def _split(
    position: np.ndarray, gradient: np.ndarray, log_density: np.ndarray
) -> np.ndarray | None:
    """The clearest cut along the widest axes or in the log density, if any is clear."""
    count = len(position)
    if count < 4 * _LEAST_CLUSTER:
        return None
    root, variances = fit_metric(position, gradient)
    widest = whiten(position - position.mean(0), root)[:, np.argsort(-variances)[:3]]
    # Equally wide axes come in any rotation, so their diagonals are tried too.
    diagonals = [widest + sign * np.roll(widest, 1, axis=1) for sign in (1, -1)]
    views = np.column_stack([widest, *diagonals, log_density - log_density.mean(dtype=float)])
    ordered = np.sort(views, axis=0)
    left = np.arange(_LEAST_CLUSTER, count - _LEAST_CLUSTER + 1)
    sums, squares = np.cumsum(ordered, 0), np.cumsum(ordered**2, 0)
    sizes = np.stack([left, count - left])[..., None]
    means, second = (np.stack([a[left - 1], a[-1] - a[left - 1]]) / sizes for a in (sums, squares))
    deviations = np.sqrt(np.maximum(second - means**2, 0)).sum(0) + 1e-30
    # A handful of particles in a tail are no cluster unless a real gap sets them apart.
    apart = ordered[left] - ordered[left - 1] > deviations * 10 / sizes.min(0) ** 1.5
    separation = apart * (means[1] - means[0]) / deviations
    cut, view = np.unravel_index(separation.argmax(), separation.shape)
    return views[:, view] < ordered[left[cut], view] if separation.max() > _SEPARATION else None
