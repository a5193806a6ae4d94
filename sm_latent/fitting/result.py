"""`Fit`: a density, with the record of how it was found."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sm_latent.data import Table
from sm_latent.density import Density
from sm_latent.diagnostics.findings import Finding
from sm_latent.fitting.penalty import Penalty
from sm_latent.frontends import BoundModel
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


class Fit(Density):
    """The result of `fit`."""

    def __init__(self, bound: BoundModel, record: Record) -> None:
        self._set(bound, bound.space.params(record.theta), record.engine)
        self._record = record
        self.converged, self.history = record.converged, record.history
