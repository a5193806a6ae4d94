"""The circle. Its free coordinate is the angle itself, integrated over one turn."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from scipy.special import i0

from sm_latent._numbers import Numbers
from sm_latent.geometry.base import Geometry, Pair


def wrap(angle: Numbers) -> Numbers:
    """The same angle in [-π, π)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


class Circle(Geometry):
    coordinates = "periodic"

    def constrain(self, u: Numbers, bend: Numbers | float) -> Pair:
        return wrap(u), np.zeros(u.shape)

    def spare_log_density(self, u: Numbers) -> Numbers:
        return 2 * jnp.cos(u) - np.log(2 * np.pi * i0(2))

    def embed(self, x: np.ndarray) -> Pair:
        return np.exp(1j * x), 1j * np.exp(1j * x)

    def project(self, point: np.ndarray) -> np.ndarray:
        return np.angle(point)

    def measured(self, x: np.ndarray) -> Self:
        return replace(super().measured(x), spread=np.ones(x.shape[1]))
