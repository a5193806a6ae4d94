"""Searches for exact objectives: one linear solve, and L-BFGS for many parameters."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sm_latent._numbers import float_type
from sm_latent.fitting.searches.base import Search, State, Status
from sm_latent.fitting.searches.first_order import gradient_is_noise, improvement_is_negligible

_LEG = 50


class _Exact(Search):
    def start(self, theta: np.ndarray, rows: int) -> State:
        return State(theta=theta, rows=rows, averaged=rows)


class LinearSolve(_Exact):
    """The minimiser of a quadratic objective. The solve is repeated to remove rounding error."""

    name = "linear solve"
    max_steps = 1

    def advance(self, state: State, steps_left: int, report: Callable[[State], None]) -> State:
        places, theta = self.evaluator.first(state.rows), state.theta
        hessian = self.evaluator.hessian(theta, places)
        if not np.isfinite(hessian).all():
            return replace(state, steps=1, status=Status.NOT_FINITE)
        unit = np.where(np.diag(hessian) > 0, np.diag(hessian), 1) ** -0.5
        precision = 4 * np.finfo(float_type()).eps
        inverse = np.linalg.pinv(hessian * unit * unit[:, None], precision, hermitian=True)
        for _ in range(4):
            losses, gradient, variance = self.evaluator.gradient(theta, places)
            if not np.isfinite([losses.sum(), *gradient]).all():
                return replace(state, steps=1, status=Status.NOT_FINITE)
            theta = theta - unit * (inverse @ (unit * gradient))
        rounding = (1e3 * precision * np.abs(hessian) @ np.abs(theta)) ** 2
        solved = gradient_is_noise(gradient, variance / state.rows + rounding, 0.01)
        status = Status.CONVERGED if solved else Status.STALLED
        return replace(state, theta=theta, steps=1, loss=self.evaluator.mean(losses), status=status)


class LimitedMemory(_Exact):
    """SciPy's L-BFGS-B, in legs. Each leg rescales θ, and ends with a test of convergence."""

    name = "L-BFGS"
    max_steps = 2000

    def advance(self, state: State, steps_left: int, report: Callable[[State], None]) -> State:
        places, weights = self.evaluator.first(state.rows), self.penalty.weights
        latest: dict[str, np.ndarray] = {}
        path = [state]

        def objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
            losses, gradient, variance = self.evaluator.gradient(theta, places)
            value, slope = self.penalty.smooth(theta)
            loss = self.evaluator.mean(losses)
            if not np.isfinite([loss, *gradient]).all():
                return 1e30, np.zeros_like(theta)
            latest.update(losses=losses, loss=loss, gradient=gradient + slope, variance=variance)  # type: ignore[call-overload]
            return loss + value, gradient + slope

        def took(theta: np.ndarray) -> None:
            if len(path) > 1:
                report(path[-1])
            path.append(
                replace(state, theta=theta, steps=path[-1].steps + 1, loss=float(latest["loss"]))
            )

        before = objective(state.theta)[0] + weights @ np.abs(state.theta)
        if not latest:
            return replace(state, steps=state.steps + 1, status=Status.NOT_FINITE)
        spread = np.sqrt(_pooled(latest["variance"], self.evaluator.bound.space.owners))
        leg = min(max(_LEG, state.steps // 2), steps_left)
        theta = _minimise(objective, state.theta, weights, spread**-0.5, leg, took)
        after = objective(theta)[0] + weights @ np.abs(theta)

        gradient = self.penalty.steepest(theta, latest["gradient"])
        flat = gradient_is_noise(gradient, latest["variance"] / state.rows, 0.01)
        spread_of_losses = np.sqrt(self.evaluator.mean((latest["losses"] - latest["loss"]) ** 2))
        if flat and improvement_is_negligible(before - after, spread_of_losses, state.rows):
            status = Status.CONVERGED
        else:
            status = Status.RUNNING if after < before else Status.STALLED
        steps = max(path[-1].steps, state.steps + 1)
        return replace(state, theta=theta, steps=steps, loss=float(latest["loss"]), status=status)


def _pooled(variance: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each entry's variance, replaced by the mean over its parameter."""
    _, groups = np.unique(owners, return_inverse=True)
    means = np.bincount(groups, variance) / np.bincount(groups)
    return np.where(means > 0, means, 1)[groups]


def _minimise(
    function: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    weights: np.ndarray,
    unit: np.ndarray,
    steps: int,
    callback: Callable[[np.ndarray], None],
) -> np.ndarray:
    """L-BFGS-B on `function` + `weights` · |θ|, with θ in multiples of `unit`.

    A penalised entry is the difference of two non-negative ones, which the bounds hold at zero.
    """
    from scipy.optimize import Bounds, minimize

    sparse, size = weights > 0, len(start)

    def join(parts: np.ndarray) -> np.ndarray:
        theta = parts[:size].copy()
        theta[sparse] -= parts[size:]
        return theta * unit

    costs = np.concatenate([weights * unit, (weights * unit)[sparse]])

    def split(parts: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(join(parts))
        return value + costs @ parts, np.concatenate(
            [gradient * unit, -(gradient * unit)[sparse]]
        ) + costs

    scaled = start / unit
    parts = np.concatenate([np.where(sparse, scaled.clip(0), scaled), (-scaled[sparse]).clip(0)])
    result = minimize(
        split,
        parts,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(np.where(costs > 0, 0, -np.inf), np.inf),
        callback=lambda parts: callback(join(parts)),
        options={"maxiter": steps, "maxcor": 20, "ftol": 0, "gtol": 1e-10},
    )
    return join(result.x)
