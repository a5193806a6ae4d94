"""Where each column lives: its ends, and the kind of space that it is a part of."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import jax
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from sm_latent._types import Shape, Supports
from sm_latent.data.table import Layout
from sm_latent.errors import ModelError
from sm_latent.geometry.base import Ends, Geometry
from sm_latent.geometry.circle import Circle
from sm_latent.geometry.half_line import Above, Below
from sm_latent.geometry.integers import Integers
from sm_latent.geometry.interval import Interval
from sm_latent.geometry.line import Line
from sm_latent.geometry.simplex import Simplex
from sm_latent.geometry.sphere import Sphere

# Saved fits hold places in this, so it only grows. The first stands for all of `geometry_of`.
KINDS: tuple[type[Geometry], ...] = Line, Integers, Sphere, Simplex


def geometry_of(has_lower: bool, has_upper: bool, circular: bool) -> type[Geometry]:
    if circular:
        return Circle
    return (Interval if has_upper else Above) if has_lower else (Below if has_upper else Line)


def elementwise(constraint: Constraint) -> Constraint:
    """A constraint without the wrappers that only group its entries into events."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def is_real(constraint: Constraint) -> bool:
    return isinstance(elementwise(constraint), type(constraints.real))


def is_circular(constraint: Constraint) -> bool:
    return isinstance(elementwise(constraint), type(constraints.circular))


def is_infinite(end: ArrayLike) -> bool:
    return not isinstance(end, jax.core.Tracer) and bool(np.isinf(end).all())


def bounds(constraint: Constraint) -> Ends | None:
    """The ends of a continuous elementwise constraint, each None if absent. Else None."""
    base = elementwise(constraint)
    ends = getattr(base, "lower_bound", None), getattr(base, "upper_bound", None)
    if is_real(base) or (any(end is not None for end in ends) and not base.is_discrete):
        return ends
    return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Support:
    """Each column's ends, which are infinite where there is none, as on the circle.

    `kind` is a place in `KINDS`. Columns that constrain each other share a `block`, which is the
    first of them. For any other column it is -1.
    """

    lower: np.ndarray
    upper: np.ndarray
    circular: np.ndarray
    kind: np.ndarray
    block: np.ndarray

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    @property
    def linear(self) -> np.ndarray:
        """The columns that fill the line or a stretch of it, each by itself."""
        return (self.kind == 0) & ~self.circular

    @property
    def real(self) -> np.ndarray:
        """Those that fill all of it."""
        return self.linear & ~self.bounded

    def geometry(self, column: int | np.integer) -> type[Geometry]:
        lower, upper = self.lower[column], self.upper[column]
        if self.kind[column]:
            return KINDS[self.kind[column]].between(lower, upper)
        return geometry_of(np.isfinite(lower), np.isfinite(upper), self.circular[column])

    def narrow(self, columns: np.ndarray, part: "Support", owner: str) -> None:
        """Make the `columns` obey `part` as well."""
        block = np.full(len(columns), -1)
        for first in np.unique(part.block[part.block >= 0]):
            members = part.block == first
            block[members] = columns[members].min()
        differs = (self.kind[columns] != part.kind) | (self.block[columns] != block)
        if (differs & ~self.real[columns]).any():
            raise ModelError(f"{owner} gives a column a second support, of another kind.")
        np.maximum.at(self.lower, columns, part.lower)
        np.minimum.at(self.upper, columns, part.upper)
        np.logical_or.at(self.circular, columns, part.circular)
        self.kind[columns], self.block[columns] = part.kind, block

    @classmethod
    def parse(cls, given: "Supports | Support", layout: Layout) -> "Support":
        """From None, one constraint, one for each column, or a dict from columns to constraints.

        A key of the dict may be a tuple of columns.
        """
        if isinstance(given, Support):
            return given
        if not isinstance(given, list | tuple | Mapping):
            return cls.of(constraints.real if given is None else given, layout.shape, "`support`")
        if not isinstance(given, Mapping):
            given = dict(zip(layout.keys, layout.each(given, None, "support"), strict=True))
        places = {key: place for place, key in enumerate(layout.keys)}
        groups = {
            key: list(key) if isinstance(key, tuple | range) and key not in places else [key]
            for key in given
        }
        counts = Counter(chain(*groups.values()))
        for column, count in enumerate(layout.each(counts, 0, "support")):
            if count > 1:
                raise ModelError(f"`support` names {layout.describe(column)} twice.")
        whole = cls.of(constraints.real, (layout.width,), "")
        for key, group in groups.items():
            columns, owner = np.array([places[one] for one in group]), f"The support of {key!r}"
            shape = () if key in places else columns.shape
            whole.narrow(columns, cls.of(given[key], shape, owner), owner)
        return whole

    @classmethod
    def of(cls, constraint: Constraint, shape: Shape, owner: str) -> "Support":
        """The support of an array of `shape` under one constraint."""
        kind, ends = read(constraint)
        if ends is None:
            raise ModelError(
                f"{owner} is {constraint!r}. A column's support must be a NumPyro constraint that "
                "is real, bounded on one or both sides, circular, sphere, simplex, boolean, "
                "integer_interval or nonnegative_integer."
            )
        circular = is_circular(constraint)
        try:
            lower, upper = (
                np.broadcast_to(far if end is None or circular else end, shape)
                .astype(float)
                .ravel()
                for end, far in zip(ends, (-np.inf, np.inf), strict=True)
            )
        except ValueError as error:
            raise ModelError(f"{owner} has bounds that do not fit the shape {shape}.") from error
        block = np.full(lower.shape, -1)
        if KINDS[kind].together:
            if not shape or shape[-1] < 2:
                raise ModelError(
                    f"{owner} is a {KINDS[kind].noun}, which needs two columns or more. Name them "
                    f'together, as in support={{("a", "b", "c"): constraints.{KINDS[kind].noun}}}.'
                )
            block = np.arange(len(block)) // shape[-1] * shape[-1]
        if KINDS[kind].discrete and not (np.isfinite(lower) & (lower < upper)).all():
            raise ModelError(f"{owner} is {constraint!r}. It needs a least value, and a greater.")
        return cls(lower, upper, np.full(lower.shape, circular), np.full(lower.shape, kind), block)


def read(constraint: Constraint) -> tuple[int, Ends | None]:
    """A constraint's place in `KINDS`, and a column's ends, or None if no geometry knows it."""
    if not isinstance(constraint, Constraint):
        return 0, None
    for kind, geometry in enumerate(KINDS):
        if ends := geometry.read(elementwise(constraint)):
            return kind, ends
    return 0, bounds(constraint)
