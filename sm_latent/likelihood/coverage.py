"""Whether particles have missed a mode that holds some of the rows."""

import numpy as np
from scipy.spatial.distance import cdist

from sm_latent.geometry import Columns

_COMPARED = 2048
_DENSE = 0.1  # A place counts as dense if this share of the particles have a lower density.
_MISSED = 0.005, 3  # The share and the number of rows that are more than chance.


def missed_rows(
    columns: Columns, rows: tuple[np.ndarray, np.ndarray], drawn: tuple[np.ndarray, np.ndarray]
) -> bool:
    """Whether rows at which the model is dense lie further from every particle than any dense
    particle does from its nearest. Each argument is a pair of x and log p̃(x)."""
    complete = ~np.isnan(rows[0]).any(1)
    x, values = (part[complete][:_COMPARED] for part in rows)
    particles, own = (part[:: -(-len(part) // _COMPARED)] for part in drawn)
    level = np.nanquantile(own, _DENSE)

    def embedded(x: np.ndarray) -> np.ndarray:
        points = columns.embed(x.astype(float))[0] / columns.spread
        return np.hstack([points.real, points.imag])

    between = cdist(embedded(particles[own >= level]), embedded(particles))
    furthest = np.partition(between, 1, axis=1)[:, 1].max()
    alone = cdist(embedded(x[values >= level]), embedded(particles)).min(1) > 2 * furthest
    return bool(alone.sum() >= max(_MISSED[0] * len(x), _MISSED[1]))
