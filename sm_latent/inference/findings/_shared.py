"""What several checks need."""

import numpy as np

WIDEST = 200  # Checks that look at pairs of columns take this many.


def some(items: list[str]) -> str:
    """The first few items, as words."""
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def standardised(rows: np.ndarray) -> np.ndarray:
    """Columns with mean 0 and variance 1, or all 0."""
    spread = rows.std(axis=0)
    return (rows - rows.mean(axis=0)) / np.where(spread > 0, spread, 1)


def thinned(count: int, most: int) -> slice:
    """At most `most` of `count` rows, evenly spaced."""
    return slice(None, None, max(-(-count // most), 1))
