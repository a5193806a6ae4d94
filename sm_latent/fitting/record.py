"""The record of how a fit was found."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_latent.data import Table
from sm_latent.errors import Finding
from sm_latent.objectives import Objective
from sm_latent.posterior import Engine
from sm_latent.solvers import Penalty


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

    def penalty_curvature(self) -> np.ndarray:
        """The Hessian in θ of the penalty's smooth part."""
        if self.stored_curvature is not None:
            return self.stored_curvature
        return self.penalty.hessian(self.theta)
