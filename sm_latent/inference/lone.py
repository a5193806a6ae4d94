"""Directions of θ that rest on one cluster, or on one row.

The estimate makes the sum of the gradients vanish. If only one cluster has any gradient along some
direction, its own sum vanishes there, and the sandwich sees none of the variance that it causes.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import groupby
from operator import itemgetter

import numpy as np

from sm_latent._linear import triangle
from sm_latent.data import RowDependence

_ALL = 1e-4  # A cluster holds a direction if all others together have less than this share of it.
_STILL = 1e-4  # Gradients vanish along a direction if they have this share of their usual size.


def lone_directions(
    gradients: Callable[[int], np.ndarray], pieces: list[np.ndarray], dependence: RowDependence
) -> np.ndarray:
    """Orthonormal columns, from the `gradients` of each piece's rows, where the Hessian is I."""
    size = gradients(0).shape[1]
    # With few rows, each is alone in some direction, and no entry need lean on that.
    if not 0 < 2 * size <= sum(map(len, pieces)):
        return np.zeros((size, 0))
    root = reduce(triangle, map(gradients, range(len(pieces))), np.zeros((size, size)))
    _, spreads, axes = np.linalg.svd(root)
    varied = spreads > _STILL * np.median(spreads)  # A row that is alone has no gradient left.
    found, whitening = [axes[~varied]], axes[varied].T / spreads[varied]

    def parts() -> Iterator[tuple[int, np.ndarray]]:
        for number, piece in enumerate(pieces if dependence.clustered else []):
            labels, starts = np.unique(np.asarray(dependence.keys)[piece], return_index=True)
            yield from zip(labels, np.split(gradients(number) @ whitening, starts[1:]), strict=True)

    for _, own in groupby(parts(), itemgetter(0)):  # A cluster may go on in the next piece.
        cluster = np.vstack([part for _, part in own])
        if (cluster**2).sum() > 1 - _ALL:
            _, shares, turns = np.linalg.svd(cluster, full_matrices=False)
            found.append(turns[shares**2 > 1 - _ALL] @ whitening.T)
    return np.linalg.qr(np.vstack(found).T)[0]
