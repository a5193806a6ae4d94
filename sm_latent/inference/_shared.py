"""The thresholds and small helpers that several checks have in common."""

from collections.abc import Sequence

import numpy as np

from sm_latent.data import Layout

FALSE_ALARMS = 1e-3  # The chance that a check reports healthy data, over all that it looks at.
WIDEST = 200  # The most columns or levels in work that grows as the square of their number.
ROWS_PER_TERM = 10  # A regression with more terms than this allows would mostly fit noise.
MOST_CELLS = 200_000  # A check before the fit thins a table to this, unless few rows are left.
INVOLVED = 0.01  # A message names the entries of a direction that have this share of it.
ROUNDING = 1e-9  # The share of a number that a long computation in float64 may lose.
LAST_DIGITS = 1e-13  # Likewise for a short one.
TINY = 1e-300  # Stands for zero in a divisor.
_LISTED = 8  # The most items that a message spells out.


def some(items: Sequence[str] | np.ndarray) -> str:
    """The first few items, as words."""
    more = len(items) - _LISTED
    return ", ".join(items[:_LISTED]) + f" and {more} more" * (more > 0)


def some_columns(layout: Layout, columns: Sequence[int] | np.ndarray) -> str:
    """The first few of the columns at these places, as words."""
    return some([layout.describe(column) for column in columns])


def covariate_names(layout: Layout) -> list[str]:
    """A name to show for each covariate, in the style of `layout.names`."""
    return [str(key) if layout.labels else f"x[{key}]" for key in layout.given.keys]


def standardised(rows: np.ndarray) -> np.ndarray:
    """Columns with mean 0 and variance 1, or all 0."""
    spread = rows.std(axis=0)
    return (rows - rows.mean(axis=0)) / np.where(spread > 0, spread, 1)


def thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """At most `most` of the rows, evenly spaced."""
    return rows[:: -(-len(rows) // most) or 1]
