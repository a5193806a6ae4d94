"""Where each column lives: on the line, a half-line, an interval or the circle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints

from sm_latent.data.table import Layout
from sm_latent.errors import ModelError
from sm_latent.geometry.base import Geometry
from sm_latent.geometry.circle import Circle
from sm_latent.geometry.half_line import Above, Below
from sm_latent.geometry.interval import Interval
from sm_latent.geometry.line import Line


def geometry_of(has_lower: bool, has_upper: bool, circular: bool) -> type[Geometry]:
    if circular:
        return Circle
    return (Interval if has_upper else Above) if has_lower else (Below if has_upper else Line)


def elementwise(constraint: Any) -> Any:
    """A constraint without the wrappers that only group its entries into events."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def is_real(constraint: Any) -> bool:
    return isinstance(elementwise(constraint), type(constraints.real))


def is_circular(constraint: Any) -> bool:
    return isinstance(elementwise(constraint), type(constraints.circular))


def bounds(constraint: Any) -> tuple[Any, Any] | None:
    """The ends of a continuous elementwise constraint, each None if absent. Else None."""
    base = elementwise(constraint)
    ends = getattr(base, "lower_bound", None), getattr(base, "upper_bound", None)
    if is_real(base) or (any(end is not None for end in ends) and not base.is_discrete):
        return ends
    return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Support:
    """Each column's ends. They are infinite where there is none, as on the circle."""

    lower: np.ndarray
    upper: np.ndarray
    circular: np.ndarray

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    @classmethod
    def parse(cls, given: Any, layout: Layout) -> "Support":
        """From None, one constraint, one for each column, or a dict from columns to constraints."""
        if isinstance(given, Support):
            return given
        if isinstance(given, Mapping):
            given = layout.select(given, constraints.real, "support")
        if not isinstance(given, list | tuple):
            return cls.of(constraints.real if given is None else given, layout.shape, "`support`")
        if len(given) != layout.width:
            raise ModelError(f"`support` has {len(given)} entries for {layout.width} columns.")
        parts = [
            cls.of(one, (), f"The support of {layout.describe(i)}") for i, one in enumerate(given)
        ]
        return cls(*map(np.concatenate, zip(*[vars(part).values() for part in parts], strict=True)))

    @classmethod
    def of(cls, constraint: Any, shape: tuple[int, ...], owner: str) -> "Support":
        """The support of an array of `shape` under one constraint."""
        ends = bounds(constraint) if isinstance(constraint, constraints.Constraint) else None
        if ends is None:
            raise ModelError(
                f"{owner} is {constraint!r}. Score matching needs continuous columns, each with a "
                "NumPyro constraint that is real, bounded on one or both sides, or circular."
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
        return cls(lower, upper, np.full(lower.shape, circular))
