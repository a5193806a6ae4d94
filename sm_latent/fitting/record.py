"""The record of how a fit was found."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_latent.data import Table
from sm_latent.errors import DataError, Finding
from sm_latent.estimating import Products
from sm_latent.frontends import BoundModel
from sm_latent.inference.solution import Solution
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine


@dataclass(frozen=True)
class Record:
    """What a search left behind."""

    theta: np.ndarray
    converged: bool
    findings: list[Finding]
    history: pd.DataFrame
    objective: Objective
    reason: str  # For that objective, as in "It was chosen because …".
    engine: Engine
    method: str
    seed: int
    rows: int
    empty_rows: int
    averaged: int  # Visits to a row whose noisy gradients went into θ; 0 if they were exact.
    at_edge: np.ndarray  # For each entry of θ.
    l1: np.ndarray  # The penalty's weight on each entry's kink.
    curvature: Products | None  # By the Hessian of its smooth part, if it has one.
    restarts: np.ndarray  # Each run's objective and log-likelihood.
    held_out: Table | None
    # A table that is more than its sample, and its digest. It may be the user's own array.
    whole: tuple[Table, str] | None = None

    @property
    def settled(self) -> bool:
        """Whether `converged` makes the weaker claim of a network."""
        return self.converged and any(one.name == "spare weights" for one in self.findings)

    def fitted_rows(self, bound: BoundModel) -> Table:
        """All that are at hand."""
        table, digest = self.whole or (bound.sample, None)
        if digest and table.digest() != digest:
            raise DataError(
                "The table has changed since it was fitted, and standard errors need its rows. "
                "Fit a copy, or call `summary()` before you change it."
            )
        return table

    def solution(self, bound: BoundModel, table: Table) -> Solution:
        return Solution(
            bound=bound,
            table=table,
            theta=self.theta,
            objective=self.objective,
            engine=self.engine,
            rows=self.rows,
            averaged=self.averaged,
            at_edge=self.at_edge,
            sparse=self.l1 > 0,
            penalty=self.curvature,
            seed=self.seed,
            converged=self.converged,
        )
