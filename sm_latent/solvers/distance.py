"""How far θ is from the minimum, in the estimate's own standard errors.

Newton's step is H⁻¹g, and the estimate has the covariance H⁻¹VH⁻¹/n, with V that of the rows'
gradients. H cancels: over all directions, the longest that the step is in standard errors is
√(n gᵀV⁻¹g). That depends on no damping, no units and no choice of coordinates.
"""

from typing import NamedTuple

import numpy as np

from sm_latent._linear import inverse, triangle
from sm_latent._numbers import resolution
from sm_latent.estimating import Stats
from sm_latent.solvers.local import Local

EXACT_AIM = 1e-3  # Standard errors from the minimum, at which a search of an exact objective ends.
# V vanishes along a direction that rests on rows which the fit matches exactly, as the mean of a
# level with one row does. So this share of the variance that the model implies is added to it.
_IMPLIED = 0.01
_LEAST_SIGNAL = 0.02  # The least share of a variance that is taken not to be noise.
_CHANCE = 4.0  # Deviations within which the gradient along a flat direction is put down to noise.
_NOISE_SOLVES = 2  # They leave the noise's estimate half as variable as the step's own length.
_ROUGHLY = 0.01  # The relative residual at which a solve that need not be thorough may stop.


class Distance(NamedTuple):
    """Along axes with independent noise, in standard errors: Newton's step, and the variance of its
    Monte Carlo error. Unless it is `complete`, the true step may be longer."""

    step: np.ndarray
    noise: np.ndarray
    complete: bool = True

    @property
    def size(self) -> int:
        return max(len(self.step), 1)

    @property
    def excess(self) -> float:
        """The squared length of the step, without what noise adds to it."""
        return float((self.step**2 - self.noise).sum())

    def beyond(self, noise: np.ndarray) -> float:
        """The step along its worst direction u, less what errors of these variances account for.

        Such errors fill an ellipsoid, and this is the step's distance from it: the largest
        u·step - √(size · Σ u² noise). The worst u is step / (noise + λ), for some λ.
        """
        worst = self.step / (noise + np.geomspace(1e-6, 1e3, 100)[:, None])
        worst /= np.linalg.norm(worst, axis=1, keepdims=True).clip(1e-300)
        return float(np.max(worst @ self.step - np.sqrt(self.size * worst**2 @ noise), initial=0))


def measure_distance(local: Local, enough: float = np.inf, thorough: bool = False) -> Distance:
    """The squared distance need not be known past `enough`, nor at all well unless `thorough`."""
    if not local.dense:
        return _by_products(local, enough, thorough)
    step, share = _along(local, local.directions.determined)
    signal = np.maximum(1 - share, _LEAST_SIGNAL)
    slopes, chance = _along(local, local.directions.flat)
    sloping = slopes**2 > _CHANCE**2 * chance  # Then the direction is not as flat as it looks.
    noise = np.append(share / signal, chance[sloping])
    return Distance(np.append(step / np.sqrt(signal), slopes[sloping]), noise)


def _along(local: Local, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step within the span of these columns, and the share of noise in V, along common axes."""
    stats, roots = local.stats, local.stats.roots
    implied, prior = _additions(local)
    rounding = resolution() * np.sqrt(stats.score_square or 1) * local.sizes[:, None] * basis
    # The responses to the columns are orthonormal, so C is I among them.
    top, penalty = np.sqrt(implied) * np.eye(basis.shape[1]), np.sqrt(prior) * roots.penalty @ basis
    # The errors of two rules cancel in their mean, so V lacks what it would hold of other noise.
    spread = np.vstack([roots.variance, local.task.exact * roots.noise]) @ basis
    axes = basis @ inverse(triangle(top, spread, penalty, rounding))
    step, noise = np.sqrt(stats.rows) * local.gradient @ axes, roots.noise @ axes
    if not noise.size:
        return step, 0 * step
    shares, turns = np.linalg.eigh(noise.T @ noise)
    return step @ turns, shares.clip(0, 1)


def _by_products(local: Local, enough: float, thorough: bool) -> Distance:
    """The same by conjugate gradients. They find no axes, so the noise is spread evenly."""
    stats, (implied, prior) = local.stats, _additions(local)
    variance = local.task.sweep.outer_products(local.request, of_v=1, of_c=implied)
    diagonal = stats.variance + implied * local.sizes**2 + prior * stats.penalty_curvature

    def times(vector: np.ndarray) -> np.ndarray:
        penalty = local.task.penalty.times(local.request.theta, vector)
        return variance(vector) + prior * penalty

    def squared(vector: np.ndarray, share: float, enough: float) -> tuple[float, bool]:
        found, done = local.solve(times, diagonal, vector, share, local.free, enough / stats.rows)
        return stats.rows * found @ vector, done and not share

    # A row of the sketch is a draw of the mean gradient's noise, but for its scale.
    draws = (not local.task.exact) * stats.roots.noise[:_NOISE_SOLVES]
    draws *= np.sqrt(len(stats.roots.noise) / stats.rows)
    noise = sum(squared(one, _ROUGHLY, np.inf)[0] for one in draws) / _NOISE_SOLVES
    total, complete = squared(local.gradient, (not thorough) * _ROUGHLY, enough + noise)
    size = min(local.free.sum(), stats.rows)
    even = np.ones(size) / size
    return Distance(np.sqrt(total * even), noise * even, complete)


def _additions(local: Local) -> tuple[float, float]:
    """The multiples of C and of a penalty's Hessian that V gains.

    A penalty acts as a prior does: it gives an error to the directions that it alone holds.
    """
    scale = error_scale(local.stats)
    return _IMPLIED * min(scale, local.task.unit_variance), scale


def slope_square(stats: Stats, gradient: np.ndarray) -> float:
    """The typical entry's squared slope over its variance. It shows a settled J, and no minimum."""
    return stats.rows * np.mean(gradient**2 / stats.variance.clip(1e-300))


def error_scale(stats: Stats) -> float:
    """The usual ratio of V to C. A standard error costs J half of this, over n."""
    ratios = stats.variance[stats.curvature > 0] / stats.curvature[stats.curvature > 0]
    return float(np.median(ratios)) if len(ratios) else 0.0
