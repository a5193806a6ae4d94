"""Exact sums over the discrete cells that a row lacks."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent.geometry import Columns

LogDensity = Callable[[Array], Array]


def completions(columns: Columns, x: np.ndarray) -> np.ndarray:
    """For each row, the number of ways to fill its discrete holes."""
    with np.errstate(over="ignore"):
        return np.where(np.isnan(x) & columns.discrete, columns.reach, 1.0).prod(-1)


@dataclass(frozen=True)
class GapSum:
    """One program for every pattern of holes with at most `states` completions. Others get NaN."""

    columns: Columns
    states: int

    def log_sum(self, log_density: LogDensity, x: Array) -> Array:
        if self.states == 1:
            return log_density(x)
        return jax.nn.logsumexp(self._weighted(log_density, x)[1])

    def draw(self, key: Array, log_density: LogDensity, x: Array) -> Array:
        """x, with one exact draw in its discrete holes."""
        if self.states == 1:
            return x
        rows, log_weights = self._weighted(log_density, x)
        return rows[jax.random.categorical(key, log_weights)]

    def _weighted(self, log_density: LogDensity, x: Array) -> tuple[Array, Array]:
        """Completion i has the digits of i in its holes. Those past the last repeat the first."""
        discrete, index = self.columns.discrete, jnp.arange(self.states)
        holes = jnp.isnan(x) & discrete
        bases = jnp.where(holes, np.where(discrete, self.columns.reach, 1).astype(int), 1)
        digits = index[:, None] // jnp.maximum(jnp.cumprod(bases) // bases, 1) % bases
        rows = jnp.where(holes, np.where(discrete, self.columns.support.lower, 0) + digits, x)
        count = bases.astype(x.dtype).prod()
        log_weights = jnp.where(index < count, jax.vmap(log_density)(rows), -jnp.inf)
        return rows, log_weights + jnp.where(count > self.states, jnp.nan, 0)
