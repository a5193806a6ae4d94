"""The record of how a fit was found."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_latent._numbers import as_float
from sm_latent.data import Table
from sm_latent.errors import Finding
from sm_latent.fitting.penalty import Penalty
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
        if self.penalty.program is None:
            return np.zeros((len(self.theta),) * 2)
        return self.penalty._second.run(as_float(self.theta)).astype(float)
