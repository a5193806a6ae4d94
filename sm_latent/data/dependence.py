"""Which rows of a table may depend on each other, and what that does to a sum over them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy
from scipy import sparse

from sm_latent.errors import DataError, Finding

_KEPT_BLOCKS = 200  # A subset keeps this many clusters or windows, for errors good to 5%.
_RUNS = 10  # A subset of a series is this many runs, spread evenly over it.
_FEW_CLUSTERS, _FEW_WINDOWS = 10, 5  # Below these, Student's t no longer repairs the coverage.
_WATCHED_TERMS = 64  # The most persistent columns of terms, which choose the lags.
# A lag counts fully while the autocorrelation has stayed above two standard errors, and not at all
# once it has fallen to one. At a sharp cut, Monte Carlo noise in one lag would drop all later ones.
_FADE = 1, 2


@dataclass(frozen=True, eq=False)
class RowDependence:
    """Independent rows, rows in clusters, or a series whose rows are alike up to some `lags`.

    All three are blocks of rows whose sums are nearly uncorrelated: single rows, clusters, or each
    window of `lags` + 1 times. The windows give Newey and West's (1987) Bartlett weights.

    Per-row `terms` have the rows on their first axis, in the table's order.
    """

    keys: np.ndarray | None = None  # Each row's cluster or, with `lags`, its time.
    lags: int | Literal["auto"] | None = None
    column: Hashable | None = None  # The one that held the clusters' labels.

    @property
    def independent(self) -> bool:
        return self.keys is None

    @property
    def clustered(self) -> bool:
        return self.keys is not None and self.lags is None

    def __str__(self) -> str:
        if self.clustered:
            named = "" if self.column is None else f" of {self.column!r}"
            return f"in clusters{named}"
        if self.independent:
            return "independent"
        return f"in a time series, with {'automatic' if self.lags == 'auto' else self.lags} lags"

    def take(self, positions: np.ndarray) -> "RowDependence":
        return self if self.keys is None else replace(self, keys=self.keys[positions])

    def joined(self, parts: Sequence[np.ndarray]) -> "RowDependence":
        """For tables with these keys, one after another."""
        if self.lags is not None:
            starts = np.cumsum([0, *(np.ptp(part) + 1 for part in parts)])
            parts = [part - part.min() + start for part, start in zip(parts, starts, strict=False)]
        return replace(self, keys=np.concatenate(parts))

    def settled(self, terms: np.ndarray) -> "RowDependence":
        """With "auto" replaced by the number of lags that suits the most persistent of `terms`.

        It is the rule of Lazarus, Lewis, Stock and Watson (2018), which is made for tests, with
        the terms' own mean lag in place of that of their autoregression.
        """
        if self.lags != "auto":
            return self
        rows = len(terms)
        lags = max(0.78 * np.sqrt(rows * _mean_lag(terms)), 4 * (rows / 100) ** (2 / 9))
        return replace(self, lags=int(min(lags, max(rows // _FEW_WINDOWS - 1, 0))))

    def sums(self, terms: np.ndarray) -> np.ndarray:
        """Each block's sum S of the centred `terms`, scaled so that ΣSSᵀ estimates Var Σ terms."""
        centred = (terms - terms.mean(0)).reshape(len(terms), -1)
        if self.lags is not None:
            order, starts, ends, width = self.settled(terms)._windows()
            totals = np.vstack([0 * centred[:1], np.cumsum(centred[order], 0)])
            sums = (totals[ends] - totals[starts]) / np.sqrt(width)
        else:
            sums = centred if self.keys is None else self._members() @ centred
            sums *= np.sqrt(len(sums) / (len(sums) - 1)) if len(sums) > 1 else np.nan
        return sums.reshape(len(sums), *terms.shape[1:])

    def variance(self, terms: np.ndarray) -> np.ndarray:
        """The variance of the sum of `terms` over the rows, for each of their columns."""
        return (self.sums(terms) ** 2).sum(0)

    def degrees_of_freedom(self, rows: int) -> float:
        """Those of Student's t for a sum over its standard error. The lags must be settled.

        For a series, t is within 1% of Kiefer and Vogelsang's (2005) limit down to five windows.
        """
        if self.keys is None:
            return np.inf
        return len(np.unique(self.keys)) - 1 if self.clustered else rows / self._width

    def require_two_blocks(self) -> None:
        """Refuse rows that are all one block, whose centred sum is always zero."""
        if self.clustered and self.degrees_of_freedom(0) < 1:
            raise DataError(
                "`clusters` puts all rows in one cluster, which leaves nothing to compare it "
                "with. For one long series, use `lags`."
            )
        if self.keys is not None and isinstance(self.lags, int) and self._width >= len(self.keys):
            raise DataError(f"{self.lags} `lags` span all of the {len(self.keys)} rows. Use fewer.")

    def findings(self) -> list[Finding]:
        """A reason to doubt any variance, if the blocks are too few."""
        if self.keys is None or self.lags == "auto":
            return []
        if self.clustered:
            sizes = np.unique(self.keys, return_counts=True)[1].astype(float)
            if (worth := sizes.sum() ** 2 / (sizes @ sizes)) >= _FEW_CLUSTERS:
                return []
            unequal = f", so unequal that they count as {worth:.1f}"
            unequal = unequal if worth < len(sizes) - 0.5 else ""
            message = (
                f"There are only {len(sizes)} clusters{unequal}. With fewer than {_FEW_CLUSTERS}, "
                "standard errors are rough and tend to be too small. Collect more clusters, or "
                "use smaller ones if those are independent."
            )
            return [Finding("few clusters", message)]
        if len(self.keys) >= _FEW_WINDOWS * self._width:
            return []
        message = (
            f"{self.lags} lags are too many for {len(self.keys)} rows, so standard errors are "
            f'rough. Use under 1/{_FEW_WINDOWS} as many lags as rows, or lags="auto".'
        )
        return [Finding("many lags", message)]

    def subset(self, rows: int, limit: int) -> np.ndarray:
        """The rising positions of about `limit` of all `rows`, in whole clusters or unbroken runs.

        There are more if so few would hold too few blocks. The choice is always the same.
        """
        rng = np.random.default_rng(0)
        if isinstance(self.lags, int):
            limit = max(limit, _KEPT_BLOCKS * self._width)
        if rows <= limit:
            return np.arange(rows)
        if self.keys is None:
            return np.sort(rng.choice(rows, limit, False))
        if self.lags is not None:
            starts = np.linspace(0, rows - (length := max(limit // _RUNS, 1)), _RUNS).astype(int)
            return np.unique(starts[:, None] + np.arange(length))
        _, codes, sizes = np.unique(self.keys, return_inverse=True, return_counts=True)
        order = rng.permutation(len(sizes))
        count = max(int(np.searchsorted(np.cumsum(sizes[order]), limit, "right")), _KEPT_BLOCKS)
        return np.flatnonzero(np.isin(codes, order[:count]))

    def multipliers(self, rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
        """`rows` × `count` weights of mean 0 and variance 1, for a wild bootstrap.

        Each block has a random sign, as in Shao (2010). The lags must be settled.
        """

        def signs(blocks: int) -> np.ndarray:
            return 2 * rng.integers(2, size=(blocks, count), dtype=np.int8).astype(np.float32) - 1

        if self.keys is None:
            return signs(rows)
        if self.clustered:
            labels, codes = np.unique(self.keys, return_inverse=True)
            return signs(len(labels))[codes]
        order, starts, ends, width = self._windows()
        totals = np.cumsum(np.vstack([np.zeros(count, np.float32), signs(len(starts))]), 0)
        first, last = (np.searchsorted(one, np.argsort(order), "right") for one in (ends, starts))
        return (totals[last] - totals[first]) / np.float32(np.sqrt(width))

    def resample(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """The positions of a bootstrap sample of rows, of whole clusters or of circular runs.

        The lags must be settled.
        """
        if self.keys is None:
            return rng.integers(rows, size=rows)
        if self.clustered:
            members = self._members()
            return members[rng.integers(members.shape[0], size=members.shape[0])].indices
        starts = rng.integers(rows, size=(-(-rows // self._width), 1))
        return (starts + np.arange(self._width)).ravel()[:rows] % rows

    @property
    def _width(self) -> int:
        assert isinstance(self.lags, int), 'Call `settled` first, as the lags may be "auto".'
        return self.lags + 1

    def _members(self) -> sparse.csr_array:
        """Clusters × rows, with a 1 where the row is in the cluster."""
        codes = np.unique(np.asarray(self.keys), return_inverse=True)[1]
        return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))

    def _windows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """The rows' order in time, where each window starts and ends in it, and their width."""
        order, width = np.argsort(np.asarray(self.keys), kind="stable"), self._width
        gaps = np.diff(np.asarray(self.keys)[order])
        times = np.append(0, np.cumsum(np.minimum(gaps, width)))  # No window is empty.
        first = np.arange(1 - width, times[-1] + 1)
        return order, np.searchsorted(times, first), np.searchsorted(times, first + width), width


def serial_correlation(terms: np.ndarray) -> np.ndarray:
    """For each column of `terms`, the correlation of a row with the next, or 0 if it has none."""
    centred = (terms - terms.mean(0)).reshape(len(terms), -1)
    products, squares = (np.einsum("ij,ij->j", centred[k:], centred[: -k or None]) for k in (1, 0))
    return np.divide(products, squares, out=np.zeros_like(squares), where=squares > 0)


def _mean_lag(terms: np.ndarray) -> float:
    """The largest Σ|k|ρₖ / Σρₖ of a column, over the first lags whose ρ stands out from chance."""
    rows, watched = len(terms), np.argsort(-serial_correlation(terms))[:_WATCHED_TERMS]
    series = terms.reshape(rows, -1)[:, watched]
    series = np.nan_to_num(series - series.mean(0))
    products = scipy.signal.fftconvolve(series, series[::-1], axes=0)[rows - 1 :]
    rho = products[1:] / np.where(products[0] > 0, products[0], np.inf)
    rho *= np.interp(np.minimum.accumulate(rho) * np.sqrt(rows), _FADE, (0, 1))
    return float((2 * np.arange(1, rows) @ rho / (1 + 2 * rho.sum(0))).max(initial=0))
