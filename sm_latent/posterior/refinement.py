"""Fitting a frame to a row's posterior, by safeguarded Newton steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent.model import Joint
from sm_latent.posterior import banded
from sm_latent.posterior.banded import BandedFrame
from sm_latent.posterior.frame import (
    RADIUS,
    Frame,
    distance_from_identity,
    secants,
    sigma_points,
    times,
    usable,
)

_STEP_LENGTHS = np.array([0, 1, 1 / 3, 1 / 30, 4])
_SET_LENGTHS = np.array([1, 1 / 30])
_FLATTEST, _STEEPEST = 1 / 9, 100  # One update widens an axis by 3 at most, or narrows it by 10.
# Shares of the correlations, of which the last that is positive definite is used. With none, a
# convex stretch is crossed one axis at a time. With all, one update could stretch an axis for ever.
_KEPT = np.array([0.7, 0.99])

_SMALL = 8  # Up to this size, a call of LAPACK costs more than the arithmetic.

LogDensity = Callable[[Array], Array]


def unit_frame(joint: Joint) -> Any:
    if joint.band:
        return BandedFrame.unit(joint.band)
    root = np.eye(joint.size) if joint.full_frame else np.ones(joint.size)
    return Frame(np.zeros(joint.size), root)  # type: ignore[arg-type]


def probe_count(joint: Joint) -> int:
    """The number of points at which a frame is measured."""
    if joint.band:
        return 2 * banded.colour_count(joint.band) + 1
    return len(sigma_points(joint.size, joint.full_frame))


class _Newton(NamedTuple):
    """A new root and a step of the mean. `length` is the step's largest entry in ε."""

    root: Array
    step: Array
    length: Array
    widening: Array | float  # The gain in log volume along the step.
    misfit: Array
    finite: Array  # Whether the gradient at the mean is.


def refine(joint: Joint, log_density: LogDensity, frame: Any, damping: Array) -> tuple[Any, Array]:
    """One update, and how far the frame was from fitting before it."""
    gradients = jax.vmap(jax.grad(log_density))
    newton = _in_band(gradients, frame) if joint.band else _whitened(joint, gradients, frame)
    # From a flat place every multiple of Newton's step overshoots, so some have a set length.
    lengths = jnp.append(_STEP_LENGTHS, _SET_LENGTHS / jnp.maximum(newton.length, 1))
    steps = lengths[:, None] * newton.step
    widened = lengths * newton.widening  # It cannot go on for ever, so it is taken to level off.
    log_densities = jax.vmap(log_density)(frame.mean + steps) + widened - widened**2 / 2
    best = jnp.argmax(usable(log_densities))
    # At a kink the gradient stays large, so the gain in log density measures the distance left.
    # The compiler may round one value in two ways, so a gain of zero can come out negative.
    distance = jnp.sqrt(2 * jnp.abs(log_densities[best] - log_densities[0]) / len(frame.mean))
    misfit = jnp.nan_to_num(jnp.maximum(newton.misfit, distance), nan=jnp.inf)

    root = frame.root + damping * (newton.root - frame.root)
    if any(joint.periodic):  # A flat angle has no curvature, and must not widen for ever.
        widths = Frame(frame.mean, root).widths
        root = (root.T / jnp.where(np.array(joint.periodic), jnp.maximum(widths, 1), 1)).T
    keep = ~_all_below(root, 1e15)
    mean = jnp.where(keep, frame.mean, frame.mean + steps[best])
    # A step may end where the density is finite and its gradient overflows. It then turns back.
    mean = jnp.where(newton.finite, mean, 0.7 * frame.mean)
    return frame._replace(mean=mean, root=jnp.where(keep, frame.root, root)), misfit


def _whitened(joint: Joint, gradients_at: Callable[[Array], Array], frame: Frame) -> _Newton:
    """From secants along the frame's own axes."""
    full = frame.root.ndim == 2
    points = frame.position(sigma_points(len(frame.mean), full))
    gradients = frame.pull_back(gradients_at(points))
    tilt = _widening(gradients) if full and joint.smooth else 0 * frame.mean
    gradient, tilt = jnp.nan_to_num(jnp.stack([gradients[0], tilt]), posinf=0, neginf=0)
    update = _rewhiten if full else partial(_rescale, joint.separable)
    change, misfit = update(-secants(gradients))
    tilt /= jnp.maximum(misfit, 1) ** 2  # It is measured along axes that it takes to be whitened.

    newton = Frame(frame.mean, change)
    step = newton.stretch(newton.pull_back(gradient + tilt))
    root = frame.root * change if change.ndim == 1 else times(frame.root, change)
    finite = jnp.isfinite(gradients[0]).all()
    return _Newton(root, frame.stretch(step), jnp.abs(step).max(), tilt @ step, misfit, finite)


