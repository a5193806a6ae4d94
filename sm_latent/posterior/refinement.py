"""Fitting a frame to a row's posterior, by safeguarded Newton steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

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
    usable,
)

_STEP_LENGTHS = np.array([0, 1, 1 / 3, 1 / 30, 4])
_SET_LENGTHS = np.array([1, 1 / 30])
_FLATTEST, _STEEPEST = 1 / 9, 100  # One update widens an axis by 3 at most, or narrows it by 10.
# Shares of the correlations, of which the last that is positive definite is used. With none, a
# convex stretch is crossed one axis at a time. With all, one update could stretch an axis for ever.
_KEPT = 0.7, 0.99


def unit_frame(joint: Joint) -> Frame:
    """The frame of the kind that suits a joint, in which ε is u itself."""
    mean = np.zeros(joint.size)
    if band := joint.band:
        return BandedFrame(mean, np.tile(np.eye(1, band.width + 1), (joint.size, 1)), band)
    return Frame(mean, np.eye(joint.size) if joint.full_frame else mean + 1)


def probe_count(joint: Joint) -> int:
    """The number of points at which a frame is measured."""
    band = joint.band
    return len(sigma_points(band.colours) if band else sigma_points(joint.size, joint.full_frame))


class _Newton(NamedTuple):
    """A new root and a step of the mean. `length` is the step's largest entry in ε."""

    root: Array
    step: Array
    length: Array
    misfit: Array
    widening: Array | float = 0.0  # The gain in log volume along the step.


def refine(
    joint: Joint, log_density: Callable, frame: Frame, damping: Array
) -> tuple[Frame, Array]:
    """One update towards a `log_density` of u, and how far the frame was from fitting before it."""
    gradients_at = jax.vmap(jax.grad(log_density))
    if isinstance(frame, BandedFrame):
        gradients = gradients_at(frame.mean + frame.offsets())
        newton = _in_band(frame, gradients)
    else:
        points = frame.position(sigma_points(len(frame.mean), frame.root.ndim == 2))
        gradients = frame.pull_back(gradients_at(points))
        newton = _whitened(joint, frame, gradients)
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
        widths = replace(frame, root=root).widths
        root = (root.T / jnp.where(np.array(joint.periodic), jnp.maximum(widths, 1), 1)).T
    sound = _all_below(root, 1e15)
    mean = jnp.where(sound, frame.mean + steps[best], frame.mean)
    # A step may end where the density is finite and its gradient overflows. It then turns back.
    mean = jnp.where(jnp.isfinite(gradients[0]).all(), mean, 0.7 * frame.mean)
    return replace(frame, mean=mean, root=jnp.where(sound, root, frame.root)), misfit


def _whitened(joint: Joint, frame: Frame, gradients: Array) -> _Newton:
    """From the gradients in ε at the sigma points. The new root whitens what the old one left."""
    precision, widening = -secants(gradients), 0 * frame.mean
    if frame.root.ndim == 1:
        change, misfit = _rescale(joint.separable, precision)
    else:
        change, misfit = _rewhiten(precision)
        if joint.smooth:  # It is measured along axes that it takes to be whitened already.
            widening = _finite(_widening(gradients)) / jnp.maximum(misfit, 1) ** 2
    newton = Frame(None, change)
    step = newton.stretch(newton.pull_back(_finite(gradients[0]) + widening))
    root = newton.pull_back(frame.root)  # That is the product of the two roots.
    return _Newton(root, frame.stretch(step), jnp.abs(step).max(), misfit, widening @ step)


def _in_band(frame: BandedFrame, gradients: Array) -> _Newton:
    """From the gradients in u, which give secants across each latent's width given the others."""
    precision = frame.precision(gradients)
    # The correlations stay as they are measured, and each width changes within the limits.
    relative = precision[:, 0] * frame.spacings**2
    factors = jax.lax.rsqrt(jnp.maximum(relative, _FLATTEST)) / _scales(relative)
    diagonal = (_scales(relative) * frame.spacings) ** -2
    limited = _finite(banded.rescaled(precision, factors)).at[:, 0].set(diagonal)
    new = replace(frame, root=banded.cholesky(limited))
    step = new.stretch(new.pull_back(_finite(gradients[0])))
    misfit = jnp.abs((frame.scales / new.scales) ** 2 - 1).max()
    return _Newton(new.root, step, jnp.abs(frame.shrink(step)).max(), misfit)


def _widening(gradients: Array) -> Array:
    """Along each axis, the rate at which the log widths of the others grow.

    Added to the gradient, it centres a frame where the mass is, by Laplace's approximation. The
    mode of a funnel lies deep in its neck, where there is none.
    """
    size = gradients.shape[1]
    skews = (gradients[1:] - gradients[0]).reshape(2, size, size).mean(0) / RADIUS**2
    precisions = -jnp.diagonal(secants(gradients))
    return ((1 - np.eye(size)) * skews / precisions.clip(_FLATTEST)[:, None]).sum(0)


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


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
    correlations = (1 - eye) * precision * norms * norms[:, None]

    change = jnp.asarray(eye)
    for kept in _KEPT if len(eye) > 1 else ():  # One latent has no correlations.
        # The factor has NaN if there is none.
        factor = jnp.linalg.cholesky(eye + kept * correlations, upper=True)
        inverse = jax.scipy.linalg.solve_triangular(factor, eye)
        change = jnp.where(_all_below(inverse, 30), inverse, change)
    return _scales(diagonal)[:, None] * change, distance_from_identity(precision)


def _rescale(separable: bool, products: Array) -> tuple[Array, Array]:
    """Scales that give each row of the precision unit length, from its products with signs.

    Those are exact for independent latents, so the worst counts. Otherwise they are noisy.
    """
    curvature = RADIUS * jnp.sqrt((products**2).mean(0))
    misfit = jnp.nan_to_num(jnp.abs(curvature - 1), nan=jnp.inf)
    return _scales(curvature), misfit.max() if separable else jnp.sqrt((misfit**2).mean())
