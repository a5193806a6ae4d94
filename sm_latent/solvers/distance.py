"""How far θ is from the minimum, in the estimate's own standard errors.

Newton's step is H⁻¹g, and the estimate has the covariance H⁻¹VH⁻¹/n, with V that of the rows'
gradients. H cancels: over all directions, the longest that the step is in standard errors is
√(n gᵀV⁻¹g). That depends on no damping, no units and no choice of coordinates.
"""

from typing import NamedTuple

import numpy as np

from sm_latent._numbers import float_type
from sm_latent.estimating import Stats

_FLAT_NOISE = 0.8  # A direction is flat if noise is this share of the score's response to it,
_FLAT_RESPONSE = 0.01  # and that response is below this share of its entries' own.
_LEAST_SIGNAL = 0.02  # The least share of a variance that is taken not to be noise.
_ROWS_PER_ENTRY = 3  # With fewer, V is too poorly known to invert, and its diagonal stands in.
_CHANCE = 4.0  # Deviations within which a gradient may be noise.
_FAINT = 0.05  # Standard errors. See `faint`.


class Distance(NamedTuple):
    """Along each axis that the data determine, in standard errors: Newton's step, the variance of
    its Monte Carlo error, and how far it moves when the last bits of θ change."""

    step: np.ndarray
    noise: np.ndarray
    rounding: np.ndarray
    complete: bool  # Whether no direction was flat, or lost in the rounding of V.

    @property
    def size(self) -> int:
        return max(len(self.step), 1)

    @property
    def excess(self) -> float:
        """The squared length of the step, without what noise adds to it."""
        return float((self.step**2 - self.noise).sum())


def measure_distance(stats: Stats, gradient: np.ndarray, free: np.ndarray, exact: bool) -> Distance:
    """For the total `gradient`, with the entries that are not `free` held where they are."""
    size = np.sqrt(diagonal(stats.variance).clip(0) + gradient**2)
    least = 0.0  # A gradient that rounding of the score explains, where the model is exactly right.
    if stats.variance.ndim == 2:
        least = np.finfo(float_type()).eps * np.sqrt(stats.score_square * np.diag(stats.curvature))
        free = free & (np.diag(stats.curvature + stats.penalty_curvature) > 0)
    free = free & (size > least)
    scale = np.eye(len(free))[:, free] / size[free] if stats.variance.ndim == 2 else None
    if scale is None or stats.rows < _ROWS_PER_ENTRY * free.sum():
        variance, noise = (
            diagonal(one)[free] / size[free] ** 2 for one in (stats.variance, stats.noise)
        )
        total = variance + rounding_share()
        step, mismatch = (
            one[free] / size[free] / np.sqrt(total) for one in (gradient, stats.mismatch)
        )
        share, flat, seen = noise / total, np.zeros(len(step), bool), True
    else:
        axes, flat = _axes(stats, scale)
        step, mismatch = gradient @ axes, stats.mismatch @ axes
        share = along(stats.noise, axes)
        seen = bool((rounding_share() * ((axes * size[:, None]) ** 2).sum(0) < 1 / 2).all())
    step, mismatch, share = (
        np.sqrt(stats.rows) * step,
        np.sqrt(stats.rows) * mismatch,
        share.clip(0, 1),
    )

    # Where the rows' gradients are nothing but rounding, θ is as good as it can be stored.
    solved = exact & (share > _FLAT_NOISE) & (np.abs(step) < _CHANCE * np.sqrt(stats.rows))
    # A flat direction counts only if there is more of a gradient along it than noise explains.
    counted = ~solved & ~(flat & (np.abs(step) < _CHANCE * np.maximum(np.abs(mismatch), 1)))
    signal = np.maximum(1 - share, _LEAST_SIGNAL)[counted]
    return Distance(
        step[counted] / np.sqrt(signal),
        (not exact) * share[counted] / signal,
        mismatch[counted] / np.sqrt(signal),
        seen and bool(counted.all()),
    )


