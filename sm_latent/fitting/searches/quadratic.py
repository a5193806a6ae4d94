"""The quadratic model of J about a point: its matrix, and its minimiser under an L1 penalty."""

import numpy as np

from sm_latent.fitting.penalty import Penalty

_ORTHANTS = 30


def minimise_quadratic(
    penalty: Penalty, theta: np.ndarray, gradient: np.ndarray, metric: np.ndarray
) -> np.ndarray:
    """Newton's step. With an L1 penalty, one in each orthant until the signs settle."""
    weights = penalty.weights
    if not weights.any():
        return theta - _solve(metric, gradient)

    def value(point: np.ndarray) -> float:
        return (gradient + metric @ (point - theta) / 2) @ (point - theta) + weights @ np.abs(point)

    point = theta
    for _ in range(_ORTHANTS):
        before = value(point)
        point = _sweep(point, gradient + metric @ (point - theta), metric, weights)
        slope = penalty.steepest(point, gradient + metric @ (point - theta))
        signs = np.sign(np.where(point == 0, -slope, point))
        free, step = (signs != 0) | (weights == 0), np.zeros_like(theta)
        step[free] = _solve(metric[np.ix_(free, free)], slope[free])
        for length in 0.5 ** np.arange(12):
            ahead = point - length * step
            ahead[(weights > 0) & (np.sign(ahead) != signs)] = 0
            if value(ahead) < value(point):
                point = ahead
                break
        if before - value(point) <= 1e-6 * (value(theta) - value(point)):
            break
    return point


def _sweep(
    point: np.ndarray, slope: np.ndarray, metric: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """One round of coordinate descent, which gains even where the metric is nearly singular."""
    point = point.copy()
    for i, (row, weight) in enumerate(zip(metric, weights, strict=True)):
        pull = row[i] * point[i] - slope[i]
        best = (pull - min(max(pull, -weight), weight)) / row[i]
        slope, point[i] = slope + (best - point[i]) * row, best
    return point


def _solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    unit = np.diag(matrix) ** -0.5
    return unit * np.linalg.solve(matrix * unit * unit[:, None], unit * vector)


def inverse_of(matrix: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """(matrix + diag(ridge))⁻¹, accurate however different the entries' units are."""
    unit = (np.diag(matrix) + ridge) ** -0.5
    return np.linalg.inv((matrix + np.diag(ridge)) * unit * unit[:, None]) * unit * unit[:, None]


def with_secants(metric: np.ndarray, secants: np.ndarray) -> np.ndarray:
    """M after a BFGS update for each secant, with Powell's damping to keep it positive."""
    curved = metric
    for step, change in secants:
        expected = curved @ step
        predicted, observed = step @ expected, step @ change
        if observed < 0.2 * predicted:
            share = 0.8 * predicted / (predicted - observed)
            change = share * change + (1 - share) * expected
        if predicted > 1e-10 * step**2 @ np.diag(curved):  # Less would be rounding error.
            curved = (
                curved
                + np.outer(change, change) / (step @ change)
                - np.outer(expected, expected) / predicted
            )
    return curved + np.diag(1e-9 * np.diag(metric))
