"""What chains alone would not show: a tail that never falls, and a mode that they never reach."""

import jax
import numpy as np
import scipy

from sm_latent._jax import evaluate
from sm_latent._progress import counted
from sm_latent.bayes.chains import Chains
from sm_latent.errors import ModelError, warn
from sm_latent.frontends import BoundModel

IMPROPER = (
    "The posterior is improper, or too wide to sample, as {}. The data do not confine it, so give "
    "it a narrower prior that is proper."
)
# How far out a tail is tried: along an entry that has an edge, and in widths along any other.
_FAR = 15, 1e5
_LEVEL = 1e-3  # Log densities this close are the same.
_STARTS = np.geomspace(2, 200, 12)  # Widths from the draws at which to climb, on opposite sides.
_CLIMB = {"maxfun": 100, "ftol": 0}
_MINOR = 5  # A peak this many nats below that of the draws holds too little mass to matter.


def require_decay(bound: BoundModel, walk: Chains, thetas: np.ndarray) -> None:
    """Refuse a tail that is level along an axis, however low.

    A proper prior makes a proper posterior, so only axes along which it is level too are tried.
    """
    centre = np.median(thetas, 0)
    steps = np.diag(np.where(bound.space.bounded, _FAR[0], _FAR[1] * thetas.std(0)))
    points = centre + np.multiply.outer([[1, 2], [-1, -2]], steps)
    each = jax.vmap(lambda theta: bound.log_prior(theta) + bound.space.log_volume(theta))
    priors = evaluate(each, points.reshape(-1, len(centre))).reshape(points.shape[:3])
    for side, entry in np.argwhere(priors[:, 1] > priors[:, 0] - _LEVEL):
        near, far = (walk.evaluate(one)[0] for one in points[side, :, entry])
        if far > near - _LEVEL:
            name = bound.space.owners[entry]
            raise ModelError(IMPROPER.format(f"it does not fall away at one end of {name!r}"))


@np.errstate(all="ignore")
def report_other_mode(bound: BoundModel, walk: Chains, thetas: np.ndarray) -> None:
    """Warn of a peak beyond the draws. One of just their own height is only another labelling."""
    centre, rng = np.median(thetas, 0), np.random.default_rng(0)

    def descent(white: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = walk.evaluate(centre + walk.root @ white)
        return -value, -slope

    starts = _STARTS[:, None] * rng.normal(size=(len(_STARTS), len(centre)))
    own, *others = (
        scipy.optimize.minimize(descent, one, method="L-BFGS-B", jac=True, options=_CLIMB)
        for one in counted([0 * centre, *starts, *-starts], "seeking modes")
    )
    for end in others:
        theta, gain = centre + walk.root @ end.x, own.fun - end.fun
        beyond = (theta < thetas.min(0)) | (theta > thetas.max(0))
        if (
            np.abs(end.jac).max() < _LEVEL
            and beyond.any()
            and gain > -_MINOR
            and abs(gain) > _LEVEL
        ):
            name = bound.space.owners[beyond][0]
            warn(
                f"The posterior has another mode, at which {name!r} is "
                f"{bound.export(bound.space.params(theta))[name]} and the density is "
                f"{np.exp(gain):.2g} times as high. These draws leave it out. Choose between the "
                "modes with the priors, or sample that one by a fit with `init=`."
            )
            return
