"""Which rows of a table share latents, and how their groups are sorted by size."""

from typing import NamedTuple

import numpy as np
import pandas as pd

# Groups of one width share compiled code, which costs about as much as fitting so many rows.
_SPARE_ROWS = 4096


class Groups(NamedTuple):
    """They are numbered in the order of their first rows."""

    of_row: np.ndarray
    codes: np.ndarray  # What the model knows each by.
    sizes: np.ndarray
    first: np.ndarray  # The position of each one's first row.

    @classmethod
    def of(cls, codes: np.ndarray) -> "Groups":
        of_row, distinct = pd.factorize(codes.astype(int))
        found = np.unique_all(of_row)
        return cls(of_row, distinct, found.counts, found.indices)

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        """The positions of the rows of these groups, one group after another."""
        ranks = np.full(len(self.sizes), -1)
        ranks[chosen] = np.arange(len(chosen))
        return np.argsort(ranks[self.of_row], kind="stable")[(ranks[self.of_row] < 0).sum() :]

    def members(self, chosen: np.ndarray, width: int) -> np.ndarray:
        """The same with a line for each group, which is padded to this `width` with -1."""
        found = np.full((len(chosen), width), -1)
        found[np.arange(width) < self.sizes[chosen, None]] = self.rows(chosen)
        return found


def widths_for(sizes: np.ndarray) -> list[int]:
    """A few rising widths. Each group takes the least that holds it, and the padding of a width is
    never more than its rows and `_SPARE_ROWS`."""
    sizes, widths = np.sort(sizes)[::-1], list[int]()
    while len(sizes):
        widths.insert(0, int(sizes[0]))
        wasteful = (sizes[0] - 2 * sizes).cumsum() > _SPARE_ROWS
        sizes = sizes[sizes <= sizes[wasteful].max(initial=0)]
    return widths
