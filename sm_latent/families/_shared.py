"""What the families have in common: standardised columns, and parameters in two forms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sm_latent._numbers import Numbers
from sm_latent.data.units import mean_and_spread
from sm_latent.density import Density
from sm_latent.errors import ModelError
from sm_latent.frontends import Model, describe_log_joint
from sm_latent.model import Description, Params

_START_ROWS = 5000


@dataclass(frozen=True)
class Form(ABC):
    """A family's model of one table, with parameters of its own that do not depend on the units.

    `rows` = (x - `origin`) / `unit`, for a few thousand rows, with column means in the holes.
    """

    origin: np.ndarray
    unit: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, *, centre: bool = True, common: bool = False) -> Self:
        """With `common`, all columns get the same unit."""
        mean, spread = mean_and_spread(rows)
        spread = np.where(spread > 1e-15 * np.abs(mean), spread, 1.0)  # Equal but for rounding.
        origin = mean if centre else np.zeros_like(mean)
        unit = np.full_like(spread, np.sqrt(np.mean(spread**2))) if common else spread
        if len(rows) > _START_ROWS:
            rows = rows[np.random.default_rng(0).choice(len(rows), _START_ROWS, replace=False)]
        return cls(origin, unit, (np.where(np.isnan(rows), mean, rows) - origin) / unit)

    @abstractmethod
    def log_joint(self, params: Params, x: Array, latents: dict) -> Array:
        """log p̃ at the form's own parameters, for a row minus `origin`."""

    @abstractmethod
    def export(self, params: Params) -> Params:
        """The parameters that users see."""

    @abstractmethod
    def restore(self, params: Params) -> Params:
        """The inverse of `export`."""

    def describe(
        self,
        start: Callable[[Self, np.random.Generator], Params],
        latents: dict,
        constraints: dict,
        **fields: Any,
    ) -> Description:
        """The description, with any other `fields`. `start` serves for restarts too.

        As users see them, the parameters with `constraints` are positive, or positive definite.
        """
        first = start(self, np.random.default_rng(0))
        plain = describe_log_joint(
            self.log_joint, first, self.unit.shape, latents=latents, constraints=constraints
        )

        def restore(params: Params) -> Params:
            for name in constraints:
                _require_positive(name, params[name], matrix=constraints[name].event_dim == 2)
            return self.restore(params)

        fields.setdefault("restart", partial(start, self))
        return replace(plain, origin=self.origin, export=self.export, restore=restore, **fields)

    @property
    def covariance(self) -> np.ndarray:
        centred = self.rows - self.rows.mean(axis=0)
        return centred.T @ centred / len(centred)

    @cached_property
    def whiten(self) -> np.ndarray:
        """(x - `origin`) @ this has uncorrelated columns. Empty directions are left alone."""
        variances, axes = np.linalg.eigh(self.covariance)
        symmetric = axes / np.sqrt(np.where(variances > 1e-8, variances, 1.0)) @ axes.T
        return symmetric / self.unit[:, None]

    @cached_property
    def colour(self) -> np.ndarray:
        """The inverse of `whiten`."""
        return np.linalg.inv(self.unit[:, None] * self.whiten) * self.unit


def array_module(params: object) -> ModuleType:
    """NumPy, which keeps double precision, unless JAX is differentiating the parameters."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(params)) else np


def _require_positive(name: str, value: Numbers, matrix: bool) -> None:
    """Refuse a user's values before a change of units hides what they were."""
    if array_module(value) is np and not np.all(
        (np.linalg.eigvalsh(value + value.T) if matrix else value) > 0
    ):
        raise ModelError(f"Parameter {name!r} must be positive{' definite' * matrix}, not {value}.")


def require_family(family: Model, density: object) -> None:
    """Refuse anything but a `Fit` or `Density` of this very model."""
    if not (isinstance(density, Density) and density._bound.model == family):
        found = f"one of {density._bound.model}" if isinstance(density, Density) else type(density)
        raise ModelError(f"This needs a Fit or Density of {family}, not {found}.")
