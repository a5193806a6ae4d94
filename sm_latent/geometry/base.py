"""What every kind of support provides.

Maps from free coordinates are only ever traced, so they use JAX. Methods that the host needs too
work in the library of the array that they are given, or in `xp`.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from numpyro.distributions.constraints import Constraint

from sm_latent._numbers import Numbers, float_type
from sm_latent.data.units import mean_and_spread

_MARGIN = 1e-6  # How far a value is moved off a boundary, in units of `reach`.

# Two arrays of one shape. Each is of NumPy or of JAX, as the arguments were.
Pair = tuple[Any, Any]
# The least and the greatest value. Each is a number, an array, or None if there is none.
Ends = tuple[Any, Any]
# A distance from the boundary for each column, which is NaN where there is none.
Distances = np.ndarray | None
# For each neighbour of a row: the column that differs, its value there, and whether it exists.
Neighbourhood = tuple[np.ndarray, Any, Any]


@dataclass(frozen=True)
class Geometry:
    """The support of a block of columns, which lie along the last axis, or of one latent.

    `reach` is the median distance from a column's values to its nearer boundary.
    """

    lower: Any
    upper: Any
    centre: Any = 0.0
    spread: Any = 1.0
    reach: Any = 1.0

    # How samplers treat its free coordinates: "real", "bent", "interval", "periodic", "discrete".
    coordinates: ClassVar[str] = "real"
    noun: ClassVar[str] = "continuous"  # Models can be compared only if they agree in this.
    discrete: ClassVar[bool] = False
    categories: ClassVar[bool] = False  # Whether it is discrete with few values, unlike a count.
    together: ClassVar[bool] = False  # Whether its columns constrain each other.

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls)

    @classmethod
    def read(cls, constraint: Constraint) -> Ends | None:
        """The least and greatest value of a column, if the constraint means this geometry."""
        return None

    @classmethod
    def between(cls, lower: float, upper: float) -> type["Geometry"]:
        """The class for a column with these ends."""
        return cls

    @property
    def ends(self) -> tuple:
        """The boundaries."""
        return ()

    def constrain(self, u: Numbers, bend: Numbers | float) -> Pair:
        """The point that free coordinates stand for, and the log Jacobian of each entry."""
        return u, np.zeros(u.shape)

    def from_free(self, u: Numbers) -> Pair:
        """`constrain`, from coordinates in which the data are of order 1."""
        return self.constrain(u, 1.0)

    def natural(self, x: np.ndarray) -> np.ndarray:
        """Free coordinates that need no bend. They are not finite outside the support."""
        return x

    def unresolved(self, natural: np.ndarray) -> np.ndarray:
        """Which points are so near a boundary that rounding hides the distance to it."""
        return np.zeros(natural.shape, bool)

    def spare_log_density(self, u: Numbers) -> Numbers:
        """A normalised log density for free coordinates that stand for nothing."""
        return -(u**2 + np.log(2 * np.pi)) / 2

    def embed(self, x: np.ndarray) -> Pair:
        """Points in the complex plane, where distances and means are taken, and their tangents."""
        return x, np.ones(x.shape)

    def project(self, point: np.ndarray) -> np.ndarray:
        """The value whose embedding is nearest to `point`."""
        return point.real

    def measured(self, x: np.ndarray) -> Self:
        """The same support, with the size of the rows `x`."""
        centre, spread = mean_and_spread(x)
        reach = np.minimum(spread, (self.upper - self.lower) / 4)
        if self.ends:
            gaps = np.ma.masked_invalid(np.minimum(x - self.lower, self.upper - x))
            reach = np.ma.median(np.ma.masked_less_equal(gaps, 0), axis=0).filled(reach)
        return replace(self, centre=centre, spread=spread, reach=reach)

    def outside(self, x: np.ndarray) -> np.ndarray:
        """Which values lie outside the support, at their own precision."""
        return (x < self.lower.astype(x.dtype)) | (x > self.upper.astype(x.dtype))

    def complaint(self, x: np.ndarray, column: int) -> str | None:
        """What is wrong with a cell of the row x that is `outside`, if its ends do not say it."""
        return None

    def snap(self, x: np.ndarray) -> np.ndarray:
        """Rows that are off the support by rounding, put on it."""
        return x

    def step(self, x: Numbers, t: Numbers) -> Numbers:
        """x, carried along the support by one field for each column, tᵢ far along field i.

        Objectives differentiate in t at 0, so one formula serves flat and curved supports.
        """
        return x + t

    def tangent(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The part of a gradient that lies along the support."""
        return gradient

    def neighbours(self, x: Numbers) -> Neighbourhood:
        """The rows that differ from x in one discrete cell."""
        return np.zeros(0, int), x[..., :0], x[..., :0] > 0

    def interior(self, x: Numbers, xp: ModuleType = jnp) -> Numbers:
        """x, moved just inside where it lies on a boundary, at which a score may be infinite."""
        if not self.ends:
            return x
        ends = np.nan_to_num([self.lower, self.upper], posinf=0, neginf=0)
        low, high = np.maximum(_MARGIN * self.reach, resolution(ends) / 2)
        return xp.clip(x, self.lower + low, self.upper - high)

    def weight(self, x: Numbers, margin: Distances = None, cap: Distances = None) -> Pair:
        """The weight h of generalised score matching, and the divergence of h times each field.

        Each boundary gives a factor t²/(1 + t²), with t the distance to it in units of `reach`.
        It vanishes fast enough for a density that is infinite there, and never exceeds 1.
        Where they are not NaN, `margin` moves the boundary inwards and `cap` replaces `reach`.
        """
        reach = self.reach if cap is None else np.where(np.isnan(cap), self.reach, cap)
        xp = x.__array_namespace__()
        h, derivative = xp.ones_like(x), xp.zeros_like(x)
        for end in self.ends:
            gap = x - end
            if margin is not None:
                gap = xp.sign(gap) * xp.maximum(xp.abs(gap) - np.nan_to_num(margin), 0)
            t = gap / reach
            rest = 1 / (1 + t**2)
            h, derivative = h * t**2 * rest, (derivative * t + 2 * h * rest / reach) * t * rest
        return h, derivative


def resolution(value: ArrayLike) -> Any:
    """The least distance from `value` that survives a few operations in JAX's precision."""
    limits = np.finfo(float_type())
    return np.maximum(8 * limits.eps * np.abs(value), 1e4 * limits.tiny)


@jax.custom_jvp
def softplus(v: Numbers) -> jax.Array:
    """log(1 + eᵛ), with derivatives of every order that are short to compile."""
    return jnp.maximum(v, 0) + jnp.log1p(jnp.exp(-jnp.abs(v)))


softplus.defjvps(lambda tangent, _, v: tangent * jax.lax.logistic(v))
