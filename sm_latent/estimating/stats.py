"""What a solver asks for, and what it gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

_NONE = np.zeros(0)

Products = Callable[[np.ndarray], np.ndarray]  # A matrix, known only by what it does to a vector.


class Request(NamedTuple):
    """A measurement at θ, on the first `rows` rows of a fixed random order.

    Each row gets `visits` visits, and none asks for the rough loss that needs no draws. `by_row`
    asks for each row's own gradient and responses. With a `batch` number, it is one mini-batch.
    """

    theta: Any
    rows: int
    visits: int = 1
    by_row: bool = False
    batch: int = -1


class Roots(NamedTuple):
    """Matrices M, each kept as an R with RᵀR = M. That needs half the digits that M would.

    V is the covariance of the rows' gradients. C is the Gauss-Newton matrix: the mean outer product
    of the *responses*, which are the gradients in θ of a row's score. The two halves of the visits
    show what part of each comes from draws and rounding. With one visit that part is given as 0.

    Unless a sweep is `dense`, the roots have only a few rows, and are right only on average.
    """

    variance: Any = _NONE
    noise: Any = _NONE  # Of V.
    curvature: Any = _NONE
    blur: Any = _NONE  # Of C.
    penalty: Any = _NONE  # The positive part of the Hessian of a penalty's smooth part.


class Stats(NamedTuple):
    """Means over rows and visits, at one θ. All after `visits` need a request `by_row`."""

    loss: Any = np.nan
    gradient: Any = _NONE
    variance: Any = _NONE  # The diagonal of V.
    loss_variance: Any = 0.0
    rows: int = 0
    visits: int = 1
    curvature: Any = _NONE  # The diagonal of C,
    penalty_curvature: Any = 0.0  # and that of the penalty's Hessian.
    roots: Roots = Roots()
    score_square: Any = 0.0  # The mean of Σs².
    # The first rows' own values, to pair with those at another θ.
    losses: Any = _NONE
    gradients: Any = _NONE
    objective: Any = None  # Of a mini-batch: its loss as a function of θ, for a line search.

    @property
    def finite(self) -> bool:
        parts = self.loss, self.gradient, self.variance, self.curvature, self.roots
        return all(np.isfinite(part).all() for part in jax.tree.leaves(parts))


class Info(NamedTuple):
    """What is reported of a step: the objective and, if there are chains, their mean health."""

    objective: Any = np.nan
    acceptance: Any = np.nan
    divergences: Any = np.nan
    r_hat: Any = np.nan
