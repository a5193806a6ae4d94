"""What a solver asks for, and what it gets."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

_NONE = np.zeros(0)


class Curvature(IntEnum):
    NONE = 0
    GAUSS_NEWTON = 1  # As a dense matrix. It takes a gradient for each row.
    HESSIAN = 2  # As an operator.


class Request(NamedTuple):
    """A measurement at θ, on the first `rows` rows of a fixed random order.

    Each row gets `visits` visits, and none asks for the rough loss that needs no draws. With a
    `batch` number, it is one mini-batch of those rows.
    """

    theta: Any
    rows: int
    visits: int = 1
    curvature: int = Curvature.NONE
    batch: int = -1


class Stats(NamedTuple):
    """Means over rows and visits, at one θ.

    `variance` is that of the rows' gradients: a matrix beside the Gauss-Newton one, and otherwise
    a diagonal. The two halves of the visits show what part of it is `noise`, from draws and
    rounding, and likewise for `curvature`. With one visit, the noise is unknown and given as 0.
    """

    loss: Any = np.nan
    gradient: Any = _NONE
    curvature: Any = _NONE
    variance: Any = _NONE
    noise: Any = _NONE
    curvature_noise: Any = _NONE
    mismatch: Any = _NONE  # Half the difference between the two halves' mean gradients.
    penalty_curvature: Any = 0.0
    loss_variance: Any = 0.0
    score_square: Any = 0.0  # The mean of Σs², beside the Gauss-Newton matrix.
    rows: int = 0
    visits: int = 1
    # The first rows' own values, to pair with those at another θ.
    losses: Any = _NONE
    gradients: Any = _NONE
    objective: Any = None  # Of a mini-batch: its loss as a function of θ, for a line search.

    @property
    def finite(self) -> bool:
        parts = self.loss, self.gradient, self.variance, self.curvature
        return all(
            np.isfinite(part).all() for part in parts if isinstance(part, np.ndarray | float)
        )


class Info(NamedTuple):
    """What is reported of a step: the objective and, if there are chains, their mean health."""

    objective: Any = np.nan
    acceptance: Any = np.nan
    divergences: Any = np.nan
    r_hat: Any = np.nan