def _axes(stats: Stats, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns along which the gradient has unit variance and independent noise, and which are flat.

    A penalty acts as a prior does: it gives an error to the directions that it alone holds.
    """
    variance = stats.variance + error_scale(stats) * stats.penalty_curvature
    unit = scale.T @ variance @ scale + rounding_share() * np.eye(scale.shape[1])
    if not scale.size:
        return scale, np.zeros(0, bool)

    turns, units, _, flat = responses(stats, scale)
    # The others are taken at right angles to the flat ones, whose noise they then do not share.
    turns = np.linalg.qr(np.hstack([turns[:, flat], turns[:, ~flat]]))[0]
    turns = turns / units[:, None]
    noise, parts = scale.T @ stats.noise @ scale, []
    for part in np.split(turns, [flat.sum()], axis=1):
        part = np.linalg.qr(part)[0]
        parts.append(part @ joint_axes(part.T @ noise @ part, part.T @ unit @ part)[1])
    return scale @ np.hstack(parts), np.arange(len(flat)) < flat.sum()


class Responses(NamedTuple):
    """Directions along which the score's response has independent noise.

    Each is a column of `turns`, in `units` that give every entry a response of 1.
    """

    turns: np.ndarray
    units: np.ndarray
    noise_share: np.ndarray
    flat: np.ndarray


def responses(stats: Stats, scale: np.ndarray) -> Responses:
    """Among the entries that the columns of `scale` pick out."""
    curvature = stats.curvature + stats.penalty_curvature
    own = along(curvature, scale)
    entries = scale / (units := np.sqrt(np.where(own > 0, own, 1)))
    blur = entries.T @ stats.curvature_noise @ entries
    rounding = rounding_share() * np.eye(len(own))
    shares, turns = joint_axes(blur + rounding, entries.T @ curvature @ entries + rounding)
    signal = (1 - np.diag(blur)) @ turns**2
    return Responses(turns, units, shares, (shares > _FLAT_NOISE) & (_FLAT_RESPONSE * signal > 1))


def faint(stats: Stats, bounded: np.ndarray, exact: bool) -> np.ndarray:
    """Constrained entries of which a change by 1 is a negligible part of a standard error.

    Their maps approach an edge exponentially, so that is also the distance left to it. Noise makes
    any entry look faint, so one whose gradients are mostly noise does not count.
    """
    noise = 0 if exact else diagonal(stats.noise)
    return bounded & (influence(stats) < _FAINT) & (diagonal(stats.variance) > 2 * noise)


def spikes(stats: Stats, gradient: np.ndarray) -> np.ndarray:
    """Entries that lower J and change no row's score: they sharpen peaks on which the rows sit."""
    if stats.variance.ndim == 1:
        return np.zeros(len(gradient), bool)
    unseen = np.diag(stats.curvature + stats.penalty_curvature) == 0
    return unseen & (np.abs(gradient) > np.sqrt(rounding_share()) * abs(stats.loss))


def outward(before: Stats, after: Stats, step: np.ndarray) -> np.ndarray:
    """The direction in which each entry's influence fades exponentially, or 0 if it does not."""
    rate = np.log(influence(after) + 1e-300) - np.log(influence(before) + 1e-300)
    return np.where(np.abs(rate) > np.abs(step) / 2, -np.sign(rate * step), 0)


def influence(stats: Stats) -> np.ndarray:
    """The standard errors in a unit change of each entry, with the others held."""
    if stats.variance.ndim == 1:
        return np.full(len(stats.gradient), np.inf)
    spread = np.sqrt(np.diag(stats.variance).clip(1e-300))
    return np.sqrt(stats.rows) * np.diag(stats.curvature + stats.penalty_curvature) / spread


def error_scale(stats: Stats) -> float:
    """The usual ratio of V to the curvature. A standard error costs J half of this, over n."""
    curvature = np.diag(stats.curvature)
    ratios = np.diag(stats.variance)[curvature > 0] / curvature[curvature > 0]
    return float(np.median(ratios)) if len(ratios) else 0.0


def rounding_share() -> float:
    """The share of a sum of squares that rounding can account for."""
    return max((10 * np.finfo(float_type()).eps) ** 2, 100 * np.finfo(float).eps)


def joint_axes(part: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns that are orthonormal under `whole` and diagonalise `part`, after that diagonal."""
    roots, axes = np.linalg.eigh(whole)
    axes = axes / np.sqrt(np.maximum(roots, rounding_share() * 1e-2))
    shares, turns = np.linalg.eigh(axes.T @ part @ axes)
    return shares, axes @ turns


def along(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """vᵀAv for each column v."""
    return (matrix @ columns * columns).sum(0)


def diagonal(matrix: np.ndarray) -> np.ndarray:
    return np.diag(matrix) if matrix.ndim == 2 else matrix
