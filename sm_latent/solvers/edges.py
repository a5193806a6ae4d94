"""Constrained entries that have come so near an edge that the rest of the way does not matter."""

import numpy as np

from sm_latent.estimating import Stats
from sm_latent.solvers.base import Task
from sm_latent.solvers.distance import error_scale

_FAINT = 0.05  # Standard errors. See `faint`.


def faint(task: Task, stats: Stats) -> np.ndarray:
    """Constrained entries of which a change by 1 is a negligible part of a standard error.

    Their maps approach an edge exponentially, so that is also the distance left to it. Noise makes
    any entry look faint, so one whose gradients are mostly noise does not count.
    """
    noise = (not task.exact) * (stats.roots.noise**2).sum(0)
    return task.bounded & (_influence(stats) < _FAINT) & (stats.variance > 2 * noise)


@np.errstate(all="ignore")
def outward(before: Stats, after: Stats, step: np.ndarray) -> np.ndarray:
    """The direction in which each entry's influence fades exponentially, or 0 if it does not."""
    rate = np.log(_influence(after) + 1e-300) - np.log(_influence(before) + 1e-300)
    return np.where(np.abs(rate) > np.abs(step) / 2, -np.sign(rate * step), 0)


@np.errstate(all="ignore")  # A prior's curvature overflows in the neck of a funnel.
def _influence(stats: Stats) -> np.ndarray:
    """The standard errors in a unit change of each entry, with the others held."""
    variance = stats.variance + error_scale(stats) * stats.penalty_curvature  # As of a prior.
    spread = np.sqrt(variance.clip(1e-300))
    return np.sqrt(stats.rows) * (stats.curvature + stats.penalty_curvature) / spread
