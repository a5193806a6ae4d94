"""A test of whether a density ends at a cliff, or fades away.

The i-th spacing of the lowest values is about exponential, with a mean in proportion to i^(γ - 1)
(Rényi 1953). A cliff has γ = 1, an exponential tail has γ = 0, and a normal tail about 0.2.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from sm_latent.data import Table
from sm_latent.inference._shared import standardised, thinned
from sm_latent.inference.findings.regression import covariate_basis, residuals

_FADING = 0.35  # A γ above that of the tails which healthy data have.
_EVIDENCE = 7.0  # The log likelihood ratio of a cliff to such a tail that is taken as proof.
_FIRST, _LAST = 10, 640  # The lowest values are tried in windows that double between these sizes.
_RESOLVED = 4  # A window must span this many steps of a grid to which the values were rounded.
_UNEVEN = 2.5  # On a grid, the median gap is less than this many times the least.
_MATCHED = 40  # The most rows of a cliff for which the nearest other row is looked up.
LEAST_ROWS = 100  # With fewer, no check looks for an edge.


class Cliff(NamedTuple):
    """The lowest `rows` values lie evenly over `width`."""

    rows: int
    width: float


def find_cliff(values: np.ndarray, end: float = -np.inf) -> Cliff | None:
    """The cliff at the lowest of the values, if there is one above the `end` of their support.

    A density that vanishes at its end as a power has an exponential tail in the log distance.
    """
    most = min(len(values) // 4, _LAST)  # Beyond the first quartile there is no tail.
    if most < 2 * _FIRST:
        return None
    lowest, step = _untied(np.sort(values), most + 1)
    if lowest[0] - step <= end:
        return None
    spacings = np.diff(lowest if np.isinf(end) else np.log(lowest - end))
    for window in _FIRST * 2 ** np.arange(int(np.log2(_LAST / _FIRST)) + 1):
        if not (own := spacings[:window]).any():
            return None
        count = len(own)
        weights = np.arange(1, count + 1) ** (1 - _FADING)
        evidence = count * np.log((own * weights).mean() / own.mean()) - np.log(weights).sum()
        # A gap after a small cluster would pass for evidence.
        if evidence < -_EVIDENCE / 2 or own.max() > (np.log(count) + _EVIDENCE) * own.mean():
            return None
        width = lowest[count] - lowest[0]
        if evidence > _EVIDENCE and width > _RESOLVED * step:
            return Cliff(count, width)
    return None


def is_own_edge(values: np.ndarray, table: Table) -> bool:
    """Whether the lower edge is sharper than the scatter given the covariates, and so not theirs.

    `table` has a row for each value. The scatter is measured about a spline, and from each row to
    the one with the nearest covariates, which follows a steep curve better. The smaller counts.
    """
    if not table.layout.given:
        return True
    if not (cliff := find_cliff(values)):
        return False
    edge = np.argsort(values)[: cliff.rows]
    by_spline = residuals(covariate_basis(table), values)[edge]
    c, few = standardised(table.covariates()), thinned(edge, _MATCHED)
    distances = cdist(c[few], c)
    distances[np.arange(len(few)), few] = np.inf
    by_neighbour = values[distances.argmin(1)] - values[few]
    return cliff.width < min(np.abs(by_spline).mean(), np.abs(by_neighbour).mean())


def _untied(ordered: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """The lowest values without ties, and the step of their grid if they have one."""
    if np.diff(ordered[:count]).all():
        return ordered[:count], 0.0
    distinct = np.unique(ordered)
    steps = np.diff(distinct[:count])
    if not len(steps) or np.median(steps) > _UNEVEN * steps.min():  # Repeated rows, not rounding.
        return distinct[:count], 0.0
    near = ordered[: np.searchsorted(ordered, ordered[count - 1], "right")]
    spread = near + steps.min() * np.random.default_rng(0).uniform(-0.5, 0.5, len(near))
    return np.sort(spread)[:count], steps.min()
