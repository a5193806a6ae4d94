"""The geometry of the columns, in the model's units: their size and their boundaries."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import float_type
from sm_latent.data.support import Support
from sm_latent.data.units import mean_and_spread


@dataclass(frozen=True)
class Columns:
    """`reach` is the median distance from a column's values to its nearer boundary."""

    support: Support
    centre: np.ndarray
    spread: np.ndarray
    reach: np.ndarray

    @classmethod
    def measure(cls, rows: np.ndarray, support: Support) -> "Columns":
        centre, spread = mean_and_spread(rows)
        reach = np.minimum(spread, (support.upper - support.lower) / 4)
        for i in np.flatnonzero(support.bounded):
            gaps = np.minimum(rows[:, i] - support.lower[i], support.upper[i] - rows[:, i])
            if (gaps > 0).any():
                reach[i] = np.median(gaps[gaps > 0])
        return cls(support, centre, np.where(support.circular, 1.0, spread), reach)

    def interior(self, x: Array) -> Array:
        """x, moved just inside where it lies on a boundary, at which a score may be infinite."""
        if not self.support.bounded.any():
            return x
        ends = np.stack([self.support.lower, self.support.upper])
        rounding = 4 * np.finfo(float_type()).eps * np.abs(np.where(np.isfinite(ends), ends, 0))
        margin = np.maximum(1e-6 * self.reach, rounding)
        return jnp.clip(x, ends[0] + margin[0], ends[1] - margin[1])

    def weight(self, x: Array) -> tuple[Array, Array]:
        """The weight h of generalised score matching, and its derivative.

        Each boundary gives a factor t²/(1 + t²), with t the distance to it in units of `reach`.
        It vanishes fast enough for a density that is infinite there, and never exceeds 1.
        """

        def weigh(x: Array) -> Array:
            h = jnp.ones_like(x)
            for end in (self.support.lower, self.support.upper):
                if (finite := np.isfinite(end)).any():
                    t = (x - np.where(finite, end, 0)) / self.reach
                    h *= jnp.where(finite, t**2 / (1 + t**2), 1)
            return h

        return jax.jvp(weigh, (x,), (jnp.ones_like(x),))

    def from_free(self, u: Array) -> tuple[Array, Array]:
        """A row from unconstrained coordinates in which the data are of order 1, and log dx/du."""
        support = self.support
        x = np.where(support.circular, 0, self.centre) + self.spread * u
        log_slope = jnp.zeros_like(u) + np.log(self.spread)
        if support.circular.any():
            x = jnp.where(support.circular, wrap(u), x)
        below, above = np.isfinite(support.lower), np.isfinite(support.upper)
        lower, upper = np.where(below, support.lower, 0), np.where(above, support.upper, 0)
        if (one_sided := below ^ above).any():
            size = np.minimum(self.reach, self.spread)
            v = 2 * u + 2 * (self.reach / size - 0.5)
            gap = size * jax.nn.softplus(v) / 2
            x = jnp.where(one_sided, lower + upper + np.where(below, 1.0, -1.0) * gap, x)
            log_slope = jnp.where(one_sided, np.log(size) + jax.nn.log_sigmoid(v), log_slope)
        if (both := below & above).any():
            length = np.where(both, upper - lower, 1)
            inner = np.log(length) + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
            x = jnp.where(both, lower + length * jax.nn.sigmoid(u), x)
            log_slope = jnp.where(both, inner, log_slope)
        return x, log_slope


def wrap(angle: Array) -> Array:
    """The same angle in [-π, π)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi
