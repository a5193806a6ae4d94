"""L-BFGS, whose steps cost no more than a gradient. It leads the way in large or rough searches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sm_latent._numbers import as_float
from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status, claim
from sm_latent.solvers.distance import slope_square

_SECANTS = 20
_ARMIJO = 1e-4  # The share of the predicted fall that a step must make (Nocedal and Wright 2006).
# It ends when the gradient's entries are typically this share of their standard errors, on a rough
# loss and on the true one. A rough loss's own minimum is further from the true one than that.
_AIM = 1 / 16, 1 / 100


class _Memory(NamedTuple):
    seen: Stats
    secants: np.ndarray  # Pairs of a step and the change that it made in the gradient.
    unit: np.ndarray
    loss: float = np.nan


@dataclass(frozen=True)
class LimitedMemory(Solver):
    """With backtracking. Under L1, a step stays in one orthant (Andrew and Gao 2007).

    SciPy's own driver cannot hand its state to a checkpoint, so only its two-loop product is used.
    """

    visits: int  # 0 for the rough loss.

    name = "L-BFGS"

    def init(self, theta: np.ndarray) -> Search:
        memory = _Memory(Stats(), np.zeros((0, 2, len(theta))), 0 * theta)
        return Search(
            theta, Request(theta, self.task.rows, self.visits), memory, averaged=self.task.rows
        )

    def step(self, search: Search, stats: Stats) -> Search:
        memory, theta, task = search.memory, search.request.theta, self.task
        search, step = search._replace(steps=search.steps + 1), theta - search.theta
        loss = stats.loss + task.penalty.absolute(theta)
        if step.any():
            predicted = -task.gradient(search.theta, memory.seen) @ step
            if not (stats.finite and memory.loss - loss > _ARMIJO * predicted):
                return _asking(search._replace(accepted=False), search.theta + step / 4)
            if step @ (change := stats.gradient - memory.seen.gradient) > 0:
                secants = np.concatenate([memory.secants, [[step, change]]])[-_SECANTS:]
                memory = memory._replace(secants=secants)
        elif not stats.finite:
            return search._replace(status=Status.NOT_FINITE)
        else:  # A variance from a few groups can be small by chance, so those are raised.
            usual = np.median(stats.variance[stats.variance > 0]) if stats.variance.any() else 1
            memory = memory._replace(unit=(stats.variance + usual) ** -0.25)
        memory = memory._replace(seen=stats, loss=loss)
        search = search._replace(theta=theta, memory=memory, accepted=True)

        gradient = task.gradient(theta, stats)
        if slope_square(stats, gradient) < _AIM[self.visits] ** 2 or search.steps >= self.max_steps:
            return claim(search, task.rows)
        direction = _direction(memory, gradient) * ~task.held(theta, gradient)
        direction[(task.penalty.weights > 0) & (direction * gradient > 0)] = 0
        return _asking(search, np.clip(theta + direction, *task.box(theta, gradient)))


def _asking(search: Search, theta: np.ndarray) -> Search:
    if np.array_equal(*as_float((theta, search.theta))):  # No step is left to try.
        return claim(search, search.request.rows)
    return search._replace(request=search.request._replace(theta=theta))


def _direction(memory: _Memory, gradient: np.ndarray) -> Any:
    from scipy.optimize import LbfgsInvHessProduct

    unit, (steps, changes) = memory.unit, memory.secants.swapaxes(0, 1)
    if not len(steps):
        return -unit * (unit * gradient) / np.linalg.norm(unit**2 * gradient)
    unit = unit * np.sqrt(steps[-1] @ changes[-1] / ((unit * changes[-1]) ** 2).sum())
    return -unit * (LbfgsInvHessProduct(steps / unit, changes * unit) @ (unit * gradient))
