"""Maximum likelihood. This is the rows' half of it; a sweep adds the normaliser."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from sm_latent._numbers import Numbers, change
from sm_latent.geometry import softplus
from sm_latent.model import Marginal
from sm_latent.objectives.base import (
    Context,
    Objective,
    Probe,
    Probes,
    neighbours_of,
    smooth_term,
)
from sm_latent.objectives.matching import Implicit


@dataclass(frozen=True)
class Likelihood(Objective):
    """Maximum likelihood, with no normaliser from the user.

    A model made of proper distributions needs none. Otherwise it comes from a family's closed form
    or from quadrature where it can, and else from draws of the model. `fit` then starts by score
    matching where that is valid.

    >>> Likelihood()
    Likelihood()
    """

    _needs_curvature = False

    def _probes(self, context: Context) -> Probes:
        """Those of score matching, so that the same draws give its gradient as a control."""
        matching = Implicit(scale="data")._probes(context)

        def probes(key: Array, x: Array) -> list[Probe]:
            (probe,) = matching(key, x)
            # Score matching moves a row off a boundary. Here it stays, and the control is zero.
            stayed = (probe.point == x).all()
            return [jax.tree.map(lambda leaf: stayed * leaf, probe)._replace(point=x)]

        return probes

    @staticmethod
    def _loss(marginal: Marginal, _: Probe) -> Array:
        return -marginal.log_density()


def damping(loss: Array, usual: Numbers | float) -> Array:
    """The factor on a row's slope as a response, if its loss is above all that are `usual`.

    Far from the fit, a loss grows like a square or an exponential. Its curvature is then about its
    squared slope over the loss itself.
    """
    return jax.lax.rsqrt(1 + jnp.maximum(jax.lax.stop_gradient(loss) - usual, 0))


def fisher_residuals(
    loss: Array, usual: Numbers | float, centres: Array, widths: Array, pulls: Array
) -> Array:
    """Zeros whose slopes in θ give the information as their outer products.

    The loss's own slope would do (Berndt, Hall, Hall and Hausman 1974), but it vanishes at a row
    that is fitted exactly, and is too large at one that is far off. So the part of it that moves
    each column's centre is replaced by its expected size. For a generalised linear model that
    gives Fisher's scoring.
    """
    widths, pulls = jax.lax.stop_gradient((widths, pulls))
    known = jnp.isfinite(centres / widths + pulls) & jnp.isfinite(widths)
    moves = change(jnp.where(known, centres, 0)) / jnp.where(known, widths, 1)
    rest = change(loss) + jnp.where(known, pulls, 0) @ moves
    return jnp.append(moves, damping(loss, usual) * rest)


def member_residuals(losses: Array, present: Array) -> Array:
    """More such zeros, from the mean loss of each member of a group under its posterior.

    A few groups' own slopes cannot show the information in every direction. What each member does
    to its group's slope shows that which comes from contrasts within groups.
    """
    return present * change(losses - losses.sum() / present.sum())


def control_loss(marginal: Marginal, probe: Probe) -> Array:
    """Not a loss to minimise: all that matters is that its gradient has mean zero under the model.

    It takes the neighbours' score given draws of the latents, where `Implicit` needs the marginal.
    """
    near = neighbours_of(probe)
    assert near is not None
    scores = softplus(marginal.joint_log_ratios(near.rows(probe.point))).mean(0)
    return smooth_term(marginal, probe) + near.weight @ scores
