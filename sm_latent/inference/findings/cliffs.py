"""A test of whether a density ends at a cliff, or fades away.

The i-th spacing of the lowest values is about exponential, with a mean in proportion to i^(γ - 1)
(Rényi 1953). A cliff has γ = 1, an exponential tail has γ = 0, and a normal tail about 0.2.
"""

from typing import NamedTuple

import numpy as np

_FADING = 0.35  # A γ above that of the tails which healthy data have.
_EVIDENCE = 7.0  # The log likelihood ratio of a cliff to such a tail that is taken as proof.
_WINDOWS = 10, 20, 40, 80, 160, 320, 640
_RESOLVED = 4  # A window must span this many steps of a grid to which the values were rounded.


class Cliff(NamedTuple):
    """The lowest `rows` values lie evenly over `width`."""

    rows: int
    width: float


def find_cliff(values: np.ndarray, end: float = -np.inf) -> Cliff | None:
    """The cliff at the lowest of the values, if there is one above the `end` of their support.

    A density that vanishes at its end as a power has an exponential tail in the log distance.
    """
    most = min(len(values) // 4, _WINDOWS[-1])
    if most < _WINDOWS[1]:
        return None
    lowest, step = _untied(np.sort(values), most + 1)
    if lowest[0] - step <= end:
        return None
    spacings = np.diff(lowest if np.isinf(end) else np.log(lowest - end))
    ranks = np.arange(1, len(lowest))
    for count in [*(k for k in _WINDOWS if k < len(spacings)), len(spacings)]:
        own, weights = spacings[:count], ranks[:count] ** (1 - _FADING)
        if not own.any():
            return None
        evidence = count * np.log((own * weights).mean() / own.mean()) - np.log(weights).sum()
        # A gap after a small cluster would pass for evidence.
        if evidence < -_EVIDENCE / 2 or own.max() > (np.log(count) + _EVIDENCE) * own.mean():
            return None
        width = lowest[count] - lowest[0]
        if evidence > _EVIDENCE and width > _RESOLVED * step:
            return Cliff(count, width)
    return None


def _untied(ordered: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """The lowest values without ties, and the step of their grid if they have one."""
    if np.diff(ordered[:count]).all():
        return ordered[:count], 0.0
    distinct = np.unique(ordered)
    steps = np.diff(distinct[:count])
    if not len(steps) or np.median(steps) > 2.5 * steps.min():  # Repeated rows, not rounding.
        return distinct[:count], 0.0
    near = ordered[: np.searchsorted(ordered, ordered[count - 1], "right")]
    spread = near + steps.min() * np.random.default_rng(0).uniform(-0.5, 0.5, len(near))
    return np.sort(spread)[:count], steps.min()
