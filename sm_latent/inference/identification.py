"""The directions of θ that the data identify.

A direction is flat if it changes the score of no row. Unlike a zero of the Hessian, that does not
depend on how near the search came to the optimum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from sm_latent._numbers import float_type
from sm_latent.inference.replicates import cross_moment, cross_square

IDLE = 1e100  # The length of a flat direction that no tolerance excuses.
_BLOCK = 1024  # Responses are widened to double precision this many at a time.


class Directions(NamedTuple):
    """Columns of θ-space. The `identified` ones have a Gauss-Newton matrix of about I.

    Noise and rounding tilt the `flat` ones towards the others, so they are taken to move a
    quantity with the slopes j only if |j·flat|² exceeds |j·identified·tilt|².
    """

    identified: np.ndarray
    flat: np.ndarray
    tilt: np.ndarray
    certain: bool  # Whether the flat ones are so to within rounding, not only within noise.


def identify(responses: np.ndarray) -> Directions:
    """Split θ-space by whether the score's response stands out from noise and from rounding."""
    _, rows, size = responses.shape
    chance = 3 + 1.5 * np.sqrt(size)  # The largest z-score among so many null directions.
    rounding = max((100 * np.finfo(float_type()).eps) ** 2, 1e-12)

    def mean(term: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        blocks = (responses[:, start : start + _BLOCK] for start in range(0, rows, _BLOCK))
        return np.divide(sum(term(block.astype(float)) for block in blocks), rows)

    signal, variance = mean(lambda pair: cross_square(*pair))
    active = signal > chance * np.sqrt(variance / rows)
    idle, certain = IDLE * np.eye(size)[:, ~active], not variance[~active].any()
    if not active.any():
        return Directions(idle[:, :0], idle, np.zeros(0), certain)

    units = 1 / np.sqrt(signal[active])
    metric = mean(lambda pair: cross_moment(*pair[..., active] * units))
    noise = mean(lambda pair: _square((pair[0] - pair[1])[:, active] * units) / 2)
    noise[np.diag_indices_from(noise)] += rounding
    ratios, axes = eigh(metric, noise, overwrite_a=True, overwrite_b=True)
    del metric, noise
    signal, variance = mean(lambda pair: cross_square(*pair[..., active] * units @ axes))
    doubt, floor = chance * np.sqrt(variance / rows), rounding * (axes**2).sum(0)
    flat = np.minimum(signal, ratios) <= doubt + floor
    certain &= bool((doubt[flat] <= 1e3 * floor[flat]).all())

    # The Hessian is not quite zero along a flat direction, so the others keep clear of them.
    kept, across = axes[:, ~flat] / np.sqrt(ratios[~flat]), np.linalg.qr(axes[:, flat])[0]
    kept -= across @ (across.T @ kept)
    identified, moved = np.zeros((size, len(kept.T))), np.zeros((size, flat.sum()))
    identified[active], moved[active] = units[:, None] * kept, units[:, None] * axes[:, flat]
    tilt = 5 * np.sqrt(flat.sum() * (1 + 1 / ratios[~flat]) / (2 * min(rows, 1000)))
    return Directions(identified, np.hstack([idle, moved]), tilt, certain)


def _square(matrix: np.ndarray) -> np.ndarray:
    return matrix.T @ matrix
