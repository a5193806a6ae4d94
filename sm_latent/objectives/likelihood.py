"""Maximum likelihood. This is the rows' half of it; `sm_latent.likelihood` adds the normaliser."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax import Array

from sm_latent.errors import ModelError
from sm_latent.geometry import softplus
from sm_latent.model import Marginal
from sm_latent.objectives.base import Context, Loss, Objective, Probe, neighbours_of, smooth_term
from sm_latent.objectives.matching import Implicit


@dataclass(frozen=True)
class Likelihood(Objective):
    """Maximum likelihood, with no normaliser from the user.

    `fit` starts by score matching and then climbs the likelihood. It takes the normaliser from a
    family's closed form or from quadrature where it can, and otherwise from draws of the model.

    >>> Likelihood()
    Likelihood()
    """

    _needs_curvature = False

    def _probes(self, context: Context) -> Callable[[Array, Array], list[Probe]]:
        """Those of score matching, so that the same draws give its gradient as a control."""
        matching = Implicit(scale="data")._probes(context)

        def probes(key: Array, x: Array) -> list[Probe]:
            (probe,) = matching(key, x)
            # Score matching moves a row off a boundary. Here it stays, and the control is zero.
            stayed = (probe.point == x).all()
            return [jax.tree.map(lambda leaf: stayed * leaf, probe)._replace(point=x)]

        return probes

    @property
    def _loss(self) -> Loss:
        return _log_loss


class Control(Implicit):
    """Not a loss to minimise: all that matters is that its gradient has mean zero under the model.

    It takes the neighbours' score given draws of the latents, where `Implicit` needs the marginal.
    """

    @property
    def _loss(self) -> Loss:
        return _control_loss


def row_by_row(objective: Objective, caller: str) -> Objective:
    """`objective`, if the rows alone determine it."""
    if isinstance(objective, Likelihood):
        raise ModelError(
            f"{caller} cannot use Likelihood(), whose normaliser needs draws of the whole model. "
            "Maximise it with `fit`, and evaluate it with `Density.log_prob`."
        )
    return objective


def _control_loss(marginal: Marginal, probe: Probe) -> Array:
    near = neighbours_of(probe)
    assert near is not None
    scores = softplus(marginal.joint_log_ratios(near.rows(probe.point))).mean(0)
    return smooth_term(marginal, probe) + near.weight @ scores


def _log_loss(marginal: Marginal, _: Probe) -> Array:
    return -marginal.log_density()
