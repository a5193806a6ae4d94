"""The record of how a fit was found."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_latent.data import Table
from sm_latent.errors import DataError, Finding, ModelError
from sm_latent.frontends import BoundModel
from sm_latent.inference.solution import Solution
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.solvers import Penalty

_STORED_CURVATURE = 500  # The most parameters for which a file holds the penalty's Hessian.


@dataclass(frozen=True)
class Record:
    """What a search left behind."""

    theta: np.ndarray
    converged: bool
    findings: list[Finding]
    history: pd.DataFrame
    objective: Objective
    engine: Engine
    method: str
    seed: int
    rows: int
    empty_rows: int
    averaged: int  # Visits to a row whose noisy gradients went into θ; 0 if they were exact.
    at_edge: np.ndarray  # For each entry of θ.
    penalty: Penalty
    restarts: np.ndarray  # Each run's objective and log-likelihood.
    held_out: Table | None
    # A penalty is code, so a loaded fit has only its Hessian: NaN where even that is unknown.
    stored_curvature: np.ndarray | None = None
    # A table that is longer than its sample, and its digest. It may be the user's own array.
    whole: tuple[Table, str] | None = None

    @property
    def settled(self) -> bool:
        """Whether `converged` makes the weaker claim of a network."""
        return self.converged and any(one.name == "spare weights" for one in self.findings)

    def solution(self, bound: BoundModel) -> Solution:
        table, digest = self.whole or (bound.sample, None)
        if digest and table.digest() != digest:
            raise DataError(
                "The table has changed since it was fitted, and standard errors need its rows. "
                "Fit a copy, or call `summary()` before you change it."
            )
        smooth = self.stored_curvature is not None or self._has_smooth_penalty
        return Solution(
            bound=bound,
            table=table,
            theta=self.theta,
            objective=self.objective,
            engine=self.engine,
            rows=self.rows,
            averaged=self.averaged,
            at_edge=self.at_edge,
            sparse=self.penalty.sparse,
            penalty=self._penalty_products if smooth else None,
            seed=self.seed,
            converged=self.converged,
        )

    def curvature_to_store(self) -> np.ndarray | None:
        """The Hessian in θ of the penalty's smooth part, if it has one."""
        if not self._has_smooth_penalty:
            return self.stored_curvature
        if len(self.theta) > _STORED_CURVATURE:
            return np.full((1, 1), np.nan)
        return self.penalty.hessian(self.theta)

    @property
    def _has_smooth_penalty(self) -> bool:
        if self.penalty.program is None:
            return False
        nearby = self.theta + np.random.default_rng(0).normal(0, 0.1, len(self.theta))
        slopes = self.penalty.smooth(nearby)[1]
        return not (np.abs(slopes) <= 1e-5 * self.penalty.weights).all()

    def _penalty_products(self, vector: np.ndarray) -> np.ndarray:
        if self.stored_curvature is None:
            return self.penalty.times(self.theta, vector)
        if np.isnan(self.stored_curvature).any():
            raise ModelError(
                "Standard errors need this fit's penalty, which is code and was not saved. "
                "Fit again with `init=fit.params`, and call `summary()` before `save`."
            )
        return self.stored_curvature @ vector
