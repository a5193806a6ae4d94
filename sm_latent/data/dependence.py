"""Which rows of a table may depend on each other, and what that does to a sum over them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import scipy

from sm_latent._types import Lags
from sm_latent.errors import DataError, Finding

_KEPT_BLOCKS = 200  # A subset keeps this many clusters or windows, for errors good to 5%.
_RUNS = 10  # A subset of a series is this many runs, spread evenly over it.
_FEW_CLUSTERS, _FEW_WINDOWS = 10, 5  # Below these, Student's t no longer repairs the coverage.
_WATCHED_CELLS = 1 << 20  # The terms whose autocorrelations are taken at a time.
_FALSE_SEASON = 0.01  # The chance that one of all the later lags stands out by chance.
# A lag counts fully while the autocorrelation has stayed above two standard errors, and not at all
# once it has fallen to one. At a sharp cut, Monte Carlo noise in one lag would drop all later ones.
_FADE = 1, 2


@dataclass(frozen=True, eq=False)
class RowDependence:
    """Independent rows, rows in clusters, or a series whose rows are alike up to some `lags`.

    All three are blocks of rows whose sums are nearly uncorrelated: single rows, clusters, or each
    window of `lags` + 1 times. The windows give Newey and West's (1987) Bartlett weights.

    Per-row `terms` have the rows on their first axis, in the table's order. A sum of them counts
    each by its share, and a row with a frequency varies as so many independent rows do.
    """

    keys: np.ndarray | None = None  # Each row's cluster or, with `lags`, its time.
    lags: Lags = None
    # The column that held each of "clusters", "weights" and "frequencies", where one did.
    columns: Mapping[str, Hashable] = field(default_factory=dict)
    weights: np.ndarray | float = 1.0
    frequencies: np.ndarray | float = 1.0

    @property
    def weighted(self) -> bool:
        return bool(np.ndim(self.weights))

    @property
    def counted(self) -> bool:
        return bool(np.ndim(self.frequencies))

    def total(self, rows: int) -> int:
        """How many rows so many stand for."""
        return int(np.sum(self.frequencies)) if self.counted else rows

    def shares(self, rows: int) -> np.ndarray:
        """Each row's factor in a mean. Their own mean is 1."""
        masses = self.weights * self.frequencies
        return np.broadcast_to(masses / np.mean(masses), rows)

    def mean(self, terms: np.ndarray) -> np.ndarray:
        return np.average(terms, 0, self.shares(len(terms)))

    @property
    def independent(self) -> bool:
        return self.keys is None

    @property
    def clustered(self) -> bool:
        return self.keys is not None and self.lags is None

    def __str__(self) -> str:
        if self.clustered:
            named = f" of {self.columns['clusters']!r}" if "clusters" in self.columns else ""
            return f"in clusters{named}"
        if self.independent:
            return "independent"
        return f"in a time series, with {'automatic' if self.lags == 'auto' else self.lags} lags"

    def take(self, positions: np.ndarray) -> "RowDependence":
        arrays = {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        return replace(self, **{name: one[positions] for name, one in arrays.items()})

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
        order = self.pieces(len(terms), len(terms))
        parts = self.settled(terms).streamed_sums(order, iter([terms[order[0]] - self.mean(terms)]))
        return np.concatenate(list(parts))

    def pieces(self, rows: int, limit: int) -> list[np.ndarray]:
        """The positions of all rows, by cluster or by time, in pieces of at most `limit`."""
        order = np.arange(rows) if self.keys is None else np.argsort(self.keys, kind="stable")
        return np.array_split(order, -(-rows // limit))

    def streamed_sums(
        self, pieces: list[np.ndarray], terms: Iterator[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """`sums`, in parts, from the terms of each of the `pieces`, which are already centred.

        The lags must be settled. The sums of blocks that may go on in the next piece are held back.
        """
        rows, factors = self.total(count := sum(map(len, pieces))), self.shares(count)
        if self.counted and self.independent:
            factors = factors / np.sqrt(self.frequencies)
        if self.lags is None:  # Bessel's correction.
            factor = 1 + 1 / (min(self.degrees_of_freedom(rows), rows - 1) or np.nan)
        else:  # Each row is in so many windows.
            factor = 1 / self._width
        held = np.zeros(0)
        for piece, after, own in zip(pieces, [*pieces[1:], None], terms, strict=True):
            sums, shared = self._totals(piece, (own.T * factors[piece]).T) * np.sqrt(factor), 0
            if len(held):
                sums[: len(held)] += held
            if after is not None and self.keys is not None:
                last, first = int(self.keys[piece[-1]]), int(self.keys[after[0]])
                shared = first == last if self.clustered else max(self._width + last - first, 0)
            sums, held = np.split(sums, [len(sums) - shared])
            yield sums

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
                "`clusters` or `groups` puts all rows in one cluster, which leaves nothing to "
                "compare it with. For one long series, use `lags`."
            )
        if self.keys is not None and isinstance(self.lags, int) and self._width >= len(self.keys):
            raise DataError(f"{self.lags} `lags` span all of the {len(self.keys)} rows. Use fewer.")

    def findings(self) -> list[Finding]:
        """A reason to doubt any variance, if the blocks are too few."""
        if self.keys is None or self.lags == "auto":
            return []
        if self.clustered:
            codes = np.unique_inverse(self.keys).inverse_indices
            sizes = np.bincount(codes, self.shares(len(codes)))
            if (worth := sizes.sum() ** 2 / (sizes @ sizes)) >= _FEW_CLUSTERS:
                return []
            unequal = f", so unequal that they count as {worth:.1f}" * bool(
                worth < len(sizes) - 0.05
            )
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

    def resample(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """The positions of a bootstrap sample of rows, of whole clusters or of circular runs.

        The lags must be settled.
        """
        if self.keys is None:
            return rng.integers(rows, size=rows)
        if self.clustered:
            members = list(pd.Series(self.keys).groupby(self.keys).indices.values())
            return np.hstack([members[i] for i in rng.integers(len(members), size=len(members))])
        starts = rng.integers(rows, size=(-(-rows // self._width), 1))
        return (starts + np.arange(self._width)).ravel()[:rows] % rows

    @property
    def _width(self) -> int:
        assert isinstance(self.lags, int), 'Call `settled` first, as the lags may be "auto".'
        return self.lags + 1

    def _totals(self, piece: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """The sum of one piece's terms in each block: a row, a cluster or a window in time."""
        if self.keys is None:
            return terms
        keys = self.keys[piece]  # They are sorted.
        if self.clustered:
            return np.add.reduceat(terms, np.unique(keys, return_index=True)[1])
        width = self._width
        times = np.append(0, np.diff(keys).clip(max=width).cumsum())  # No window is empty.
        first = np.arange(1 - width, times[-1] + 1)  # The time at which each window starts.
        totals = np.insert(terms.cumsum(0), 0, 0, axis=0)
        return totals[times.searchsorted(first + width)] - totals[times.searchsorted(first)]


def _mean_lag(terms: np.ndarray) -> float:
    """The largest Σ|k|ρₖ / Σρₖ of a column, over the lags whose ρ stands out from chance.

    Those are the first ones, and any later ones that chance would not give among so many, as the
    multiples of a season.
    """
    rows = len(terms)
    series = np.nan_to_num(terms - terms.mean(0)).reshape(rows, -1)
    lengths = np.linalg.norm(series, axis=0)
    series = series / np.where(lengths > 0, lengths, 1)  # Sums of products are now correlations.
    step = max(_WATCHED_CELLS // rows, 1)
    return max(map(_longest, np.split(series, range(step, series.shape[1], step), axis=1)))


def _longest(series: np.ndarray) -> float:
    rows = len(series)
    rho, squares = (
        scipy.signal.fftconvolve(one, one[::-1], axes=0)[rows:] for one in (series, series**2)
    )
    first = np.interp(np.minimum.accumulate(rho) * np.sqrt(rows), _FADE, (0, 1))
    # Bartlett's error of ρ, from the products' own squares, so that two outliers make no season.
    errors = np.sqrt(squares.clip(1 / rows) * (1 + 2 * ((first * rho) ** 2).sum(0)))
    least = -scipy.special.ndtri(_FALSE_SEASON / series.size)
    rho *= np.maximum(first, (rho / errors - least).clip(0, 1))
    return float((2 * np.arange(1, rows) @ rho / (1 + 2 * rho.sum(0))).max(initial=0))
