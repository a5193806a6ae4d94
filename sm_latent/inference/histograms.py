"""Distances between the histograms of two samples, in all columns or in their projections."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sm_latent.errors import ModelError, require_count
from sm_latent.inference._shared import ROUNDING

Bins = ArrayLike | Sequence[ArrayLike | None] | None
KINDS = "l1", "sup"

_MOST_CELLS = 2**24  # Their counts take 128 MiB.
_MOST_PAIRS = 5000  # Past this many, a fixed random subset of the pairs of columns is used.
_MOST_JOINT = 3  # With more columns, nearly all cells of the whole histogram would be empty.


class Projection(NamedTuple):
    """For two samples, the cell of each row in a histogram of some `columns`.

    Cells are numbered from 1 to `size`. A row with a hole in those columns has the number 0.
    """

    columns: list[int]
    size: int
    samples: list[np.ndarray]

    def gaps(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The difference of the two histograms, or NaN if one is empty.

        `weights` has one for each row of a table, of which both samples hold whole copies.
        """

        def shares(cells: np.ndarray) -> np.ndarray:
            own = None if weights is None else np.resize(weights, len(cells))
            counts = np.bincount(cells, own, self.size + 1)[1:]
            return counts / (counts.sum() or np.nan)

        return np.subtract(*map(shares, self.samples))


def distances(gaps: np.ndarray) -> tuple[float, float]:
    """Those of both `KINDS`, from the difference of two histograms."""
    return np.minimum(np.abs(gaps).sum() / 2, 1), np.abs(gaps).max()


def largest_distances(found: Iterator[Projection]) -> np.ndarray:
    """Of both `KINDS`, over the projections in which neither sample is empty."""
    return np.fmax.reduce([distances(one.gaps()) for one in found])


def projections(
    a: np.ndarray, b: np.ndarray, given: int = 0, bins: Bins = None
) -> Iterator[Projection]:
    """Of two samples of flat rows: a few complete columns together, or else each and each pair.

    The last `given` columns are covariates, which are looked at only beside another column.
    """
    both, width = np.vstack([a, b]), a.shape[1]
    groups = [[list(range(width))]]
    if width > (1 if np.isnan(both).any() else _MOST_JOINT):
        pairs = np.argwhere(~np.tri(width - given, width, dtype=bool))
        pairs = np.random.default_rng(0).permutation(pairs)[:_MOST_PAIRS]
        groups = [[[column] for column in range(width - given)], pairs.tolist()]
    for group in groups:
        # An even number of bins near n^(1/(d + 2)), the rate at which bias and noise balance.
        rows, dimension = 2 / (1 / len(a) + 1 / len(b)), len(group[0])
        default = 2 * max(round(rows ** (1 / (dimension + 2)) / 2), 1)
        rules = _per_column(bins, width, default)
        counts = [len(rule) + 1 if rule.ndim else int(rule) for rule in rules]
        places = [_bin(values, len(a), rule) for values, rule in zip(both.T, rules, strict=True)]
        for columns in group:
            if (size := math.prod(counts[i] for i in columns)) > _MOST_CELLS:
                raise ModelError(
                    f"The histogram would have {size:,} cells, and the limit is {_MOST_CELLS:,}. "
                    "Use fewer `bins`."
                )
            cells = np.zeros(len(both))
            for i in columns:
                cells = cells * counts[i] + places[i]
            yield Projection(columns, size, np.split(np.fmax(cells + 1, 0).astype(int), [len(a)]))


def _per_column(bins: Bins, width: int, default: int) -> list[np.ndarray]:
    """For each column a number of bins, or their edges."""
    given: list = list(bins) if np.iterable(bins) and not isinstance(bins, str) else [bins] * width
    if width == 1 and len(given) > 1:  # The edges of the only column.
        given = [given]
    if len(given) != width:
        raise ModelError(f"`bins` has {len(given)} entries for {width} columns.")
    rules = [np.asarray(default if one is None else one) for one in given]
    for rule in rules:
        if not rule.ndim:
            require_count("bins", rule.item(), 2)
        elif not (rule.ndim == 1 and len(rule) and (np.diff(rule) > 0).all()):
            raise ModelError(f"The edges in `bins` must increase, and {rule.tolist()} do not.")
    return rules


def _bin(values: np.ndarray, first: int, rule: np.ndarray) -> np.ndarray:
    """The bin of each value, or NaN for a hole. So many are of the `first` sample.

    Given a count, the bins hold equal shares of the two samples, which weigh the same. So heavy
    tails and units do not matter, and tied values always share a bin.
    """
    places, present = values.copy(), np.flatnonzero(~np.isnan(values))
    if rule.ndim:
        places[present] = np.digitize(values[present], rule)
    else:
        sample = 1 * (present >= first)
        distinct = np.unique_inverse(values[present]).inverse_indices
        mass = np.bincount(distinct, 1 / np.bincount(sample)[sample])
        middles = (mass.cumsum() - mass / 2) / mass.sum()
        places[present] = np.floor(rule * middles + ROUNDING)[distinct]
    return places
