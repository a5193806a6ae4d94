"""L-BFGS, whose steps cost no more than a gradient. It leads the way in large or rough searches."""

from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import register_dataclass
from scipy.linalg import cholesky, solve_triangular

from sm_latent._numbers import as_float
from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status, Task, claim
from sm_latent.solvers.distance import slope_square
from sm_latent.solvers.quadratic import add_secant

_ARMIJO = 1e-4  # The share of the predicted fall that a step must make (Nocedal and Wright 2006).
# It ends when the gradient's entries are typically this share of their standard errors, on the true
# loss and on a rough one. A rough loss's own minimum is further from the true one than that.
_AIM = 1 / 100, 1 / 16
# In a valley it also ends once so many steps gain this share of what fitting noise would.
_WINDOW, _LEVEL = 50, 1 / 16
_RIDGE = 0.003  # The share of each entry's own variance that keeps flat directions short.
_FADING = 0.05  # The share of each step in the variances that scale the entries.


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Descent(Search):
    seen: Stats  # At θ.
    secants: np.ndarray
    root: np.ndarray  # Of the matrix that the secants correct: a diagonal, or a triangle.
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
            theta, request, request.rows, seen=Stats(), secants=none, root=none, losses=none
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
        if not step.any() or (task.valleys and (search.root.ndim == 1 or stats.curvature.size)):
            search = replace(search, root=_root(task, search.root, stats))
        seen = Stats(stats.loss, stats.gradient)
        losses = np.append(search.losses[-_WINDOW:], stats.loss)
        search = replace(search, theta=theta, seen=seen, accepted=True, losses=losses)
        gradient = task.gradient(theta, stats)
        # Fitting the rows' own noise gains a log-likelihood half a nat for each parameter.
        gain = (losses[0] - losses[-1]) * stats.rows / (task.size / 2)
        level = task.valleys and len(losses) > _WINDOW and gain < _LEVEL
        if level or slope_square(stats, gradient) < _AIM[self.rough] ** 2:
            return claim(search, task.rows)
        direction = _direction(search, gradient) * ~task.held(theta, gradient)
        direction[task.penalty.sparse & (direction * gradient > 0)] = 0
        by_row = task.valleys and task.sweep.dense and not search.steps % _WINDOW
        search = replace(search, request=search.request._replace(by_row=by_row))
        return _asking(search, np.clip(theta + direction, *task.box(theta, gradient)))


def _asking(search: Descent, theta: np.ndarray) -> Descent:
    """With a request for θ, or with a claim if no step is left to try or to spend."""
    if np.array_equal(*as_float((theta, search.theta))) or search.steps >= LimitedMemory.max_steps:
        return claim(search, search.request.rows)
    return replace(search, request=search.request._replace(theta=theta))


def _root(task: Task, old: np.ndarray, stats: Stats) -> np.ndarray:
    """From the rows' own gradients if they were measured, and otherwise from each entry's variance.

    Those gradients show the way along a valley, in which L-BFGS alone is several times slower.
    """
    # A variance from a few groups can be small by chance, so those are raised.
    usual = np.median(stats.variance[stats.variance > 0]) if stats.variance.any() else 1
    variance = stats.variance + usual
    if stats.curvature.size:
        # An entry that a floor or a kink may stop is kept apart, or its stop would spoil the step.
        apart = np.isfinite(task.floor) | task.penalty.sparse
        rows = stats.roots.variance * ~apart
        return cholesky(rows.T @ rows + np.diag(np.where(apart, 1, _RIDGE) * variance))
    return ((1 - _FADING) * old**4 + _FADING * variance if old.size else variance) ** 0.25


def _direction(search: Descent, gradient: np.ndarray) -> np.ndarray:
    from scipy.optimize import LbfgsInvHessProduct

    root, whole = search.root, search.root.ndim == 2

    def divided(vectors: np.ndarray, side: str) -> np.ndarray:
        return solve_triangular(root, vectors.T, side).T if whole else vectors / root

    slopes = divided(gradient, "T")
    if not len(search.secants):
        return -divided(slopes, "N") / np.linalg.norm(divided(slopes, "N"))
    steps, changes = search.secants.swapaxes(0, 1)
    steps, changes = steps @ root.T if whole else steps * root, divided(changes, "T")
    scale = np.sqrt(steps[-1] @ changes[-1]) / np.linalg.norm(changes[-1])
    return -divided(LbfgsInvHessProduct(steps / scale, changes * scale) @ slopes, "N") * scale**2
