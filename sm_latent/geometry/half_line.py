"""A half-line, reached by bend · softplus(u / bend): exponential before `bend`, linear beyond."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Geometry, Pair, log1p_exp, resolution


class Above(Geometry):
    coordinates, sign = "bent", 1

    @property
    def ends(self) -> tuple:
        return (self.lower if self.sign > 0 else self.upper,)

    def constrain(self, u: Numbers, bend: Numbers | float, xp: ModuleType = jnp) -> Pair:
        v = u / bend
        return self.ends[0] + self.sign * bend * log1p_exp(v, xp), -log1p_exp(-v, xp)

    def from_free(self, u: Numbers, xp: ModuleType = jnp) -> Pair:
        size = xp.minimum(self.reach, self.spread)
        x, log_jacobian = self.constrain(self.reach + size * (u - 0.5), size / 2, xp)
        return x, log_jacobian + xp.log(size)

    def to_free(self, x: np.ndarray) -> np.ndarray:
        size, gap = np.minimum(self.reach, self.spread), self.sign * (x - self.ends[0])
        return (gap - self.reach) / size + (1 + np.log(-np.expm1(-2 * gap / size))) / 2

    def natural(self, x: np.ndarray) -> np.ndarray:
        return np.log(self.sign * (x - self.ends[0]))

    def unresolved(self, natural: np.ndarray) -> np.ndarray:
        return natural < np.log(resolution(self.ends[0]))


class Below(Above):
    sign = -1
