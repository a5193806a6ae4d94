"""Objectives that take the score at the data themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._types import PerColumn
from sm_latent.errors import ModelError, require_count
from sm_latent.model import Marginal
from sm_latent.objectives.base import (
    Context,
    Loss,
    Neighbours,
    Objective,
    Probe,
    Probes,
    Scale,
    check_scale,
    distance_loss,
    implicit_loss,
    neighbour_term,
    positive,
    slope_term,
)

_MOST_PROJECTIONS = 10_000  # Each costs memory for every row, and `Implicit` is then cheaper.


@dataclass(frozen=True)
class Implicit(Objective):
    """Hyvärinen's objective, Σ ½sᵢ² + cᵢ + λcᵢ² (Vincent 2011, eq. 3.5).

    A bounded column gets a weight that vanishes at its boundary. On a sphere or a simplex the
    derivatives follow the surface. A discrete column adds Σ log(1 + p̃(x′) / p̃(x)) over the rows
    x′ that have a neighbouring value in it.

    Args:
        regularization: λ.
        scale: Weights column i by scaleᵢ², as if it were measured in that unit. `"data"` uses the
            standard deviations.
        margin: Values this near a boundary get no weight, so rounding and exact zeros there do no
            harm. A number, one for each column, or a dict.
        cap: The distance from a boundary at which the weight levels off, given likewise. A small
            one learns more from the values near it. By default it is the median distance, and
            shares have none.

    >>> Implicit(scale="data")
    Implicit(regularization=0.0, scale='data')
    """

    regularization: float = 0.0
    scale: Scale = None
    margin: PerColumn | None = None
    cap: PerColumn | None = None

    def __repr__(self) -> str:
        optional = "margin", "cap"
        shown = [(k, v) for k, v in vars(self).items() if k not in optional or v is not None]
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown)})"

    def __post_init__(self) -> None:
        check_scale(self.scale)
        for name in ("margin", "cap"):
            if getattr(self, name) is not None:
                positive(name, getattr(self, name))
        if not (isinstance(self.regularization, Real) and 0 <= self.regularization < np.inf):
            raise ModelError(
                f"`regularization` (λ) must be 0 or more, not {self.regularization!r}."
            )

    @property
    def _chains(self) -> int:  # type: ignore[override]
        return 6 if self.regularization else 4

    def _probes(self, context: Context) -> Probes:
        strength = np.full(context.layout.width, self.regularization)
        extra = {"strength": strength} if self.regularization else {}
        boundary = context.distances("margin", self.margin), context.distances("cap", self.cap)
        if self.margin is not None:
            h = context.columns.weight(context.rows(), *boundary)[0]
            for column in np.flatnonzero(~(h > 0).any(0) & ~context.columns.discrete):
                raise ModelError(
                    f"With margin={self.margin!r}, no row has any weight in "
                    f"{context.layout.describe(column)}. Make it smaller."
                )
        return lambda _, x: [_weighted_probe(context, self.scale, x, extra, boundary)]

    @property
    def _loss(self) -> Loss:
        return _regularised_loss if self.regularization else implicit_loss


@dataclass(frozen=True)
class Sliced(Objective):
    """`Implicit`, with Σcᵢ estimated as vᵀHv along `projections` random directions v of ±1.

    It has the same mean, and its cost does not grow by a pass for each column (Song et al. 2019).

    Args:
        projections: The number of directions at each visit to a row.
        scale: As in `Implicit`.

    >>> Sliced(projections=2).projections
    2
    """

    projections: int = 1
    scale: Scale = None
    _random = True

    def __post_init__(self) -> None:
        require_count("projections", self.projections)
        if self.projections > _MOST_PROJECTIONS:
            raise ModelError(
                f"`projections` must be at most {_MOST_PROJECTIONS:,}, not {self.projections:,}. "
                "`Implicit` gives their limit exactly."
            )
        check_scale(self.scale)

    def _probes(self, context: Context) -> Probes:
        def probes(key: Array, x: Array) -> list[Probe]:
            signs = jax.random.rademacher(key, (self.projections, len(x)), float)
            return [_weighted_probe(context, self.scale, x, {"signs": signs})]

        return probes

    @staticmethod
    def _loss(marginal: Marginal, probe: Probe) -> Array:
        trace = marginal.curvature(probe.inputs["signs"] * jnp.sqrt(probe.weight)).mean()
        return slope_term(marginal, probe) + trace + neighbour_term(marginal, probe)


@dataclass(frozen=True)
class Explicit(Objective):
    """½‖s - `score(x)`‖², for a known target (Vincent 2011, §3.1).

    Args:
        score: A JAX function from one row to the target's score there.

    >>> standard_normal = Explicit(lambda x: -x)
    """

    score: Callable[[Array], Array]
    _needs_curvature = False

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise ModelError("The target `score` must be a function of one row, with its shape.")

    def _probes(self, context: Context) -> Probes:
        context.require_plain(self, "it has no score of its own")
        if context.incomplete:
            raise ModelError(
                "Explicit needs complete rows: a target score has no marginal. Use Implicit."
            )

        def probes(_: Array, x: Array) -> list[Probe]:
            x = context.columns.interior(x)
            row = (x + context.origin).reshape(context.layout.shape)
            target = jnp.asarray(self.score(row), float)
            if target.shape != row.shape and target.size * row.size != 1:
                raise ModelError(
                    f"The target `score` has shape {target.shape}; a row has {row.shape}."
                )
            return [Probe(x, jnp.ones_like(x), target.ravel())]

        return probes

    _loss = staticmethod(distance_loss)


def _weighted_probe(
    context: Context, scale: Scale, x: Array, inputs: dict, boundary: tuple = ()
) -> Probe:
    columns, weight = context.columns, jnp.asarray(context.weights(scale), float)
    if not (columns.support.bounded | columns.together).any():
        return Probe(x, weight, inputs)
    x = columns.interior(x)
    h, slope = map(jnp.nan_to_num, columns.weight(x, *boundary))  # A missing entry weighs nothing.
    if columns.discrete.any():
        column, value, exists = columns.neighbours(x)
        near = Neighbours(jnp.asarray(column), value, weight[column] * exists)
        inputs = inputs | {"neighbours": near}
    return Probe(x, weight * h, inputs | {"slope": weight * slope})


def _regularised_loss(marginal: Marginal, probe: Probe) -> Array:
    roughness = probe.inputs["strength"] * probe.weight**2 * marginal.squared_curvature()
    return implicit_loss(marginal, probe) + roughness.sum()
