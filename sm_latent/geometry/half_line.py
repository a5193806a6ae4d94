"""A half-line, reached by bend · softplus(u / bend): exponential before `bend`, linear beyond."""

import jax.numpy as jnp
import numpy as np

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Geometry, Pair, resolution, softplus


class Above(Geometry):
    coordinates, sign = "bent", 1

    @property
    def ends(self) -> tuple:
        return (self.lower if self.sign > 0 else self.upper,)

    def constrain(self, u: Numbers, bend: Numbers | float) -> Pair:
        v = u / bend
        return self.ends[0] + self.sign * bend * softplus(v), -softplus(-v)

    def from_free(self, u: Numbers) -> Pair:
        size = jnp.minimum(self.reach, self.spread)
        x, log_jacobian = self.constrain(self.reach + size * (u - 0.5), size / 2)
        return x, log_jacobian + jnp.log(size)

    def natural(self, x: np.ndarray) -> np.ndarray:
        return np.log(self.sign * (x - self.ends[0]))

    def unresolved(self, natural: np.ndarray) -> np.ndarray:
        return natural < np.log(resolution(self.ends[0]))


class Below(Above):
    sign = -1
