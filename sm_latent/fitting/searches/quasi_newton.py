"""Searches for exact objectives: one linear solve, and L-BFGS for many parameters."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sm_latent._staging import float_type
from sm_latent.fitting.penalty import minimise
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
            path.append(replace(state, theta=theta, steps=path[-1].steps + 1, loss=float(latest["loss"])))

        before = objective(state.theta)[0] + weights @ np.abs(state.theta)
        if not latest:
            return replace(state, steps=state.steps + 1, status=Status.NOT_FINITE)
        spread = np.sqrt(_pooled(latest["variance"], self.evaluator.bound.space.owners))
        leg = min(max(_LEG, state.steps // 2), steps_left)
        theta = minimise(objective, state.theta, weights, spread**-0.5, leg, took)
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
