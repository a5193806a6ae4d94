"""The real line."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from sm_latent.geometry.base import Geometry


class Line(Geometry):
    coordinates = "real"

    def constrain(self, u: Any, bend: Any, xp: Any = jnp) -> tuple[Any, Any]:
        return u, np.zeros(u.shape)

    def from_free(self, u: Any, xp: Any = jnp) -> tuple[Any, Any]:
        return self.centre + self.spread * u, xp.zeros_like(u) + xp.log(self.spread)

    def to_free(self, x: np.ndarray) -> np.ndarray:
        return (x - self.centre) / self.spread
