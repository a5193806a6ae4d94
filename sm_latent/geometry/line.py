"""The real line."""

import jax.numpy as jnp

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Geometry, Pair


class Line(Geometry):
    def from_free(self, u: Numbers) -> Pair:
        return self.centre + self.spread * u, jnp.zeros_like(u) + jnp.log(self.spread)
