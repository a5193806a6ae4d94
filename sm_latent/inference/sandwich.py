"""The sandwich covariance H⁻¹VH⁻¹, in the directions of θ that the data identify.

H is the Hessian of the objective and V the covariance of the rows' gradients. A direction is
unidentified if it changes the score of no row. Unlike a zero of H, that does not depend on how
near the search came to the optimum.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, null_space

from sm_latent._numbers import float_type
from sm_latent.inference.replicates import Replicates, cross_moment, mean_square

_TARGET = 0.02  # The relative Monte Carlo error of a standard error, from each of V and H.
_ROW_VISITS = 400_000  # The budget for each of them,
_MOST_REPEATS = 512  # and the most passes over a small table.
_CONFIRMING_VISITS = 16  # A direction is called flat only once noise is averaged this far.


class Sandwich(NamedTuple):
    """For each output: covariances for one row, and the reasons for which they do not hold."""

    covariance: np.ndarray
    visit_variance: np.ndarray  # What the noise of one visit to one row adds.
    meat_error: np.ndarray  # The relative Monte Carlo error of a standard error, from V
    bread_error: np.ndarray  # and from H.
    unidentified: np.ndarray
    uncurved: np.ndarray


class _Directions(NamedTuple):
    """Columns of θ-space, and the outputs that the flat ones move."""

    identified: np.ndarray
    flat: np.ndarray
    moved: np.ndarray
    certain: bool  # Whether the flat ones are so to within rounding, not only within noise.


def sandwich(
    replicates: Replicates, jacobian: np.ndarray, free: np.ndarray, curvature: np.ndarray
) -> Sandwich | None:
    """For outputs with this `jacobian` in θ, or None if the derivatives are not finite.

    Entries of θ that are not `free` are held fixed. `curvature` is the Hessian of a penalty.
    """
    repeats = 1 if replicates.exact else 2
    replicates.add_visits(repeats)
    replicates.add_hessians(repeats)
    passes = _ROW_VISITS / (2 * replicates.rows)
    most_visits = np.clip(passes, 4, _MOST_REPEATS)
    most_hessians = np.clip(2 * passes / -(-len(free) // 8), 4, _MOST_REPEATS)
    while True:
        gradients, responses = replicates.gradients[..., free], replicates.responses[..., free]
        hessians = np.array(replicates.hessians)[:, free][:, :, free]
        penalty = curvature[free][:, free]
        if not all(np.isfinite(part).all() for part in (gradients, responses, hessians, penalty)):
            return None
        directions = _identify(responses, jacobian[:, free])
        result = _solve(directions, gradients, hessians + penalty, penalty, jacobian[:, free])
        result = result._replace(visit_variance=result.visit_variance * replicates.visits)
        if replicates.exact:
            return result._replace(
                meat_error=0 * directions.moved, bread_error=0 * directions.moved
            )

        sound = ~result.unidentified & ~result.uncurved
        more_visits = 2 * replicates.visits <= most_visits and (
            (result.meat_error[sound] > _TARGET).any()
            or (not directions.certain and replicates.visits < _CONFIRMING_VISITS)
        )
        more_hessians = 2 * len(hessians) <= most_hessians and (
            (result.bread_error[sound] > _TARGET).any()
            or (result.uncurved & ~result.unidentified).any()
        )
        if not (more_visits or more_hessians):
            return result
        replicates.add_visits(replicates.visits if more_visits else 0)
        replicates.add_hessians(len(hessians) // 2 if more_hessians else 0)


def _identify(responses: np.ndarray, jacobian: np.ndarray) -> _Directions:
    """Split θ-space by whether the score's response stands out from noise and from rounding."""
    _, rows, size = responses.shape
    chance = 3 + 1.5 * np.sqrt(size)  # The largest z-score among so many null directions.
    rounding = max((100 * np.finfo(float_type()).eps) ** 2, 1e-12)
    signal, error = mean_square(responses)
    active = signal > chance * error
    idle = np.eye(size)[:, ~active]
    moved, certain = np.any(jacobian @ idle, axis=1), not error[~active].any()
    if not active.any():
        return _Directions(idle[:, :0], idle, moved, certain)

    units = np.eye(size)[:, active] / np.sqrt(signal[active])
    scaled = responses @ units
    metric, difference = cross_moment(scaled), scaled[0] - scaled[1]
    noise = difference.T @ difference / (2 * rows) + rounding * np.eye(len(metric))
    ratios, axes = eigh(metric, noise)
    signal, error = mean_square(scaled @ axes)
    floor = rounding * (axes**2).sum(0)
    flat = np.minimum(signal, ratios) <= chance * error + floor
    certain &= bool((chance * error[flat] <= 1e3 * floor[flat]).all())

    # Noise tilts a flat direction towards the others, so a small share of it proves nothing.
    shares = (jacobian @ units @ axes) ** 2
    tilt = shares[:, ~flat] @ ((ratios[~flat] + 1) / ratios[~flat] ** 2) / (2 * min(rows, 1000))
    moved |= shares[:, flat].sum(1) > 25 * flat.sum() * tilt

    rest = null_space(axes[:, flat].T, 0) if flat.any() else np.eye(len(metric))
    roots, turns = np.linalg.eigh(rest.T @ metric @ rest)
    identified = units @ rest @ turns / np.sqrt(np.maximum(roots, rounding))
    return _Directions(identified, np.hstack([idle, units @ axes[:, flat]]), moved, certain)


