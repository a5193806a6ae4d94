"""Whole numbers. They have neighbours in place of derivatives, and are summed, not integrated."""

from dataclasses import replace
from typing import Self

import jax
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Distances, Ends, Geometry, Neighbourhood, Pair

# With up to this many values, each is a neighbour of every other, at one evaluation each.
_MOST_CATEGORIES = 64
# A sum over counts goes this many deviations past the largest row, and then this many values on.
_BEYOND = 8, 16


class Integers(Geometry):
    """A free coordinate is the value itself. `reach` is the number of values that a sum covers."""

    coordinates, noun, discrete = "discrete", "discrete", True

    @classmethod
    def read(cls, constraint: Constraint) -> Ends | None:
        if isinstance(constraint, type(constraints.boolean)):
            return 0, 1
        if isinstance(constraint, constraints.integer_interval | constraints.integer_greater_than):
            return constraint.lower_bound, getattr(constraint, "upper_bound", np.inf)
        return None

    @classmethod
    def between(cls, lower: float, upper: float) -> type[Geometry]:
        """One of the two subclasses, which say what the `neighbours` are."""
        return Categories if upper - lower < _MOST_CATEGORIES else Counts

    def constrain(self, u: Numbers, bend: Numbers | float) -> Pair:
        return jax.lax.stop_gradient(u), np.zeros(u.shape)

    def measured(self, x: np.ndarray) -> Self:
        present = np.ma.masked_invalid(self.snap(x) - self.lower)
        furthest = present.max(0).filled(0) + _BEYOND[0] * present.std(0).filled(0) + _BEYOND[1]
        size = self.upper - self.lower + 1
        return replace(
            self,
            centre=self.lower + np.round(present.mean(0).filled(0)),
            spread=np.ones(x.shape[1]),
            reach=np.where(size <= _MOST_CATEGORIES, size, np.minimum(size, np.ceil(furthest))),
        )

    def outside(self, x: np.ndarray) -> np.ndarray:
        return super().outside(x) | (x % 1 > 0)

    def complaint(self, x: np.ndarray, column: int) -> str:
        low, high = self.lower[column], self.upper[column]
        span = f"from {low:g} " + (f"to {high:g}" if np.isfinite(high) else "up")
        if x[column] % 1:
            return f"but its support is the whole numbers {span}. Correct one or the other."
        return (
            f"outside its support, the whole numbers {span}. Recode the column, as by subtracting "
            "its first code, or correct the support."
        )

    def snap(self, x: np.ndarray) -> np.ndarray:
        return np.round(x).clip(self.lower, self.upper)

    def step(self, x: Numbers, t: Numbers) -> Numbers:
        return x

    def weight(self, x: Numbers, margin: Distances = None, cap: Distances = None) -> Pair:
        none = x.__array_namespace__().zeros_like(x)
        return none, none


class Categories(Integers):
    """A few values, whose order does not matter."""

    categories = True

    def neighbours(self, x: Numbers) -> Neighbourhood:
        sizes = (self.upper - self.lower + 1).astype(int)
        column = np.repeat(np.arange(len(sizes)), sizes - 1)
        turns = np.concatenate([np.arange(1, size) for size in sizes])
        own, lower = x[..., column], self.lower[column]
        return column, lower + (own - lower + turns) % sizes[column], own >= lower


class Counts(Integers):
    """Many values, or no last one. The neighbours are one more and one less."""

    def neighbours(self, x: Numbers) -> Neighbourhood:
        column = np.repeat(np.arange(len(self.lower)), 2)
        values = x[..., column] + np.resize([-1, 1], len(column))
        inside = values.clip(self.lower[column], self.upper[column])
        return column, inside, inside == values
