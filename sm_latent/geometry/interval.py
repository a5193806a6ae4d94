"""An interval, reached by the logistic function."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logit

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Geometry, Pair, resolution, softplus


class Interval(Geometry):
    coordinates = "interval"

    @property
    def ends(self) -> tuple:
        return self.lower, self.upper

    def constrain(self, u: Numbers, bend: Numbers | float) -> Pair:
        length = self.upper - self.lower
        return self.lower + length * jax.nn.sigmoid(u), jnp.log(length) - softplus(-u) - softplus(u)

    def natural(self, x: np.ndarray) -> np.ndarray:
        return logit((x - self.lower) / (self.upper - self.lower))

    def unresolved(self, natural: np.ndarray) -> np.ndarray:
        nearer = np.where(natural > 0, self.upper, self.lower)
        return np.abs(natural) > np.log(self.upper - self.lower) - np.log(resolution(nearer))
