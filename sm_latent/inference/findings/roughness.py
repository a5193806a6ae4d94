"""Whether the rows are enough to show the curvature of the score-matching objective.

J holds second derivatives in x. Where a bend of width w moves with θ, the noise in J's curvature is
about 1 / √(n w³) of the curvature itself. Once that is large, J has narrow false minima wherever
a few rows line up on the bend, and the standard errors there are far too small.
"""

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.solvers.local import Local

_NOISE = 0.2  # The largest relative error of a curvature, and so of the standard error it gives.
_AXES = 32  # The most that are measured. Each takes two passes over the rows.


def is_rough(local: Local) -> bool:
    """`local` has each row's loss at the estimate, from a sweep that is exact and dense."""
    sweep, request, centre = local.task.sweep, local.request, local.stats.losses

    def losses(step: np.ndarray) -> np.ndarray:
        beside = request._replace(theta=request.theta + step)
        return sweep.measure(beside, sweep.new_state(), random_key(0))[0].losses

    # These steps are a small share of a standard error.
    for step in local.directions.determined.T[:_AXES] / local.stats.rows:
        ahead, behind = losses(step), losses(-step)
        if len(ahead) == len(behind) == len(centre):  # Otherwise some loss is not finite.
            curvatures = ahead + behind - 2 * centre
            if curvatures.std() / np.sqrt(len(centre)) > _NOISE * abs(curvatures.mean()):
                return True
    return False
