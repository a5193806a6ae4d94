"""What spheres and simplices share: d columns that lie on a surface of d - 1 dimensions.

There are still d free coordinates. One direction among them stands for nothing, and has a
normalised density that is counted in the log Jacobian. So every sampler keeps one coordinate for
each column, and needs no chart with a seam.
"""

from abc import ABC, abstractmethod

import numpy as np

from sm_latent.geometry.base import Geometry

_STEPS = 0.01, 0.001  # The decimal places to which rounding is recognised.
_SLACK = 2e-3  # What any row may be off by: three significant digits, or half precision.
_DUST = 1e-6  # What arithmetic in single precision may leave where there should be nothing.


class Surface(Geometry, ABC):
    together = True

    @abstractmethod
    def size(self, x: np.ndarray) -> np.ndarray:
        """The length or the sum of each row, which is 1 on the surface. The last axis is kept."""

    @abstractmethod
    def advice(self, x: np.ndarray) -> str:
        """Why one complete row is not on the surface, and how to put it there."""

    def outside(self, x: np.ndarray) -> np.ndarray:
        holes, allowed = np.isnan(x), _SLACK
        for step in _STEPS:
            rounded = (np.abs(x - step * np.round(x / step)) < _DUST).all(-1, keepdims=True)
            most = self.size(np.full(x.shape[-1], step / 2))
            allowed = np.maximum(allowed, rounded * most + _DUST)
        off = (np.abs(self.size(x) - 1) > allowed) | (self.size(x) == 0)
        below = x < self.lower - _DUST  # A remainder, 1 - Σ, may be a rounding error below zero.
        first = np.where(below.any(-1, keepdims=True), below, off)
        return first | (holes & ~holes.all(-1, keepdims=True))

    def complaint(self, x: np.ndarray, column: int) -> str:
        if np.isnan(x).any():
            return (
                f"but other columns of its {self.noun} are present. They may be missing only all "
                "together: fill this one in if the others determine it, or blank them too."
            )
        return self.advice(x)

    def snap(self, x: np.ndarray) -> np.ndarray:
        x = np.maximum(x, self.lower)
        x = np.where(self.size(x) == 0, 1.0, x)
        return x / self.size(x)

    def project(self, point: np.ndarray) -> np.ndarray:
        return self.snap(point.real)


def common_spread(points: np.ndarray) -> np.ndarray:
    """One deviation for all directions along a surface, repeated for each column."""
    width = points.shape[1]
    spread = np.sqrt(points.var(0).sum() / (width - 1)) if len(points) > 1 else 0
    return np.full(width, spread if spread > np.finfo(np.float32).eps else 1.0)
