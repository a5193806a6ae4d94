"""What all objectives share: each picks points for a row, and scores the marginal at them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax import Array

from sm_latent.data import Layout
from sm_latent.errors import ModelError
from sm_latent.geometry import Columns
from sm_latent.model import Marginal


@dataclass(frozen=True)
class Context:
    """What an objective may know of the data. The model sees a row minus `origin`."""

    layout: Layout
    columns: Columns
    origin: np.ndarray
    incomplete: bool
    rows: Callable[[], np.ndarray]

    def per_column(self, name: str, given: Any) -> np.ndarray:
        """A positive setting with one value for each column."""
        if isinstance(given, pd.Series):
            given = given.to_dict()
        if isinstance(given, Mapping):
            given = self.layout.select(given, np.nan, name)
        values = positive(name, given)
        if values.shape not in ((), self.layout.shape, (self.layout.width,)):
            raise ModelError(
                f"`{name}` has the wrong length: {values.size} values "
                f"for {self.layout.width} columns."
            )
        return np.broadcast_to(values.ravel(), self.layout.width)

    def weights(self, scale: Any) -> np.ndarray:
        """scale², the weight of each column."""
        if isinstance(scale, str):
            return self.columns.spread**2
        return self.per_column("scale", 1.0 if scale is None else scale) ** 2


class Probe(NamedTuple):
    """A point at which to take the marginal, each column's weight there, and the loss's inputs."""

    point: Array
    weight: Array
    inputs: Any


Loss = Callable[[Marginal, Probe], Array]


class Objective(ABC):
    """The base of all objectives."""

    _chains = 4  # The fewest that make the gradient unbiased.
    _random = False  # Whether two visits to a row give it different losses.
    _noisy = False  # Whether they also move its point.
    _needs_curvature = True

    @abstractmethod
    def _probes(self, context: Context) -> Callable[[Array, Array], list[Probe]]:
        """The function of a key and a row that gives that row's probes."""

    @property
    @abstractmethod
    def _loss(self) -> Loss:
        """The loss at one probe: a plain function, so that `jit` can cache on it."""


def positive(name: str, given: Any) -> np.ndarray:
    """The values of a setting, once all are known to be positive and finite."""
    try:
        values = np.asarray(list(given.values()) if isinstance(given, Mapping) else given, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if not (values.size and np.isfinite(values).all() and (values > 0).all()):
        raise ModelError(f"`{name}` must be positive and finite in every column, not {given!r}.")
    return values


def check_scale(scale: Any) -> None:
    if not (scale is None or (isinstance(scale, str) and scale == "data")):
        positive("scale", scale)


def distance_loss(marginal: Marginal, probe: Probe) -> Array:
    """½‖s - target‖²."""
    return (probe.weight * marginal.squared_error(probe.inputs)).sum() / 2


def implicit_loss(marginal: Marginal, probe: Probe) -> Array:
    """Σ h(½s² + c) + s ∂h, which is the distance to the data's score up to a constant."""
    inside = marginal.squared_error(0.0) / 2 + marginal.curvature()
    return (probe.weight * inside).sum() + boundary_term(marginal, probe)


def boundary_term(marginal: Marginal, probe: Probe) -> Array | float:
    """Σ s ∂h, where the weight h varies."""
    slope = probe.inputs.get("slope")
    return 0.0 if slope is None else (slope * marginal.score()).sum()
