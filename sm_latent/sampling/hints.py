"""Training rows that resemble a given one. A fitted model has its modes near them."""

from functools import cached_property
from typing import Any

import numpy as np

from sm_latent.data import Row
from sm_latent.data.units import mean_and_spread
from sm_latent.frontends import BoundModel

_HINTS, _CANDIDATES = 128, 2048


class Hints:
    def __init__(self, bound: BoundModel) -> None:
        self.bound = bound

    @cached_property
    def _candidates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows of x and c side by side, in a random order, and their means and deviations."""
        sample = self.bound.sample
        chosen = np.random.default_rng(0).permutation(len(sample))[:_CANDIDATES]
        rows = np.hstack([self.bound.typical_rows(chosen), sample.covariates(chosen)])
        return rows, *mean_and_spread(rows)

    def near(self, rows: Row, own: Any = None) -> np.ndarray:
        """The x of those nearest in the cells and covariates that each row has, and its `own`."""
        if not np.isnan(rows.x).any():
            return rows.x[:, None][:, :0]
        candidates, centre, spread = self._candidates
        mine, others = ((part - centre) / spread for part in (np.hstack(rows), candidates))
        distances = ~np.isnan(mine) @ others.T**2 - 2 * np.nan_to_num(mine) @ others.T
        count = min(_HINTS, len(candidates))
        nearest = np.argpartition(distances, [0, count - 1], axis=1)[:, np.arange(_HINTS) % count]
        hints = candidates[nearest, : rows.x.shape[1]]
        if own is not None:
            hints[:, -1] = np.where(np.isnan(own), hints[:, -1], own)
        return hints
