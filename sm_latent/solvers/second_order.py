"""Solvers for exact objectives that need no dense matrix: a linear solve, and L-BFGS."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from sm_latent._numbers import as_float, float_type
from sm_latent.estimating import Curvature, Request, Stats
from sm_latent.solvers.base import Search, Solver, Status
from sm_latent.solvers.distance import measure_distance

DENSE_LIMIT = 500  # The most parameters for which a search keeps a full matrix.
_REFINEMENTS = 4  # Of a linear solve, to remove its rounding error.
_ITERATIONS = 500  # Of conjugate gradients.
_SECANTS = 20
_ARMIJO = 1e-4  # The share of the predicted fall that a step must make (Nocedal and Wright 2006).
_AIM = 1e-3, 0.05  # Standard errors a direction: to arrive, and to settle if J is flat.
_WINDOW = 50


class LinearSolve(Solver):
    """The minimiser of a quadratic objective. Its refinements are all part of one step."""

    name = "linear solve"
    max_steps = 1

    def init(self, theta: np.ndarray) -> Search:
        return Search(theta, Request(theta, self.task.rows, 1, Curvature.HESSIAN), (0, np.zeros(0)))

    def step(self, search: Search, stats: Stats) -> Search:
        theta, (count, inverse) = search.theta, search.memory
        if not count and stats.finite and len(theta) <= DENSE_LIMIT:
            inverse = _pseudo_inverse(stats.curvature @ np.eye(len(theta)))
        if not (stats.finite and np.isfinite(inverse).all()):
            return search._replace(steps=1, status=Status.NOT_FINITE)
        done = count == _REFINEMENTS or (
            count and _mean_square(stats, stats.gradient) < _AIM[0] ** 2
        )
        if inverse.size:
            theta = theta - inverse @ stats.gradient
        elif not done:
            theta = theta - conjugate_gradients(stats.curvature, stats.gradient, stats.variance)
        search = search._replace(theta=theta, memory=(count + 1, inverse), averaged=stats.rows)
        if done:
            return search._replace(steps=1, request=claim(theta, stats.rows), status=Status.ARRIVED)
        return search._replace(request=search.request._replace(theta=theta))

    def resume(self, search: Search, stats: Stats) -> Search:
        return search._replace(status=Status.STALLED)


def claim(theta: np.ndarray, rows: int, visits: int = 2) -> Request:
    """The measurement that checks θ."""
    dense = len(theta) <= DENSE_LIMIT
    return Request(theta, rows, visits, Curvature.GAUSS_NEWTON if dense else Curvature.NONE)


def conjugate_gradients(
    hessian: LinearOperator, vector: np.ndarray, variance: np.ndarray, tolerance: float = 1e-3
) -> np.ndarray:
    """H⁻¹v. The gradient's `variance` stands in for the diagonal of H, as both carry its units."""
    unit = _units(variance)
    scaled = LinearOperator(hessian.shape, lambda v: unit * (hessian @ (unit * v)), dtype=float)
    return unit * cg(scaled, unit * vector, rtol=tolerance, maxiter=_ITERATIONS)[0]


def _units(variance: np.ndarray) -> np.ndarray:
    """1 / deviation. A variance from a few groups can be small by chance, so those are raised."""
    usual = np.median(variance[variance > 0]) if variance.any() else 1.0
    return (variance + usual) ** -0.5


def _pseudo_inverse(hessian: np.ndarray) -> np.ndarray:
    if not np.isfinite(hessian).all():
        return hessian
    unit = np.where(np.diag(hessian) > 0, np.diag(hessian), 1) ** -0.5
    scaled, precision = hessian * unit * unit[:, None], 4 * np.finfo(float_type()).eps
    return np.linalg.pinv((scaled + scaled.T) / 2, precision, hermitian=True) * unit * unit[:, None]


def _mean_square(stats: Stats, gradient: np.ndarray) -> float:
    distance = measure_distance(stats, gradient, gradient != 0, exact=True)
    return distance.excess / len(gradient)


class _Memory(NamedTuple):
    seen: Stats
    secants: np.ndarray  # Pairs of a step and the change that it made in the gradient.
    losses: np.ndarray  # Of the last steps.
    unit: np.ndarray


@dataclass(frozen=True)
class LimitedMemory(Solver):
    """L-BFGS with backtracking. Under L1, a step stays in one orthant (Andrew and Gao 2007).

    SciPy's own driver cannot hand its state to a checkpoint, so only its two-loop product is used.
    """

    aim: float = _AIM[0]

    name = "L-BFGS"
    max_steps = 2000

    def init(self, theta: np.ndarray) -> Search:
        memory = _Memory(Stats(), np.zeros((0, 2, len(theta))), np.zeros(0), 0 * theta)
        return Search(theta, Request(theta, self.task.rows), memory, averaged=self.task.rows)

    def step(self, search: Search, stats: Stats) -> Search:
        memory, theta, task = search.memory, search.request.theta, self.task
        search, step = search._replace(steps=search.steps + 1), theta - search.theta
        loss = stats.loss + task.penalty.absolute(theta)
        if step.any():
            predicted = -task.gradient(search.theta, memory.seen) @ step
            fall = memory.losses[-1] - loss
            if abs(fall) < 100 * np.finfo(float_type()).eps * abs(loss):  # Lost in rounding.
                fall = predicted - (stats.gradient - memory.seen.gradient) @ step / 2
            if not (stats.finite and fall > _ARMIJO * predicted):
                return self._ask(search, search.theta + step / 4)
            if step @ (change := stats.gradient - memory.seen.gradient) > 0:
                secants = np.concatenate([memory.secants, [[step, change]]])[-_SECANTS:]
                memory = memory._replace(secants=secants)
        elif not stats.finite:
            return search._replace(status=Status.NOT_FINITE)
        else:
            memory = memory._replace(unit=np.sqrt(_units(stats.variance)))
        memory = memory._replace(seen=stats, losses=np.append(memory.losses, loss)[-_WINDOW:])
        search = search._replace(theta=theta, memory=memory)

        gradient = task.gradient(theta, stats)
        left, error = _mean_square(stats, gradient), np.sqrt(stats.loss_variance / stats.rows)
        flat = len(memory.losses) == _WINDOW and memory.losses[0] - loss < _AIM[1] * error
        if left < self.aim**2 or (flat and left < _AIM[1] ** 2):
            return search._replace(request=claim(theta, task.rows), status=Status.ARRIVED)
        direction = _direction(memory, gradient) * ~task.held(theta, gradient)
        direction[(task.penalty.weights > 0) & (direction * gradient > 0)] = 0
        return self._ask(search, np.clip(theta + direction, *task.box(theta, gradient)))

    def resume(self, search: Search, stats: Stats) -> Search:
        return search._replace(status=Status.STALLED)

    def _ask(self, search: Search, theta: np.ndarray) -> Search:
        if np.array_equal(*as_float((theta, search.theta))):  # No step is left to try.
            return search._replace(
                request=claim(search.theta, self.task.rows), status=Status.SETTLED
            )
        return search._replace(request=Request(theta, self.task.rows))


def _direction(memory: _Memory, gradient: np.ndarray) -> Any:
    from scipy.optimize import LbfgsInvHessProduct

    unit, (steps, changes) = memory.unit, memory.secants.swapaxes(0, 1)
    if not len(steps):
        return -unit * (unit * gradient) / np.linalg.norm(unit**2 * gradient)
    unit = unit * np.sqrt(steps[-1] @ changes[-1] / ((unit * changes[-1]) ** 2).sum())
    return -unit * (LbfgsInvHessProduct(steps / unit, changes * unit) @ (unit * gradient))
