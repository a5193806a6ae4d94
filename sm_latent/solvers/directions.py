"""The directions of θ that the data determine, and the flat ones.

A direction is flat if it changes no row's score: the response to it is all noise and rounding. That
holds however far θ is from the minimum, and however the entries are mixed or constrained. The
search keeps off flat directions, the check looks along them, and the errors leave them out.
"""

from typing import NamedTuple

import numpy as np

from sm_latent._linear import inverse, triangle
from sm_latent._numbers import resolution
from sm_latent.estimating import Stats

FLAT = 0.8  # A direction is flat if noise is this share of the squared response to it,
_CANCELLED = 0.01  # and that is below this share of its entries' own. Otherwise it is only noisy.
CLEAR = 0.1  # The share of noise below which a direction is clearly not flat.
_PIN = 1e-4  # The response that a flat direction is lent, as a share of its entries' own.


class Directions(NamedTuple):
    """Columns of θ-space. The responses to all of them are orthonormal.

    `pins` are rows that, added to the root of C, curve the flat directions and no others.
    """

    determined: np.ndarray
    flat: np.ndarray
    pins: np.ndarray
    shares: np.ndarray  # Of noise in each squared response, in any order.


def sizes_of(stats: Stats, reach: np.ndarray) -> np.ndarray:
    """Each entry's own response. It is at least what would change the score within its `reach`, so
    that an entry whose response is only rounding counts as flat."""
    return np.sqrt(stats.curvature + stats.penalty_curvature + (stats.score_square or 1) / reach**2)


def find_directions(stats: Stats, sizes: np.ndarray, free: np.ndarray) -> Directions:
    """Among the `free` entries, from a dense measurement."""
    roots, sizes, size = stats.roots, sizes[free], len(free)
    curvature, penalty, blur = (
        one[:, free] / sizes for one in (roots.curvature, roots.penalty, roots.blur)
    )
    root = triangle(resolution() * np.eye(len(sizes)), curvature, penalty)
    axes = inverse(root)
    noise = np.vstack([blur @ axes, resolution() * axes])
    if (shares := (noise**2).sum(0)).sum() > CLEAR:  # Otherwise every direction is clear.
        shares, turns = np.linalg.eigh(noise.T @ noise)
        axes, root = axes @ turns, turns.T @ root
    flat = (shares > FLAT) & (_CANCELLED * (1 - (blur**2).sum(0)) @ axes**2 > 1)
    columns, pins = np.zeros((size, len(sizes))), np.zeros((flat.sum(), size))
    columns[free] = axes / sizes[:, None]
    pins[:, free] = _PIN * np.linalg.norm(axes[:, flat], axis=0)[:, None] * root[flat] * sizes
    return Directions(columns[:, ~flat], columns[:, flat], pins, shares)
