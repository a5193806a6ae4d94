"""A frame as a function of θ, and its drift in x. Any motion is unbiased; a good one is quiet.

Each function takes `derivatives(x, u)`, which gives ℓ with its gradients in x and u. It returns a
frame whose value is that of the one given, and the drift C = ∂⟨ε⟩/∂x, latents × columns.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent._analysis import Dependence, dependence
from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.posterior.frame import (
    RADIUS,
    Frame,
    distance_from_identity,
    secants,
    sigma_points,
    times,
)

Derivatives = Callable[[Array, Array], tuple[Array, tuple[Array, Array]]]


class Motion(IntEnum):
    """What follows the posterior as θ changes."""

    NOTHING = 0
    CONTROLS = 1  # Only the control variates. Draws that crossed a kink would lose a term.
    DRAWS = 2


def choose_motion(joint: Joint, params: Params, row: Row, wanted: bool) -> Motion:
    """The most that may move. Stein's identity needs ℓ and ∂θℓ to be continuous in u."""
    framed = joint.size and (joint.full_frame or joint.separable)
    if not (wanted and framed) or any(joint.periodic):
        return Motion.NOTHING
    if joint.smooth:
        return Motion.DRAWS

    def both(params: Params, row: Row, u: Array, bend: Array) -> Any:
        return jax.value_and_grad(joint.given(row.c))(params, row.x, u, bend)

    u = np.ones(joint.size, row.x.dtype)
    levels = jax.tree.leaves(dependence(both, params, row, u, u, on=(2,)))
    return Motion.CONTROLS if max(levels) <= Dependence.KINKED else Motion.NOTHING


def follow(
    derivatives: Derivatives, x: Array, frame: Frame, trusted: Array, drawn: Array
) -> tuple[Frame, Array]:
    """The moving frame and its drift. One that is not trusted stays still.

    Its centre may then lie where derivatives overflow, so they are taken at the ε that was `drawn`.
    """
    probe = Frame(frame.position(~trusted * drawn), trusted * frame.root)
    shift, root, drift = (_diagonal if frame.root.ndim == 1 else _full)(derivatives, x, probe)
    stretched = frame.root * root if root.ndim == 1 else times(frame.root, root)
    return Frame(frame.position(shift), stretched), drift


def _full(derivatives: Derivatives, x: Array, frame: Frame) -> tuple[Array, Array, Array]:
    """A Newton step on the mean and the precision, from secants along each axis.

    There is none if the posterior falls along some axis by under a quarter, or over four times,
    what a Gaussian would, if it rises on one side, as towards a higher mode, or if the frame does
    not whiten it. Moving the frame there adds noise.
    """
    size = len(frame.mean)
    points = frame.position(sigma_points(size))
    log_densities, (x_gradients, latent_gradients) = jax.vmap(derivatives, (None, 0))(x, points)
    falls = (log_densities[0] - log_densities[1:]).reshape(2, size).sum(0) / RADIUS**2
    gradients = frame.pull_back(latent_gradients)
    precision = -secants(gradients)
    precision = (precision + precision.T) / 2
    fits = ((falls > 0.25) & (falls < 4)).all() & (distance_from_identity(precision) < 1.5)
    fits &= (log_densities[1:] < log_densities[0]).all()
    x_gradients, gradients, precision = fits * x_gradients, fits * gradients, fits * precision
    covariance = 2 * np.eye(size) - stop_gradient(precision)  # Its inverse, to first order.

    stretch = -_change(precision) / 2 + np.eye(size)
    drift = times(times(stretch, covariance), secants(x_gradients))
    return times(_change(_gauss_hermite(gradients)), covariance), stretch, drift


def _diagonal(derivatives: Derivatives, x: Array, frame: Frame) -> tuple[Array, Array, Array]:
    """The same for independent latents, which three points measure all at once."""

    def measure(x: Array, shift: Array | float) -> tuple[Array, Array]:
        points = frame.position(shift + sigma_points(1))
        gradients = frame.pull_back(jax.vmap(derivatives, (None, 0))(x, points)[1][1])
        return _gauss_hermite(gradients), -secants(gradients)[0]

    gradient, precision = measure(x, 0.0)
    variance = 1 / stop_gradient(precision).clip(0.25)
    shift = variance * _change(gradient)
    response, precision = jax.jacfwd(measure, has_aux=True)(x, shift)
    stretch = 1 - variance * _change(precision) / 2
    return shift, stretch, (stretch * variance)[:, None] * response


def _gauss_hermite(values: Array) -> Array:
    """The mean under N(0, I) of a function, from its values at the sigma points."""
    return values[0] + (values[1:] - values[0]).sum(0) / 6


def _change(value: Array) -> Array:
    """Zero, with the derivatives of `value`."""
    return value - stop_gradient(value)
