"""What every way to the normaliser provides."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sm_latent.data import Row

IMPROPER = "the density has no finite normaliser there"


class Pool(NamedTuple):
    """Rows drawn from the model at `theta`, with the axes (runs, copies, covariate rows, …)."""

    theta: np.ndarray
    x: np.ndarray
    log_density: np.ndarray
    information: np.ndarray  # The covariance of g among them.

    @classmethod
    def empty(cls) -> "Pool":
        return cls(*np.zeros((4, 0)))


class Slopes(NamedTuple):
    """∂θ log Z for each row or, without covariates, once for all. NaN comes with an `obstacle`."""

    slopes: np.ndarray
    log_z: Any = None  # Likewise, if it is known exactly.
    noise: Any = 0.0  # The Monte Carlo covariance of the mean of `slopes`.
    pool: Pool = Pool.empty()
    obstacle: str = ""
    # If they are known: each row's first column in the model's deviations from the model's mean,
    # and the slopes of that mean in the same unit.
    residuals: Any = None
    rates: Any = None

    @classmethod
    def blocked(cls, theta: np.ndarray, obstacle: str) -> "Slopes":
        return cls(np.full((1, len(theta)), np.nan), obstacle=obstacle)


class Normaliser(ABC):
    name: str  # As in "the normaliser comes from …".
    exact = True

    @abstractmethod
    def slopes(
        self, theta: np.ndarray, rows: Row, visits: int, pool: Pool, key: np.ndarray
    ) -> Slopes:
        """At the covariates of `rows`, with a variance that falls as 1 / `visits`.

        `pool` is that of an earlier call, which may save new draws.
        """

    @abstractmethod
    def hessians(
        self, theta: np.ndarray, rows: Row, basis: np.ndarray, key: np.ndarray, sampled: Any
    ) -> list[np.ndarray]:
        """Two independent estimates of the mean ∂²θ log Z, between the columns of `basis`.

        There is only one if nothing is sampled.
        `sampled` is None if the rows' own gradients are exact, and otherwise their mean g.
        """
