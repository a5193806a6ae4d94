"""What all objectives share: each picks points for a row, and scores the marginal at them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._types import PerColumn
from sm_latent.data import Layout
from sm_latent.errors import ModelError
from sm_latent.geometry import Columns, softplus
from sm_latent.model import Marginal

_LARGEST_LOG_RATIO = 80.0  # Its exponential is still finite in float32.

# The unit of each column. "data" stands for their deviations, and None for 1.
Scale: TypeAlias = PerColumn | Literal["data"] | None


@dataclass(frozen=True)
class Context:
    """What an objective may know of the data. The model sees a row minus `origin`."""

    layout: Layout
    columns: Columns
    origin: np.ndarray
    incomplete: bool
    rows: Callable[[], np.ndarray]

    def per_column(self, name: str, given: PerColumn) -> np.ndarray:
        """A positive setting with one value for each column."""
        return positive(name, self.layout.each(given, np.nan, name))

    def distances(self, name: str, given: PerColumn | None) -> np.ndarray | None:
        """A setting for the boundaries. It is NaN in the columns that a dict leaves out."""
        if given is None:
            return None
        if not (self.columns.support.bounded & ~self.columns.discrete).any():
            raise ModelError(f"`{name}` is a distance from a boundary, and no column has one.")
        return np.array(self.layout.each(given, np.nan, name), float)

    def require_plain(self, objective: "Objective", reason: str) -> None:
        """Refuse columns that are discrete or lie on a surface."""
        for column in np.flatnonzero(self.columns.support.kind):
            noun = self.columns.noun[column]
            raise ModelError(
                f"{type(objective).__name__} is not valid for {self.layout.describe(column)}, "
                f"which is {'' if self.columns.discrete[column] else 'on a '}{noun}: {reason}. "
                "Use Implicit() or Likelihood()."
            )

    def weights(self, scale: Scale) -> np.ndarray:
        """scale², the weight of each column."""
        if isinstance(scale, str):
            return self.columns.spread**2
        return self.per_column("scale", 1.0 if scale is None else scale) ** 2


class Probe(NamedTuple):
    """A point at which to take the marginal, each column's weight there, and the loss's inputs."""

    point: Array
    weight: Array
    inputs: Any


Probes = Callable[[Array, Array], list[Probe]]  # From a key and a row.
Loss = Callable[[Marginal, Probe], Array]


class Objective(ABC):
    """The base of all objectives."""

    _chains = 4  # The fewest that make the gradient unbiased.
    _random = False  # Whether two visits to a row give it different losses.
    _noisy = False  # Whether they also move its point.
    _needs_curvature = True

    @abstractmethod
    def _probes(self, context: Context) -> Probes:
        """The function of a key and a row that gives that row's probes."""

    @property
    @abstractmethod
    def _loss(self) -> Loss:
        """The loss at one probe: a plain function, so that `jit` can cache on it."""


def positive(name: str, given: PerColumn) -> np.ndarray:
    """The values of a setting, once all are known to be positive and finite."""
    try:
        values = np.asarray(list(given.values()) if isinstance(given, Mapping) else given, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if not (values.size and np.isfinite(values).all() and (values > 0).all()):
        raise ModelError(f"`{name}` must be positive and finite in every column, not {given!r}.")
    return values


def check_scale(scale: Scale) -> None:
    if not (scale is None or (isinstance(scale, str) and scale == "data")):
        positive("scale", scale)


def distance_loss(marginal: Marginal, probe: Probe) -> Array:
    """½‖s - target‖²."""
    return (probe.weight * marginal.squared_error(probe.inputs)).sum() / 2


def implicit_loss(marginal: Marginal, probe: Probe) -> Array:
    """Σ h(½s² + c) + s ∂h, which is the distance to the data's score up to a constant."""
    return smooth_term(marginal, probe) + neighbour_term(marginal, probe)


def smooth_term(marginal: Marginal, probe: Probe) -> Array:
    """The part of that loss which comes from the continuous columns."""
    return slope_term(marginal, probe) + marginal.total_curvature(probe.weight)


def slope_term(marginal: Marginal, probe: Probe) -> Array:
    """Σ ½hs² + s ∂h, which needs only first derivatives. The weight h need not vary."""
    squares = (probe.weight * marginal.squared_error(0.0)).sum() / 2
    if "slope" in probe.inputs:
        return squares + (probe.inputs["slope"] * marginal.score()).sum()
    return squares


class Neighbours(NamedTuple):
    """The rows that differ from a probe in one discrete cell. Those that do not exist weigh 0."""

    column: Array
    value: Array
    weight: Array

    def rows(self, x: Array) -> Array:
        return jnp.where(self.column[:, None] == jnp.arange(len(x)), self.value[:, None], x)


def neighbours_of(probe: Probe) -> Neighbours | None:
    return probe.inputs.get("neighbours") if isinstance(probe.inputs, dict) else None


def neighbour_term(marginal: Marginal, probe: Probe) -> Array | float:
    """Σ log(1 + p̃(x′) / p̃(x)). For binary columns it is Besag's (1975) pseudo-likelihood."""
    if (near := neighbours_of(probe)) is None:
        return 0.0
    return (near.weight * softplus(marginal.log_ratios(near.rows(probe.point)))).sum()


def residuals(marginal: Marginal, probe: Probe, continuous: np.ndarray) -> Array:
    """The numbers whose slopes in θ give the Gauss-Newton matrix as their outer products.

    They are √h s in the `continuous` columns, and then 2 arctan √r for each neighbour's ratio r.
    The square of its slope in log r is the curvature of log(1 + r).
    """
    scores = jnp.sqrt(probe.weight) * marginal.score()
    if (near := neighbours_of(probe)) is None:
        return scores
    ratios = marginal.joint_log_ratios(near.rows(probe.point)).mean(0)
    half = ratios.clip(max=_LARGEST_LOG_RATIO) / 2
    return jnp.append(scores[continuous], jnp.sqrt(near.weight) * 2 * jnp.arctan(jnp.exp(half)))
