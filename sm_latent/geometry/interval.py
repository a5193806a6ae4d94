"""An interval, reached by the logistic function."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, logit

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Geometry, Pair, log1p_exp, resolution


class Interval(Geometry):
    coordinates = "interval"

    @property
    def ends(self) -> tuple:
        return self.lower, self.upper

    def constrain(self, u: Numbers, bend: Numbers | float, xp: ModuleType = jnp) -> Pair:
        length, share = self.upper - self.lower, jax.nn.sigmoid(u) if xp is jnp else expit(u)
        return self.lower + length * share, xp.log(length) - log1p_exp(-u, xp) - log1p_exp(u, xp)

    def natural(self, x: np.ndarray) -> np.ndarray:
        return logit((x - self.lower) / (self.upper - self.lower))

    def unresolved(self, natural: np.ndarray) -> np.ndarray:
        nearer = np.where(natural > 0, self.upper, self.lower)
        return np.abs(natural) > np.log(self.upper - self.lower) - np.log(resolution(nearer))