def _in_band(gradients_at: Callable[[Array], Array], frame: BandedFrame) -> _Newton:
    """From secants across each latent's width given the others."""
    gradients = gradients_at(frame.mean + frame.offsets())
    relative = banded.rescaled(frame.precision(gradients), frame.spacings)
    correlation = banded.rescaled(relative, jax.lax.rsqrt(jnp.maximum(relative[:, 0], _FLATTEST)))
    correlation = jnp.nan_to_num(correlation, posinf=0, neginf=0).at[:, 0].set(1)
    widths = _scales(relative[:, 0]) * frame.spacings
    new = frame._replace(root=banded.cholesky(banded.rescaled(correlation, 1 / widths)))
    step = new.stretch(new.pull_back(jnp.nan_to_num(gradients[0], posinf=0, neginf=0)))
    misfit = jnp.abs((new.root[:, 0] / frame.root[:, 0]) ** 2 - 1).max()
    length, finite = jnp.abs(frame.shrink(step)).max(), jnp.isfinite(gradients[0]).all()
    return _Newton(new.root, step, length, 0.0, misfit, finite)


def _widening(gradients: Array) -> Array:
    """Along each axis, the rate at which the log widths of the others grow.

    Added to the gradient, it centres a frame where the mass is, by Laplace's approximation. The
    mode of a funnel lies deep in its neck, where there is none.
    """
    size = gradients.shape[1]
    bends = (gradients[1:] - gradients[0]).reshape(2, size, size).mean(0) / RADIUS**2
    precisions = -jnp.diagonal(secants(gradients))
    return ((1 - np.eye(size)) * bends / precisions.clip(_FLATTEST)[:, None]).sum(0)


def _all_below(values: Array, limit: float) -> Array:
    """False if there is a NaN, which a compiled maximum may pass over in jaxlib 0.10."""
    return (jnp.abs(values) < limit).all()


def _scales(curvature: Array) -> Array:
    """curvature^(-1/2), within limits: a flat direction widens, and an overflow narrows."""
    return jax.lax.rsqrt(
        jnp.where(jnp.isfinite(curvature), curvature, jnp.inf).clip(_FLATTEST, _STEEPEST)
    )


def _rewhiten(precision: Array) -> tuple[Array, Array]:
    """T with Tᵀ · precision · T ≈ I. Its correlations shrink until it is positive definite."""
    eye = np.eye(len(precision))
    precision = (precision + precision.T) / 2
    diagonal = jnp.diagonal(precision)
    norms = jax.lax.rsqrt(jnp.maximum(diagonal, _FLATTEST))
    correlation = eye + (1 - eye) * precision * norms * norms[:, None]

    whitening = _by_elimination if len(eye) <= _SMALL else _by_lapack
    change, kept = jnp.asarray(eye), jnp.asarray(_KEPT)[:, None, None]
    for inverse in jax.vmap(whitening)(kept * correlation + (1 - kept) * eye):
        change = jnp.where(_all_below(inverse, 30), inverse, change)
    return _scales(diagonal)[:, None] * change, distance_from_identity(precision)


def _by_lapack(matrix: Array) -> Array:
    """U⁻¹, for the Cholesky factor with UᵀU = matrix. It has NaN if there is none."""
    factor = jnp.linalg.cholesky(matrix, upper=True)
    return jax.scipy.linalg.solve_triangular(factor, np.eye(len(matrix)))


def _by_elimination(matrix: Array) -> Array:
    """The same for all rows at once. The steps that turn the matrix into U turn I into U⁻ᵀ."""
    size = len(matrix)

    def eliminate(place: Array, both: Array) -> Array:
        row = both[place] * jax.lax.rsqrt(both[place, place])
        return (
            (both - row[:size, None] * (jnp.arange(size) > place)[:, None] * row).at[place].set(row)
        )

    with jax.disable_jit(False):  # `inlined` would unroll the loop.
        both = jnp.hstack([matrix, np.eye(size)])
        return jax.lax.fori_loop(0, size, eliminate, both)[:, size:].T


def _rescale(separable: bool, responses: Array) -> tuple[Array, Array]:
    """Scales that give each row of the precision unit length, from its products with signs.

    Those are exact for independent latents, so the worst counts. Otherwise they are noisy.
    """
    curvature = RADIUS * jnp.sqrt((responses**2).mean(0))
    misfit = jnp.nan_to_num(jnp.abs(curvature - 1), nan=jnp.inf)
    return _scales(curvature), misfit.max() if separable else jnp.sqrt((misfit**2).mean())
