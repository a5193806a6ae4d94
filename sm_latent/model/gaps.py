"""Exact sums over the discrete cells that a row lacks."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import static

LogDensity = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GapSum:
    """One program for every pattern of holes that has at most `states` completions.

    A hole takes `lengths` values from `lower` up. A column of length 1 is not summed.
    """

    lower: np.ndarray
    lengths: np.ndarray
    states: int = static(default=1)

    def count(self, x: np.ndarray) -> np.ndarray:
        """For each row, the number of ways to fill its holes."""
        with np.errstate(over="ignore"):
            return np.where(np.isnan(x), self.lengths, 1.0).prod(-1)

    def completions(self, x: Array) -> tuple[Array, Array]:
        """The completed rows, and the log of each one's weight in the sum.

        Completion i has the digits of i in its holes. Those past the last repeat the first, and
        have no weight.
        """
        if self.states == 1:
            return x[None], jnp.zeros(1)
        holes, index = jnp.isnan(x) & (self.lengths > 1), jnp.arange(self.states)
        bases = jnp.where(holes, self.lengths, 1).astype(int)
        digits = index[:, None] // (jnp.cumprod(bases) // bases) % bases
        rows = jnp.where(holes, self.lower + digits, x)
        return rows, jnp.where(index < bases.prod(), 0.0, -jnp.inf)

    def log_sum(self, log_density: LogDensity, x: Array) -> Array:
        """With one state it adds no operation, so the model's structure can still be read."""
        if self.states == 1:
            return log_density(x)
        rows, log_weights = self.completions(x)
        return jax.nn.logsumexp(jax.vmap(log_density)(rows) + log_weights)

    def draw(self, key: Array, log_density: LogDensity, x: Array) -> Array:
        """x, with one exact draw in its holes."""
        rows, log_weights = self.completions(x)
        return rows[jax.random.categorical(key, jax.vmap(log_density)(rows) + log_weights)]
