"""Unit vectors, with densities with respect to the surface. A free point u stands for u / |u|."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from scipy.special import gammaln

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Distances, Ends, Pair
from sm_latent.geometry.surface import Surface, common_spread

# |u|² has a gamma law with mean 1, and this many more degrees of freedom than a normal vector's.
# The density of u then vanishes as this power at the origin, where the direction has no limit.
_HOLLOW = 8


class Sphere(Surface):
    noun = "sphere"

    @classmethod
    def read(cls, constraint: Constraint) -> Ends | None:
        return (-np.inf, np.inf) if isinstance(constraint, type(constraints.sphere)) else None

    def size(self, x: np.ndarray) -> np.ndarray:
        return np.linalg.norm(x, axis=-1, keepdims=True)

    def advice(self, x: np.ndarray) -> str:
        return (
            f"in a vector of length {self.size(x)[0]:.4g}, but a sphere's have length 1. Divide "
            "each by its length, as in x / np.linalg.norm(x, axis=1, keepdims=True). Latitudes and "
            "longitudes become (cos lat cos lon, cos lat sin lon, sin lat)."
        )

    def constrain(self, u: Numbers, bend: Numbers | float) -> Pair:
        width = u.shape[-1]
        square, shape = (u**2).sum(-1, keepdims=True), (width + _HOLLOW) / 2
        constant = float(np.log(2) + shape * np.log(shape) - gammaln(shape))
        radial = constant + _HOLLOW / 2 * jnp.log(square) - shape * square
        return u / jnp.sqrt(square), jnp.broadcast_to(radial / width, u.shape)

    def measured(self, x: np.ndarray) -> Self:
        rows = self.snap(x[~np.isnan(x).any(1)])
        spread = common_spread(rows)
        return replace(self, centre=self.snap(rows.sum(0)), spread=spread, reach=spread)

    def step(self, x: Numbers, t: Numbers) -> Numbers:
        """The flow of the field (I - xxᵀ)t, to second order."""
        along = (x * t).sum(-1, keepdims=True)
        moved = x + (t - along * x) * (1 - along / 2)
        return moved / moved.__array_namespace__().linalg.norm(moved, axis=-1, keepdims=True)

    def tangent(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient - x * (x * gradient).sum(-1, keepdims=True)

    def weight(self, x: Numbers, margin: Distances = None, cap: Distances = None) -> Pair:
        return x.__array_namespace__().ones_like(x), (1 - x.shape[-1]) * x
