"""A frame as a function of θ, and its drift in x. Any motion is unbiased; a good one is quiet.

Each kind of frame takes one Newton step towards the posterior. The step's value is zero, so the
frame stays as it was given, but its derivatives in θ make it follow. It is measured with
`derivatives(x, u)`, which gives ℓ with its gradients in x and u.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent._numbers import change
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
)


class Motion(IntEnum):
    """What follows the posterior as θ changes."""

    NOTHING = 0
    CONTROLS = 1  # Only the control variates. Draws that crossed a kink would lose a term.
    DRAWS = 2


class Moving(NamedTuple):
    """A frame that follows θ, and its drift C = ∂⟨ε⟩/∂x, which has the axes (latents, columns).

    C may be too large to write out, so it is known by what it does.
    """

    frame: Frame
    growth: Array  # The log of the factor by which the frame's volume changes, to first order.
    carry: Callable[[Array], Array]  # Cᵀv, along the last axis.
    squares: Array  # The sum of squares of each column of C.


def choose_motion(joint: Joint, wanted: bool) -> Motion:
    """The most that may move. Stein's identity needs ℓ and ∂θℓ to be continuous in u."""
    framed = joint.size and (joint.full_frame or joint.separable or joint.band)
    if not (wanted and framed and joint.steady) or any(joint.periodic):
        return Motion.NOTHING
    return Motion.DRAWS if joint.smooth else Motion.CONTROLS


def follow(
    derivatives: Callable, x: Array, frame: Frame, trusted: Array, drawn: Array, paired: int | None
) -> Moving:
    """A frame that is not `trusted` stays still.

    Its centre may then lie where derivatives overflow, so they are taken at the ε that was `drawn`.
    If each latent goes with one entry of x, `paired` is the place of the first.
    """
    centre = frame.position(~trusted * drawn)
    if isinstance(frame, BandedFrame):
        return _banded(derivatives, x, frame, centre + trusted * frame.offsets(), trusted)
    probe = Frame(centre, trusted * frame.root)
    if frame.root.ndim == 1:
        return _diagonal(derivatives, x, frame, probe, paired)
    return _full(derivatives, x, frame, probe)


def _full(derivatives: Callable, x: Array, frame: Frame, probe: Frame) -> Moving:
    """A Newton step on the mean and the precision, from secants along each axis of the `probe`.

    There is none if the posterior falls along some axis by under a quarter, or over four times,
    what a Gaussian would, if it rises on one side, as towards a higher mode, or if the frame does
    not whiten it. Moving the frame there adds noise.
    """
    size = len(frame.mean)
    points = probe.position(sigma_points(size))
    log_densities, (x_gradients, latent_gradients) = jax.vmap(derivatives, (None, 0))(x, points)
    falls = (log_densities[0] - log_densities[1:]).reshape(2, size).sum(0) / RADIUS**2
    gradients = probe.pull_back(latent_gradients)
    precision = -secants(gradients)
    precision = (precision + precision.T) / 2
    fits = ((falls > 0.25) & (falls < 4)).all() & (distance_from_identity(precision) < 1.5)
    fits &= (log_densities[1:] < log_densities[0]).all()
    x_gradients, gradients, precision = fits * x_gradients, fits * gradients, fits * precision
    covariance = 2 * np.eye(size) - stop_gradient(precision)  # Its inverse, to first order.

    shift = times(change(_gauss_hermite(gradients)), covariance)
    stretch = np.eye(size) - change(precision) / 2
    drift = times(times(stretch, covariance), secants(x_gradients))
    moved = Frame(frame.position(shift), times(frame.root, stretch))
    return Moving(moved, change(jnp.trace(stretch)), lambda v: times(v, drift), (drift**2).sum(0))


def _diagonal(
    derivatives: Callable, x: Array, frame: Frame, probe: Frame, paired: int | None
) -> Moving:
    """The same for independent latents, which three points measure all at once."""

    def measure(x: Array, shift: Array | float) -> tuple[Array, Array]:
        points = probe.position(shift + sigma_points(1))
        gradients = probe.pull_back(jax.vmap(derivatives, (None, 0))(x, points)[1][1])
        return _gauss_hermite(gradients), -secants(gradients)[0]

    gradient, precision = measure(x, 0.0)
    variance = 1 / stop_gradient(precision).clip(0.25)
    shift = variance * change(gradient)
    # The drift takes a pass for each column. If each latent has its own, one pass serves all.
    _, along, precision = jax.linearize(lambda x: measure(x, shift), x, has_aux=True)
    stretch = 1 - variance * change(precision) / 2
    moved = Frame(frame.position(shift), frame.root * stretch), jnp.log(stretch).sum()
    if paired is None:
        drift = (stretch * variance * jax.vmap(along)(jnp.eye(len(x)))).T
        return Moving(*moved, lambda v: times(v, drift), (drift**2).sum(0))
    rates = stretch * variance * along(jnp.ones_like(x))

    def placed(v: Array) -> Array:
        return jnp.pad(v, [*[(0, 0)] * (v.ndim - 1), (paired, len(x) - paired - len(rates))])

    return Moving(*moved, lambda v: placed(rates * v), placed(rates**2))


def _banded(
    derivatives: Callable, x: Array, frame: BandedFrame, points: Array, trusted: Array
) -> Moving:
    """The same for a chain of latents. With B = ∂ₓ∂ᵤℓ, which is a band too, C = U⁻ᵀB."""
    _, (x_gradients, gradients) = jax.vmap(derivatives, (None, 0))(x, points)
    measured, first = frame.precision(gradients), np.array(frame.band.first)
    ratios = measured[:, 0] * frame.spacings**2
    fits = trusted & ((ratios > 0.25) & (ratios < 4)).all()
    root = banded.cholesky(jnp.where(fits, measured, np.eye(1, measured.shape[1])))
    moved = replace(frame, root=stop_gradient(frame.root) + change(root))
    step = moved.stretch(moved.pull_back(fits * change(_gauss_hermite(gradients))))

    mixed, places = fits * frame.derivatives(x_gradients, first), frame.band.windows(first)[0]
    blocks = banded.covariances(moved.root)[first]
    return Moving(
        replace(moved, mean=frame.mean + step),
        change(jnp.log(moved.scales).sum()),
        lambda v: (banded.solve_upper(moved.root, v)[..., places] * mixed).sum(-1),
        (blocks * mixed[:, None] * mixed[..., None]).sum((1, 2)),
    )


def _gauss_hermite(values: Array) -> Array:
    """The mean under N(0, I) of a function, from its values at the sigma points."""
    return values[0] + (values[1:] - values[0]).sum(0) / 6
