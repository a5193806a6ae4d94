"""The real line."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Geometry, Pair


class Line(Geometry):
    coordinates = "real"

    def constrain(self, u: Numbers, bend: Numbers | float, xp: ModuleType = jnp) -> Pair:
        return u, np.zeros(u.shape)

    def from_free(self, u: Numbers, xp: ModuleType = jnp) -> Pair:
        return self.centre + self.spread * u, xp.zeros_like(u) + xp.log(self.spread)

    def to_free(self, x: np.ndarray) -> np.ndarray:
        return (x - self.centre) / self.spread
