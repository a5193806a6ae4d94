"""The quadratic model of J about a point, and its minimiser within a box and a radius."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from sm_latent.solvers.distance import rounding_share

_DAMPINGS, _ACTIVE_SETS = 40, 20  # The most that are tried for one step.
_POWELL = 0.2  # The least share of its curvature that a secant leaves along a step (Powell 1978).


def constrained_step(
    matrix: np.ndarray,
    metric: np.ndarray,
    gradient: np.ndarray,
    box: list[np.ndarray],
    radius: float,
) -> np.ndarray:
    """The least damped step within `box` whose length in `metric` is at most `radius`.

    The entries must be scaled so that the matrix has a diagonal of about 1 or less.
    """
    matrix = matrix + 100 * rounding_share() * np.eye(len(matrix))
    best, factor, short, long = np.zeros(len(gradient)), 1.0, 1.0, np.inf  # Of 1 + the damping.
    for _ in range(_DAMPINGS):
        try:
            step = _in_box(matrix + (factor - 1) * metric, gradient, *box)
            length = np.sqrt(step @ metric @ step)
        except ValueError:  # Rounding left the matrix short of positive definite.
            length = 2 * radius if np.isfinite(radius) else np.nan
        if length <= radius:
            best, long = step, factor
            if factor == 1 or length > 0.7 * radius:
                break
        else:
            short = factor
        if long < np.inf:
            factor = 1 + np.sqrt((long - 1) * max(short - 1, 1e-4 * (long - 1)))
        else:
            factor *= np.fmax(length / radius, 2)
    return best


def _in_box(
    matrix: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The minimiser of g·δ + ½δᵀAδ, by projected Newton steps (Bertsekas 1982)."""

    def value(step: np.ndarray) -> float:
        return (gradient + matrix @ step / 2) @ step

    step, blocked = np.clip(0, low, high), np.zeros(len(gradient), bool)
    for _ in range(_ACTIVE_SETS + len(step) // 4):
        slope = gradient + matrix @ step
        free = (low < high) & ~(
            blocked | ((step <= low) & (slope >= 0)) | ((step >= high) & (slope <= 0))
        )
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
