"""The gradient that counts where rows sit at kinks of a likelihood, as in a median regression.

No gradient vanishes at such a minimum, but some mean of those around it does. Elsewhere the
shortest such mean leads downhill along the kinks (Goldstein 1977; Wolfe 1975).
"""

import numpy as np
from scipy.optimize import nnls

from sm_latent.estimating import Stats
from sm_latent.solvers.local import Local, Measure

_RADIUS = 0.02  # Within so many standard errors, gradients count as being around θ.
_TRIES = 4  # For each direction.


def with_least_gradient(local: Local, measure: Measure) -> Stats:
    """Each new gradient is taken a little way down the shortest mean so far, until that holds."""
    stats, axes = local.stats, local.directions.determined
    found, least = [stats.gradient], stats.gradient
    for _ in range(_TRIES * (axes.shape[1] + 1)):
        slopes = least @ axes
        if (length := np.linalg.norm(slopes)) * np.sqrt(stats.rows) < _RADIUS:
            break
        step = -axes @ slopes / length * _RADIUS / np.sqrt(stats.rows)
        beside = measure(local.request._replace(theta=local.request.theta + step))
        if not beside.finite or beside.gradient @ axes @ slopes > length**2 / 2:
            break
        found.append(beside.gradient)
        # The last line asks for weights that sum to one. Scaling them to that is then exact.
        system = np.vstack([(found @ axes).T / length, np.ones(len(found))])
        weights = nnls(system, np.eye(len(system))[-1])[0]
        least = weights @ found / weights.sum()
    return stats._replace(gradient=least)
