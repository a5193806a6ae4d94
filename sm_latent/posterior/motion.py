"""A frame as a function of θ, and its drift in x. Any motion is unbiased; a good one is quiet.

Each function takes `derivatives(x, u)`, which gives ℓ with its gradients in x and u. It returns a
frame whose value is that of the one given, and its `Drift`.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from sm_latent._analysis import Dependence, dependence
from sm_latent._numbers import change
from sm_latent.data import Row
from sm_latent.model import Joint, Params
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

Derivatives = Callable[[Array, Array], tuple[Array, tuple[Array, Array]]]


class Motion(IntEnum):
    """What follows the posterior as θ changes."""

    NOTHING = 0
    CONTROLS = 1  # Only the control variates. Draws that crossed a kink would lose a term.
    DRAWS = 2


class Drift(NamedTuple):
    """C = ∂⟨ε⟩/∂x, latents × columns, by what it does. It may be too large to write out."""

    carry: Callable[[Array], Array]  # Cᵀv, along the last axis.
    squares: Array  # The sum of squares of each column of C.


def choose_motion(joint: Joint, params: Params, row: Row, wanted: bool) -> Motion:
    """The most that may move. Stein's identity needs ℓ and ∂θℓ to be continuous in u."""
    framed = joint.size and (joint.full_frame or joint.separable or joint.band)
    if not (wanted and framed) or any(joint.periodic):
        return Motion.NOTHING
    if joint.smooth:
        return Motion.DRAWS

    def both(params: Params, row: Row, u: Array, bend: Array) -> Any:
        return jax.value_and_grad(joint.given(row.c))(params, row.x, u, bend)

    u = np.ones(joint.size)
    levels = jax.tree.leaves(dependence(both, params, row, u, u, on=(2,)))
    return Motion.CONTROLS if max(levels) <= Dependence.KINKED else Motion.NOTHING


def follow(
    derivatives: Derivatives, x: Array, frame: Any, trusted: Array, drawn: Array, paired: int | None
) -> tuple[Any, Drift]:
    """The moving frame and its drift. One that is not trusted stays still.

    Its centre may then lie where derivatives overflow, so they are taken at the ε that was `drawn`.
    If each latent goes with one entry of x, `paired` is the place of the first.
    """
    centre = frame.position(~trusted * drawn)
    if isinstance(frame, BandedFrame):
        return _banded(derivatives, x, frame, centre + trusted * frame.offsets(), trusted)
    probe = Frame(centre, trusted * frame.root)
    if frame.root.ndim == 1:
        shift, stretch, drift = _diagonal(derivatives, x, probe, paired)
        return Frame(frame.position(shift), frame.root * stretch), drift
    shift, stretch, matrix = _full(derivatives, x, probe)
    return Frame(frame.position(shift), times(frame.root, stretch)), _dense(matrix)


def _dense(matrix: Array) -> Drift:
    return Drift(lambda v: times(v, matrix), (matrix**2).sum(0))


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

    stretch = -change(precision) / 2 + np.eye(size)
    drift = times(times(stretch, covariance), secants(x_gradients))
    return times(change(_gauss_hermite(gradients)), covariance), stretch, drift


def _diagonal(
    derivatives: Derivatives, x: Array, frame: Frame, paired: int | None
) -> tuple[Array, Array, Drift]:
    """The same for independent latents, which three points measure all at once."""

    def measure(x: Array, shift: Array | float) -> tuple[Array, Array]:
        points = frame.position(shift + sigma_points(1))
        gradients = frame.pull_back(jax.vmap(derivatives, (None, 0))(x, points)[1][1])
        return _gauss_hermite(gradients), -secants(gradients)[0]

    gradient, precision = measure(x, 0.0)
    variance = 1 / stop_gradient(precision).clip(0.25)
    shift = variance * change(gradient)
    if paired is None:
        response, precision = jax.jacfwd(measure, has_aux=True)(x, shift)
    else:
        along = (x,), (jnp.ones_like(x),)
        _, response, precision = jax.jvp(lambda x: measure(x, shift), *along, has_aux=True)
    stretch = 1 - variance * change(precision) / 2
    rates = (stretch * variance * response.T).T
    if paired is None:
        return shift, stretch, _dense(rates)

    def placed(v: Array) -> Array:
        return jnp.pad(v, [*[(0, 0)] * (v.ndim - 1), (paired, len(x) - paired - len(rates))])

    return shift, stretch, Drift(lambda v: placed(rates * v), placed(rates**2))


def _banded(
    derivatives: Derivatives, x: Array, frame: BandedFrame, points: Array, trusted: Array
) -> tuple[BandedFrame, Drift]:
    """The same for a chain of latents. With B = ∂ₓ∂ᵤℓ, which is a band too, C = U⁻ᵀB."""
    _, (x_gradients, gradients) = jax.vmap(derivatives, (None, 0))(x, points)
    measured, first = frame.precision(gradients), np.array(frame.band.first)
    ratios = measured[:, 0] / frame.precisions
    fits = trusted & ((ratios > 0.25) & (ratios < 4)).all()
    root = banded.cholesky(jnp.where(fits, measured, np.eye(1, measured.shape[1])))
    moved = frame._replace(root=stop_gradient(frame.root) + change(root))
    step = moved.stretch(moved.pull_back(fits * change(_gauss_hermite(gradients))))

    slopes, places = fits * frame.slopes(x_gradients, first), banded.windows(first, frame.band)[0]
    blocks = banded.covariances(moved.root)[first]
    drift = Drift(
        lambda v: (banded.solve_upper(moved.root, v)[..., places] * slopes).sum(-1),
        (blocks * slopes[:, None] * slopes[..., None]).sum((1, 2)),
    )
    return moved._replace(mean=frame.mean + step), drift


def _gauss_hermite(values: Array) -> Array:
    """The mean under N(0, I) of a function, from its values at the sigma points."""
    return values[0] + (values[1:] - values[0]).sum(0) / 6