def _solve(
    directions: _Directions,
    gradients: np.ndarray,
    hessians: np.ndarray,
    penalty: np.ndarray,
    jacobian: np.ndarray,
) -> Sandwich:
    hessian = hessians.mean(0)
    basis = np.hstack([directions.identified, _held_by_penalty(directions.flat, hessian, penalty)])
    roots, turns = np.linalg.eigh(basis.T @ hessian @ basis)
    basis = basis @ turns
    repeats = basis.T @ hessians @ basis
    noise = np.diagonal(repeats, 0, 1, 2).std(0, ddof=1) / np.sqrt(len(repeats))
    rounding = 20 * np.finfo(float_type()).eps * _along(np.abs(hessian), np.abs(basis))
    curved = roots > 3 * noise + rounding
    slopes = jacobian @ basis
    uncurved = (slopes[:, ~curved] ** 2).sum(1) > 1e-4 * (slopes**2).sum(1)

    slopes, roots, rows = slopes[:, curved], roots[curved], gradients.shape[1]
    steps = (gradients - gradients.mean(1, keepdims=True)) @ basis[:, curved] / roots
    spreads, axes = np.linalg.eigh(cross_moment(steps) * rows / (rows - 1))
    inner = axes * spreads.clip(0) @ axes.T
    covariance, influences = slopes @ inner @ slopes.T, steps @ slopes.T

    # To first order, a change δH moves a variance by -2 J H⁻¹ δH C Jᵀ.
    shifts = [
        (slopes / roots @ one[curved][:, curved] * (slopes @ inner)).sum(1) for one in repeats
    ]
    variance = np.maximum(np.diag(covariance), 1e-150)
    return Sandwich(
        covariance=covariance,
        visit_variance=((influences[0] - influences[1]) ** 2).mean(0) / 2,
        meat_error=mean_square(influences)[1] / (2 * variance),
        bread_error=np.std(shifts, axis=0, ddof=1) / np.sqrt(len(shifts)) / variance,
        unidentified=directions.moved,
        uncurved=uncurved,
    )


def _held_by_penalty(flat: np.ndarray, hessian: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """The flat directions that a penalty curves. Other estimates move with the data along them."""
    roots, turns = np.linalg.eigh(flat.T @ hessian @ flat)
    axes = flat @ turns
    own = _along(penalty, axes)
    held = (own > 1e-3 * _along(np.abs(penalty), np.abs(axes))) & (roots > own / 2)
    return axes[:, held] / np.sqrt(roots[held])


def _along(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """vᵀAv for each column v."""
    return (matrix @ columns * columns).sum(0)
