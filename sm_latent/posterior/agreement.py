"""Whether a row's chains agree. Fits, scores, posteriors and the diagnosis all use this rule."""

from typing import Any, NamedTuple

import numpy as np

from sm_latent._numbers import Numbers

R_HAT = 1.2  # Above this, chains disagree (Brooks and Gelman 1998).
TOLERATED = 0.02  # The share of rows that may disagree, or of transitions that may diverge.


class Agreement(NamedTuple):
    """Running moments of each chain, for values with the axes (rows, chains, draws, entries)."""

    draws: int = 0
    origin: Any = 0.0
    sums: Any = 0.0

    def add(self, values: Numbers) -> "Agreement":
        """The sums are taken about each row's first value, which keeps their digits."""
        values = np.asarray(values, float)
        origin = self.origin if self.draws else values[:, :1, :1]
        with np.errstate(all="ignore"):
            centred = values - origin
            sums = self.sums + np.stack([centred.sum(2), (centred**2).sum(2)])
        return Agreement(self.draws + values.shape[2], origin, sums)

    @property
    def mean(self) -> np.ndarray:
        return self.origin[:, 0, 0] + self.sums[0].mean(1) / self.draws

    @property
    def error(self) -> np.ndarray:
        """The standard error of `mean`, from the spread between chains."""
        return self.sums[0].std(1, ddof=1) / self.draws / np.sqrt(self.sums.shape[2])

    @property
    def within(self) -> np.ndarray:
        """The variance within a chain."""
        first, second = self.sums / self.draws
        return np.maximum(second - first**2, 0).mean(1) * self.draws / max(self.draws - 1, 1)

    @property
    def r_hat(self) -> np.ndarray:
        """The worst R-hat of each row."""
        return _r_hat(self._between, self.within).max(1)

    @property
    @np.errstate(all="ignore")
    def pooled_r_hat(self) -> float:
        """The worst entry's R-hat over all rows together, for which a few draws are enough."""
        if self.draws < 2:
            return np.nan
        total = np.abs(self._between) + 2 * self.within  # No row outweighs the others.
        parts = (np.nan_to_num(part / total).mean(0) for part in (self._between, self.within))
        return _r_hat(*parts).max()

    @property
    def _between(self) -> np.ndarray:
        """The variance between the chains' means, net of its noise."""
        return self.error**2 * self.sums.shape[2] - self.within / self.draws


def _r_hat(between: np.ndarray, within: np.ndarray) -> np.ndarray:
    return np.sqrt(1 + between.clip(0) / within.clip(1e-30))


def disagree(r_hat: np.ndarray) -> np.ndarray:
    """An R-hat that is not a number counts as too large."""
    return ~(r_hat <= R_HAT)
