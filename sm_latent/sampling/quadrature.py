"""The trapezoid rule in one or two dimensions, with a measure of its own error."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

TOLERANCE = 2e-3  # The largest error, in nats, at which a result is used.


class Grid(NamedTuple):
    """Nodes, with the log of each one's volume. `parts` marks coarser grids, and then the rim."""

    nodes: np.ndarray
    log_volumes: np.ndarray
    parts: np.ndarray

    @classmethod
    def of(cls, periodic: np.ndarray, points: int, reach: float, shift: Any = 0.5) -> "Grid":
        """Even nodes on each circle, and sinh-spaced ones out to ±`reach` on each line.

        `shift` is where a node lies within its cell, along each axis.
        """
        index = np.indices((points,) * len(periodic)).reshape(len(periodic), -1).T
        span = np.where(periodic, np.pi, np.arcsinh(reach))
        even = span * (2 * (index + shift) / points - 1)
        volumes = np.where(periodic, 1, np.cosh(even)) * 2 * span / points
        rim = (~periodic & ((index == 0) | (index == points - 1))).any(1)
        parts = np.vstack([(index % 2 == 0).T, index.sum(1) % 2 == 0, rim])
        return cls(np.where(periodic, even, np.sinh(even)), np.log(volumes).sum(1), parts)

    def integrate(self, log_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log integral along the last axis, and its error.

        The error is the most that dropping half of the nodes changes, plus the mass near the rim.
        """
        terms = log_values + self.log_volumes
        total = logsumexp(terms, -1)
        with np.errstate(invalid="ignore"):
            shares = np.exp(terms - np.expand_dims(total, -1)) @ self.parts.T
        return total, np.abs(2 * shares[..., :-1] - 1).max(-1) + 10 * shares[..., -1]
