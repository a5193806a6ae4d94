"""Ridges that lead to an edge, and on which Monte Carlo noise hides the slope.

The check sets aside a direction along which the score's response is all noise, as it is along a
symmetry of the model. But the response also fades as constrained entries near their edges together,
such as Student's degrees of freedom and scale. A symmetry is flat everywhere, and a ridge is not.
"""

from collections.abc import Callable

import numpy as np

from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Task
from sm_latent.solvers.check import PROBE
from sm_latent.solvers.distance import responses

_REACHES = 1, -1, 2, -2, 4, -4  # The last changes a scale 160,000-fold, near float32's limit.
_LEAST_VISITS = 16  # Chains catch up in the first half of these, so their lag counts as noise.
_CLEAR = 0.1  # A response is seen if noise is less than this share of it. A symmetry's share is 1.


def way_off_ridge(
    task: Task,
    measure: Callable[[Request], Stats],
    request: Request,
    stats: Stats,
    at_edge: np.ndarray,
) -> np.ndarray | None:
    """A θ where the slope can be seen, if `stats`, measured for `request`, come from a ridge."""
    theta = request.theta
    among = task.bounded & ~at_edge & ~task.held(theta, task.gradient(theta, stats))
    if task.exact or stats.variance.ndim == 1 or not among.any():
        return None
    picked = np.eye(len(theta))[:, among]
    here = responses(stats, picked)
    if not here.flat.any():
        return None
    # The constraints' maps are exponential near an edge, so the ridge is straight in θ.
    direction = picked @ (here.turns[:, here.flat].sum(1) / here.units)
    direction /= np.abs(direction).max()
    visits = max(stats.visits, _LEAST_VISITS)
    for step in np.outer(_REACHES, PROBE * direction):
        there = measure(request._replace(theta=theta + step, visits=visits))
        if there.finite and (responses(there, picked).noise_share > _CLEAR).sum() < here.flat.sum():
            return theta + step
    return None
