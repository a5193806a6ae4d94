"""The claim of a network: J has settled, and the data do not determine its many weights.

Where the data determine the parameters, each acts in the same way at any θ within their standard
errors. In a network, many weights act quite differently after such a move, since others make up
for them. They can go on fitting the rows' own noise, so there is no minimum to be near.
"""

from dataclasses import replace

import numpy as np

from sm_latent.solvers.distance import slope_square
from sm_latent.solvers.local import Local, Measure
from sm_latent.solvers.penalty import Penalty
from sm_latent.solvers.quadratic import Quadratic

# A weight is spare if the move would change its response by this multiple of itself. A level with
# one event in a Poisson or logistic regression, the least determined that they have, gives about ½.
_CHANGE = 3.0
# So many must act on one row, as four hidden units of one input do. Fewer are a term that has run
# off, and no network, even if each of many groups has such a term.
_FEWEST = 12
_PROBE = 1e-6  # The share of the move that is made. The density must barely change.
_ROUGHLY = 1e-3
# The move is damped by this share of each entry's own effect. Otherwise noise would carry it far
# along a flat direction, such as the rotation of loadings, and that too changes their responses.
_DAMPING = 1e-3


def has_spare_weights(local: Local, measure: Measure) -> bool:
    """The move is that which another sample of rows would cause, were there no penalty."""
    task, request, stats = local.task, local.request, local.stats
    # J has not settled while the typical entry's slope stands out from the rows' own scatter.
    if task.size < _FEWEST or slope_square(stats, local.gradient) > 1:
        return False
    roots = stats.roots._replace(penalty=stats.roots.penalty[:0])
    chance = np.random.default_rng(0).normal(size=len(roots.variance)) @ roots.variance
    stats = stats._replace(gradient=chance / np.sqrt(task.rows), penalty_curvature=0, roots=roots)
    other = Local(
        replace(task, penalty=Penalty(None, np.zeros(task.size))), request, stats, ~local.free
    )
    ridge = (_DAMPING * other.sizes) ** 2
    move = Quadratic(other, lambda v: other.curvature(v) + ridge * v, share=_ROUGHLY).step()
    before, after = (
        np.sqrt(measure(request._replace(theta=request.theta + share * move, visits=1)).curvature)
        for share in (0, _PROBE)
    )
    spare = np.abs(after - before) > _PROBE * _CHANGE * before
    return ((stats.gradients != 0) & spare).sum(1).max() >= _FEWEST
