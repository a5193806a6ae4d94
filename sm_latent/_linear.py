"""Linear algebra that keeps its digits when columns are nearly collinear."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

_BLOCK = 64  # LAPACK's block size. On a thousand columns, 32 is a quarter slower.
_DIRECTION_CELLS = 1 << 25  # The most numbers that conjugate gradients keep of their directions.


def triangle(top: np.ndarray, *blocks: np.ndarray) -> np.ndarray:
    """The upper triangular R whose RᵀR is that of the triangular `top` and all `blocks`' rows."""
    for block in blocks:
        if block.size:
            top = lapack.dtpqrt(0, min(len(top), _BLOCK), top, block)[0]
    return top


def inverse(upper: np.ndarray) -> np.ndarray:
    return lapack.dtrtri(upper)[0] if upper.size else upper


def root_of(matrix: np.ndarray) -> np.ndarray:
    """R with RᵀR the positive part of a symmetric matrix, in the units of its diagonal."""
    sizes = np.sqrt(np.abs(np.diag(matrix)))
    units = np.where(sizes > 0, sizes, 1)
    values, axes = np.linalg.eigh(matrix / units / units[:, None])
    return (axes * np.sqrt(values.clip(0))).T * sizes


def conjugate_gradients(
    times: Callable[[np.ndarray], np.ndarray],
    precondition: Callable[[np.ndarray], np.ndarray],
    target: np.ndarray,
    enough: Callable[[np.ndarray, float], bool],
    most: float = np.inf,
) -> tuple[np.ndarray, bool]:
    """x with `times(x)` = `target`, and whether it got as far as `enough(x, residual's length)`.

    The length is in the preconditioner's metric. Unlike SciPy's, it keeps its directions and makes
    each conjugate to all the others. Rounding would otherwise hide the weakest for good.
    """
    size = len(target)
    count = int(min(most, size, _DIRECTION_CELLS // size))
    directions, images = np.empty((2, count, size))
    x, residual = np.zeros(size), target
    for found in range(count):
        direction = precondition(residual)
        if enough(x, np.sqrt(abs(residual @ direction))):
            return x, True
        for _ in range(2):  # The second pass removes the rounding of the first.
            direction = direction - images[:found] @ direction @ directions[:found]
        image = times(direction)
        if not (curvature := direction @ image) > 0:
            return x, False
        directions[found], images[found] = np.array([direction, image]) / np.sqrt(curvature)
        lengths = directions[: found + 1] @ residual
        x, residual = (
            x + lengths @ directions[: found + 1],
            residual - lengths @ images[: found + 1],
        )
    return x, count == size
