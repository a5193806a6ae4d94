"""L-BFGS, whose steps cost no more than a gradient. It leads the way in large or rough searches."""

from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import register_dataclass

from sm_latent._numbers import as_float
from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status, claim
from sm_latent.solvers.distance import slope_square
from sm_latent.solvers.quadratic import add_secant

_ARMIJO = 1e-4  # The share of the predicted fall that a step must make (Nocedal and Wright 2006).
# It ends when the gradient's entries are typically this share of their standard errors, on the true
# loss and on a rough one. A rough loss's own minimum is further from the true one than that.
_AIM = 1 / 100, 1 / 16
# In a valley it also ends once so many steps gain this share of what fitting noise would.
_WINDOW, _LEVEL = 50, 1 / 16
_FADING = 0.05  # The share of each step in the variances that scale the entries.


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Descent(Search):
    seen: Stats  # At θ.
    secants: np.ndarray
    unit: np.ndarray  # Of each entry, for the matrix that the secants correct.
    losses: np.ndarray  # After the last few steps.


@dataclass(frozen=True)
class LimitedMemory(Solver[Descent]):
    """With backtracking. Under L1, a step stays in one orthant (Andrew and Gao 2007).

    SciPy's own driver cannot hand its state to a checkpoint, so only its two-loop product is used.
    """

    rough: bool = False

    name = "L-BFGS"

    def init(self, theta: np.ndarray) -> Descent:
        request, none = Request(theta, self.task.rows, int(not self.rough)), np.zeros(0)
        return Descent(
            theta, request, request.rows, seen=Stats(), secants=none, unit=none, losses=none
        )

    def step(self, search: Descent, stats: Stats) -> Descent:
        task, theta, seen = self.task, search.request.theta, search.seen
        search, step = replace(search, steps=search.steps + 1), theta - search.theta
        if step.any():
            fall = seen.loss - stats.loss + task.penalty.fall(search.theta, theta)
            if not (stats.finite and fall > -_ARMIJO * task.gradient(search.theta, seen) @ step):
                return _asking(replace(search, accepted=False), search.theta + step / 4)
            if step @ (change := stats.gradient - seen.gradient) > 0:
                search = replace(search, secants=add_secant(search.secants, step, change))
        elif not stats.finite:
            return replace(search, status=Status.NOT_FINITE)
        # A variance from a few groups can be small by chance, so those are raised.
        usual = np.median(stats.variance[stats.variance > 0]) if stats.variance.any() else 1
        if not step.any():
            search = replace(search, unit=(stats.variance + usual) ** -0.25)
        elif task.valleys:  # They lead far from the start, whose scales then mean little.
            variance = (1 - _FADING) * search.unit**-4 + _FADING * (stats.variance + usual)
            search = replace(search, unit=variance**-0.25)
        losses = np.append(search.losses[-_WINDOW:], stats.loss)
        search = replace(search, theta=theta, seen=stats, accepted=True, losses=losses)
        gradient = task.gradient(theta, stats)
        # Fitting the rows' own noise gains a log-likelihood half a nat for each parameter.
        gain = (losses[0] - losses[-1]) * stats.rows / (task.size / 2)
        level = task.valleys and len(losses) > _WINDOW and gain < _LEVEL
        if level or slope_square(stats, gradient) < _AIM[self.rough] ** 2:
            return claim(search, task.rows)
        direction = _direction(search, gradient) * ~task.held(theta, gradient)
        direction[task.penalty.sparse & (direction * gradient > 0)] = 0
        return _asking(search, np.clip(theta + direction, *task.box(theta, gradient)))


def _asking(search: Descent, theta: np.ndarray) -> Descent:
    """With a request for θ, or with a claim if no step is left to try or to spend."""
    if np.array_equal(*as_float((theta, search.theta))) or search.steps >= LimitedMemory.max_steps:
        return claim(search, search.request.rows)
    return replace(search, request=search.request._replace(theta=theta))


def _direction(search: Descent, gradient: np.ndarray) -> np.ndarray:
    from scipy.optimize import LbfgsInvHessProduct

    unit = search.unit
    if not len(search.secants):
        return -(unit**2) * gradient / np.linalg.norm(unit**2 * gradient)
    steps, changes = search.secants.swapaxes(0, 1)
    unit = unit * np.sqrt(steps[-1] @ changes[-1]) / np.linalg.norm(unit * changes[-1])
    return -unit * (LbfgsInvHessProduct(steps / unit, changes * unit) @ (unit * gradient))
