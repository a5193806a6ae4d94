"""How far θ is from the optimum, beside the estimate's own statistical and Monte Carlo errors.

All are squared distances in the Gauss-Newton metric M, which measures a change of θ by the change
that it makes in the score, and so does not depend on the parameters' units. The estimate's own
error is tr(M⁻¹V)/n, with V the covariance of the rows' gradients.
"""

from typing import NamedTuple

import numpy as np

from sm_latent._numbers import float_type
from sm_latent.estimating import Moments
from sm_latent.fitting.penalty import Penalty
from sm_latent.fitting.searches.quadratic import inverse_of, minimise_quadratic

_TINY = 1e-150
_LEAST_SHARE = 1 / 5  # Every direction counts for at least this much of an average one.
_MOST_ERROR = 30  # In units of the mean |loss| · parameters / rows. A sound fit has 1 to 10.


class Yardstick(NamedTuple):
    error: float
    noise: float  # The Monte Carlo error of one pass.
    metric: np.ndarray  # M, made invertible.
    axes: np.ndarray  # The distance that a gradient stands for is |gradient @ axes|².
    errors: np.ndarray  # Rough standard errors.
    scales: np.ndarray  # The diagonal of M, raised where an entry has lost its hold on the score.
    holds: np.ndarray  # The largest Mᵢᵢ²/Vᵢᵢ of late, which does not depend on the size of J.

    @classmethod
    def measure(
        cls,
        theta: np.ndarray,
        metric: np.ndarray,
        seen: Moments,
        repeat: np.ndarray | None,
        last: "Yardstick | None",
        bounded: np.ndarray,
        ridge: float,
    ) -> "Yardstick":
        """`repeat` is the change in rows' gradients between two visits, which shows the noise.

        Three things count as flat: directions with less than `ridge` of their entries' curvature,
        the last stretch to a constraint's edge, and a unit that saturates.
        """
        size, diagonal = len(theta), np.maximum(np.diag(metric), _TINY)
        squares = seen.covariance + np.outer(seen.gradient, seen.gradient)
        inverse = inverse_of(metric, max(1e-4, ridge) * diagonal)
        pooled = max((inverse * squares).sum() / size, _TINY)
        each = _at_most(pooled, np.diag(squares), np.diag(seen.metric))
        holds = np.maximum(0.95 * last.holds if last else 0, diagonal / each)
        typical = np.abs(seen.losses).mean()
        scales = np.maximum(holds * np.minimum(each, 1e3 * typical), diagonal)

        total, noise = _split(seen, repeat, inverse)
        shares = each / pooled * (total - noise) / size
        metric = metric + np.diag(ridge * scales + bounded * shares / 4)
        axes, widths = _principal_axes(squares, metric)
        weights = (
            _LEAST_SHARE * pooled / _at_most(pooled, widths, (seen.metric @ axes * axes).sum(0))
        )
        errors = np.sqrt((axes**2).sum(1) * shares)
        axes *= np.sqrt(np.maximum(weights, 1))

        total, noise = _split(seen, repeat, axes @ axes.T)
        most = _MOST_ERROR * typical * size / seen.rows
        rounding = 2e3 * np.finfo(float_type()).eps * (np.abs(theta) + 1e-3)
        error = min(total - noise, most) + rounding**2 @ (
            diagonal * np.maximum(_LEAST_SHARE * pooled / each, 1)
        )
        return cls(error, noise, metric, axes, errors, scales, holds)

    @property
    def total(self) -> float:
        return self.error + self.noise

    def steadied(self, last: "Yardstick", weight: float) -> "Yardstick":
        """With the errors averaged over visits, while θ hardly moves."""
        return self._replace(
            error=last.error + weight * (self.error - last.error),
            noise=last.noise + weight * (self.noise - last.noise),
        )

    def distance_left(self, penalty: Penalty, theta: np.ndarray, gradient: np.ndarray) -> float:
        """The squared length of Newton's step."""
        step = minimise_quadratic(penalty, theta, gradient, self.metric) - theta
        return float(((step @ self.metric @ self.axes) ** 2).sum())


def _split(seen: Moments, repeat: np.ndarray | None, norm: np.ndarray) -> tuple[float, float]:
    """The squared error of the mean gradient in `norm`, and the part that is Monte Carlo noise."""
    total, noise = max((norm * seen.covariance).sum(), _TINY), 0.0
    if repeat is not None:
        repeat = repeat - repeat.mean(0)
        noise = min((repeat @ norm * repeat).sum(1).mean() / 2, 0.95 * total)
    return total / seen.rows, noise / seen.rows


def _at_most(limit: float, variance: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """variance / curvature, which is `limit` where that is more or has no value."""
    known = (variance > 0) & (variance < limit * curvature)
    return np.maximum(
        np.divide(variance, curvature, np.full(len(known), limit), where=known), 1e-12 * limit
    )


def _principal_axes(matrix: np.ndarray, metric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns that are orthonormal under `metric` and diagonalise `matrix`, and that diagonal."""
    unit = np.diag(metric) ** -0.5
    root = unit[:, None] * np.linalg.inv(np.linalg.cholesky(metric * unit * unit[:, None])).T
    widths, turn = np.linalg.eigh(root.T @ matrix @ root)
    return root @ turn, widths
