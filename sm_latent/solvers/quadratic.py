"""The quadratic model of J about a point, and its minimiser within a box and a radius."""

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from sm_latent.solvers.distance import rounding_share

_ACTIVE_SETS = 20
_POWELL = 0.2  # The least share of its curvature that a secant leaves along a step (Powell 1978).


def constrained_step(
    matrix: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray, radius: float
) -> np.ndarray:
    """The least damped step between `low` and `high` that is no longer than `radius`.

    The entries must be scaled so that the matrix has a diagonal of about 1 or less.
    """
    damping, enough, too_little = 100 * rounding_share(), np.inf, 0.0
    best = np.zeros(len(gradient))
    while np.isfinite(damping) and enough > 1.5 * too_little:
        try:
            step = _in_box(matrix + damping * np.eye(len(matrix)), gradient, low, high)
        except LinAlgError:  # Rounding left the matrix short of positive definite.
            step = np.inf + best * 0
        length = np.linalg.norm(step)
        if length <= radius and np.isfinite(length):
            best, enough = step, damping
            if not too_little or length > 0.8 * radius:
                break
        else:
            too_little = damping
        most = min(enough, max(np.linalg.norm(gradient) / radius, 100 * too_little))
        damping = np.sqrt(too_little * most) if most > 4 * too_little or enough < np.inf else most
    return best


def _in_box(
    matrix: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The minimiser of g·δ + ½δᵀAδ, by projected Newton steps (Bertsekas 1982)."""

    def value(step: np.ndarray) -> float:
        return (gradient + matrix @ step / 2) @ step

    step, blocked = np.zeros(len(gradient)), np.zeros(len(gradient), bool)
    for _ in range(_ACTIVE_SETS + len(step) // 4):
        slope = gradient + matrix @ step
        free = ~(blocked | ((step <= low) & (slope >= 0)) | ((step >= high) & (slope <= 0)))
        newton = np.zeros(len(step))
        if free.any():
            newton[free] = -cho_solve(cho_factor(matrix[np.ix_(free, free)]), slope[free])
        ends = np.where(newton > 0, high, low)
        room = np.divide(ends - step, newton, np.full(len(step), np.inf), where=newton != 0)
        if room.min() >= 1:
            step = step + newton
            slope = gradient + matrix @ step
            if not (~free & (low < high) & np.where(step <= low, slope < 0, slope > 0)).any():
                break
            blocked[:] = False
        else:  # As far as the first bound, or the projection of a longer step if that is lower.
            lengths = [room.min(), *(one for one in (1, 0.3, 0.1) if one > room.min())]
            options = [np.where(room <= one, ends, step + one * newton) for one in lengths]
            step = min(options, key=value)
            blocked = (step <= low) | (step >= high)
    return step


def with_secants(matrix: np.ndarray, secants: np.ndarray) -> np.ndarray:
    """The matrix after a BFGS update for each pair of a step and its change in the gradient."""
    for step, change in secants:
        expected = matrix @ step
        predicted, observed = step @ expected, step @ change
        if predicted <= 100 * rounding_share() * step**2 @ np.diag(matrix):
            continue
        if observed < _POWELL * predicted:
            share = (1 - _POWELL) * predicted / (predicted - observed)
            change = share * change + (1 - share) * expected
        matrix = matrix + np.outer(change, change) / (step @ change)
        matrix -= np.outer(expected, expected) / predicted
    return matrix
