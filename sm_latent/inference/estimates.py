"""Quantities with their errors: intervals, covariances and Wald's test."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy
from scipy import sparse

from sm_latent.errors import Finding
from sm_latent.inference._shared import ROUNDING, TINY
from sm_latent.inference.quantities import Quantities
from sm_latent.inference.sandwich import Sandwich, lengths

FIXED = "fixed by its constraint"


@dataclass(frozen=True)
class WaldTest:
    """Wald's statistic for a hypothesis, with its degrees of freedom and its p-value.

    `note` gives any reason to doubt it. Where the test is not valid, `p_value` is NaN.
    """

    statistic: float
    df: int
    p_value: float
    note: str = ""


@dataclass(frozen=True)
class Estimates:
    """Entries in the order of `flatten`. One that is not `known` has its reason in `notes`.

    Errors belong to the `debiased` values if there are any. `slopes` are in the coordinates of
    `sandwich`, and `moves` are the shortest steps from `theta` that raise each entry by 1.
    """

    quantities: Quantities
    values: np.ndarray
    debiased: np.ndarray | None
    sandwich: Sandwich
    slopes: sparse.csr_array
    theta: np.ndarray
    moves: sparse.csr_array
    known: np.ndarray
    notes: np.ndarray
    findings: list[Finding]

    @property
    def df(self) -> float:
        """The degrees of freedom of Student's t, which are infinite for independent rows."""
        return self.sandwich.df

    @cached_property
    def errors(self) -> np.ndarray:
        return np.where(self.known, lengths(self.slopes, self.sandwich.root), np.nan)

    @cached_property
    def monte_carlo(self) -> np.ndarray:
        return np.where(self.known, lengths(self.slopes, self.sandwich.noise_root), np.nan)

    def covariance(self, entries: np.ndarray) -> np.ndarray:
        """Between the entries at these positions, without Monte Carlo noise."""
        root = self.slopes[entries] @ self.sandwich.root
        result = root @ root.T
        result[~self.known[entries]] = result[:, ~self.known[entries]] = np.nan
        return result

    def interval(self, level: float) -> np.ndarray:
        """The lower and the upper ends. They are taken in θ, so they respect every constraint."""
        reach = scipy.stats.t.ppf((1 + level) / 2, self.df) * np.hypot(
            self.errors, self.monte_carlo
        )
        ends = self.quantities.span(self.theta, self.moves, reach)
        return np.where(reach == 0, self.centre, ends)

    def test(self, rows: int) -> WaldTest:
        """`wald` for all entries, with the checks that a hypothesis of the user's own needs."""
        found = self.wald(np.arange(len(self.values)))
        if found.note:
            return found
        if not self.quantities.changes_sign(self.theta, self.moves)[self.notes != FIXED].all():
            note = (
                "a quantity in it cannot change sign, so zero is on the edge of the parameter "
                "space or beyond it. Fit the smaller model too, and `compare` them"
            )
            return replace(found, p_value=np.nan, note=note)
        # An estimated covariance raises the statistic's mean by about df² / rows. Its standard
        # deviation grows as √df, so their ratio is what counts.
        if np.isinf(self.df) and found.df**1.5 > rows / 3:
            note = f"{rows:,} rows are few for {found.df} constraints, so it rejects too often"
            return replace(found, note=note)
        return found

    def wald(self, entries: np.ndarray) -> WaldTest:
        """The test that all the entries at these positions are zero.

        Constraints that repeat others count once. Dependent rows get Hotelling's F for χ².
        """
        if unknown := set(self.notes[entries[~self.known[entries]]]):
            note = f"a quantity in it has no standard error ({', '.join(sorted(unknown))})"
            return WaldTest(np.nan, len(entries), np.nan, note)
        fixed = self.notes[entries] == FIXED
        if fixed.all() or not np.allclose(self.centre[entries[fixed]], 0):
            return WaldTest(np.nan, 0, np.nan, "a quantity in it is fixed, whatever the data")
        entries = entries[~fixed]
        roots = [one for one in (self.sandwich.root, self.sandwich.noise_root) if one.size]
        root = np.hstack([self.slopes[entries] @ one for one in roots])
        scale = np.linalg.norm(root, axis=1).clip(TINY**0.5)
        axes, z = self._distinct(entries, scale), self.centre[entries] / scale
        count = axes.shape[1]
        turns, spreads, _ = np.linalg.svd(axes.T / scale @ root, full_matrices=False)
        if count > self.df or (spreads > ROUNDING).sum() < count:
            note = f"the rows or clusters are too few for {count} constraints at once"
            return WaldTest(np.nan, count, np.nan, note)
        statistic = float(((z @ axes @ turns / spreads) ** 2).sum())
        if np.linalg.norm(z - axes @ (z @ axes)) ** 2 > max(statistic, 1):
            return WaldTest(np.nan, count, np.nan, "its constraints contradict each other")
        if np.isinf(self.df):
            return WaldTest(statistic, count, float(scipy.stats.chi2.sf(statistic, count)))
        left = self.df - count + 1
        chance = scipy.stats.f.sf(statistic * left / (self.df * count), count, left)
        return WaldTest(statistic, count, float(chance))

    @property
    def centre(self) -> np.ndarray:
        """The values that the errors belong to."""
        return self.values if self.debiased is None else self.debiased

    def _distinct(self, entries: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Orthonormal combinations of the scaled entries, without those that θ cannot change."""
        if len(entries) == 1:
            return np.ones((1, 1))
        slopes = self.slopes[entries] * self._deviations
        gram = (slopes @ slopes.T).toarray()
        sizes = np.sqrt(np.diag(gram).clip(TINY))
        shares, axes = np.linalg.eigh(gram / sizes / sizes[:, None])
        return np.linalg.qr(axes[:, shares > ROUNDING] * (sizes / scale)[:, None])[0]

    @cached_property
    def _deviations(self) -> np.ndarray:
        return np.sqrt(self.sandwich.variances)
