"""Distances between the histograms of two samples, in all columns or in their projections."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sm_latent.errors import ModelError, require_count

MAX_CELLS = 1 << 24
MAX_PAIRS = 5000  # Past this many, a fixed random subset of the pairs of columns is used.
JOINT_LIMIT = 3


class Distance(NamedTuple):
    """The largest distance of one kind, and the columns in which it was found."""

    value: float
    columns: tuple[int, ...]


class Bootstrap(NamedTuple):
    """For each resample: `l1`, and both kinds of distance once the observed gaps are taken off."""

    l1: np.ndarray
    chance: np.ndarray


class _Cells(NamedTuple):
    """The cell of each row of two samples, among `size`. A row with a hole is one past the last."""

    a: np.ndarray
    b: np.ndarray
    size: int

    def gaps(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The difference of the two histograms, or NaN if one is empty."""

        def shares(cells: np.ndarray) -> np.ndarray:
            own = None if weights is None else np.tile(weights, len(cells) // len(weights))
            counts = np.bincount(cells, own, self.size)[: self.size]
            return counts / (counts.sum() or np.nan)

        return shares(self.a) - shares(self.b)


def distances(
    a: np.ndarray, b: np.ndarray, bins: Any = None, given: int = 0
) -> dict[str, Distance]:
    """The `"l1"` and `"sup"` distances between flat rows. Each projection skips its own holes.

    The last `given` columns are covariates, which are looked at only beside another column.
    """
    worst = dict.fromkeys(("l1", "sup"), Distance(-np.inf, ()))
    for columns, cells in _cells(a, b, bins, given):
        for kind, value in zip(worst, _sizes(cells.gaps()), strict=True):
            if value >= 0:
                worst[kind] = max(worst[kind], Distance(value, columns))
    return worst


def bootstrap(a: np.ndarray, b: np.ndarray, given: int, counts: np.ndarray) -> Bootstrap:
    """`a` holds whole copies of the table `b`. A line of `counts` has a weight for each row."""
    worst = np.full((len(counts), 4), np.nan)
    for _, cells in _cells(a, b, None, given):
        found = cells.gaps()
        drawn = map(cells.gaps, counts)
        worst = np.fmax(worst, [(*_sizes(gaps), *_sizes(gaps - found)) for gaps in drawn])
    return Bootstrap(worst[:, 0], worst[:, 2:])


def _sizes(gaps: np.ndarray) -> tuple[float, float]:
    return float(np.minimum(np.abs(gaps).sum() / 2, 1)), float(np.abs(gaps).max())


def _cells(
    a: np.ndarray, b: np.ndarray, bins: Any, given: int
) -> Iterator[tuple[tuple[int, ...], _Cells]]:
    """Each projection's columns and cells."""
    width, incomplete = a.shape[1], bool(np.isnan(a).any() or np.isnan(b).any())
    settings = _per_column(bins, width)
    for group in _projections(width, given, incomplete):
        default = _default_count(len(a), len(b), len(group[0]))
        rules: list[Any] = [default if one is None else one for one in settings]
        counts = [len(rule) + 1 if np.ndim(rule) else int(rule) for rule in rules]
        if (most := math.prod(sorted(counts)[-len(group[0]) :])) > MAX_CELLS:
            raise ModelError(
                f"The histogram would have {most:,} cells, and the limit is {MAX_CELLS:,}. Use "
                "fewer `bins`."
            )
        places = [_bin(a[:, i], b[:, i], rule) for i, rule in enumerate(rules)]
        for columns in group:
            cells, size = places[columns[0]], math.prod(counts[i] for i in columns)
            for i in columns[1:]:
                cells = cells * counts[i] + places[i]
            if incomplete:
                cells = np.where(np.min([places[i] for i in columns], 0) < 0, size, cells)
            yield columns, _Cells(cells[: len(a)], cells[len(a) :], size)


def _projections(width: int, given: int, incomplete: bool) -> list[list[tuple[int, ...]]]:
    """The sets of columns to compare, grouped by their number."""
    if width == 1 or (width <= JOINT_LIMIT and not incomplete):
        return [[tuple(range(width))]]
    pairs = np.column_stack(np.triu_indices(width, 1))
    pairs = pairs[pairs[:, 0] < width - given]
    if len(pairs) > MAX_PAIRS:
        pairs = np.random.default_rng(0).choice(pairs, MAX_PAIRS, replace=False)
    return [list(itertools.combinations(range(width - given), 1)), list(map(tuple, pairs.tolist()))]


def _default_count(first: int, second: int, dimension: int) -> int:
    """An even number of bins near n^(1/(d + 2)), the rate at which bias and noise balance."""
    rows = 2 / (1 / first + 1 / second)
    return 2 * max(round(rows ** (1 / (dimension + 2)) / 2), 1)


def _per_column(bins: Any, width: int) -> list[Any]:
    """For each column None, a number of bins, or their edges."""
    if not isinstance(bins, Sequence | np.ndarray) or isinstance(bins, str) or np.isscalar(bins):
        bins = [bins] * width
    elif width == 1 and len(bins) > 1:
        bins = [bins]
    if len(bins) != width:
        raise ModelError(f"`bins` has {len(bins)} entries for {width} columns.")
    for one in bins:
        if np.ndim(one) == 0 and one is not None:
            require_count("bins", one, 2)
        elif one is not None and not (np.ndim(one) == 1 and len(one) and (np.diff(one) > 0).all()):
            raise ModelError(f"The edges in `bins` must increase, and {one!r} do not.")
    return list(bins)


def _bin(a: np.ndarray, b: np.ndarray, rule: Any) -> np.ndarray:
    """The bin of each value of `a` and then of `b`, or -1 for NaN.

    Given a count, the bins hold equal shares of the two samples, which weigh the same. So heavy
    tails and units do not matter, and tied values always share a bin.
    """
    values = np.concatenate([a, b])
    present = ~np.isnan(values)
    places = np.full(len(values), -1)
    if np.ndim(rule):
        places[present] = np.searchsorted(rule, values[present], side="right")
    elif present.any():
        side = (np.arange(len(values)) >= len(a))[present].astype(int)
        distinct = np.unique(values[present], return_inverse=True)[1]
        mass = np.bincount(distinct, 1 / np.bincount(side)[side])
        middles = (np.cumsum(mass) - mass / 2) / mass.sum()
        places[present] = np.floor(rule * middles + 1e-9).clip(max=rule - 1)[distinct]
    return places
