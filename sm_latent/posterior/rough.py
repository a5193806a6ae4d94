"""The choice of a rough loss: one that needs no draws, and that guides a search."""

from collections.abc import Callable

from jax import Array

from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.model.discrete import Trials
from sm_latent.posterior.modal import modal_losses
from sm_latent.posterior.orthant import is_quadratic, orthant_losses

RoughLosses = Callable[[Joint, Params, Row, Array], tuple[Array, Array]]


def choose_rough_losses(joint: Joint, trials: Trials) -> RoughLosses | None:
    if not joint.smooth:
        return None
    if joint.paired is not None:
        return modal_losses
    return orthant_losses if joint.full_frame and is_quadratic(joint, trials) else None
