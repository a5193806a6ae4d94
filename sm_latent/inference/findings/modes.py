"""Several modes, of the data or of the objective."""

from collections.abc import Iterator

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import WIDEST
from sm_latent.inference.findings.regression import unexplained

_APART = 0.05  # Optima differ by this in mean log-likelihood, or by this share of the objective.
_AXES = 4  # The leading principal axes that are searched for a gap.
_BINS = 24  # Of a histogram, which leaves out
_OUTLYING = 0.01  # this share of the values at each end.
_MATERIAL = 0.05  # The least weight of a mode that matters.
_DEEP = 0.2  # A valley is below this share of the lower peak, by two standard errors.


def local_optima(restarts: np.ndarray) -> Iterator[Finding]:
    """From each run's objective and log-likelihood. A run that failed is no optimum."""
    scored = np.isfinite(restarts).all(1)
    objective, likelihood = restarts[scored if scored.any() else np.isfinite(restarts[:, 0])].T
    lowest = objective.min(initial=np.inf)
    worse = objective - lowest > _APART * abs(lowest)
    if scored.any():
        worse = likelihood < likelihood.max() - _APART
    if worse.any():
        yield Finding(
            "local optima",
            f"The objective has local optima: {worse.sum()} of {len(worse)} starts ended worse "
            f"than the best, with objectives from {lowest:.4g} to {objective.max():.4g}. "
            "The best was kept, but a better one may exist. Raise `restarts=`, or start from the "
            "data with `init=`.",
        )


def separated_modes(bound: BoundModel) -> Iterator[Finding]:
    """A gap along a column or a principal axis, which the covariates do not explain."""
    linear = np.flatnonzero(bound.columns.support.linear)[:WIDEST]
    rows = (unexplained(bound) / bound.columns.spread)[:, linear]
    views = [(bound.layout.describe(column), rows[:, i]) for i, column in enumerate(linear)]
    filled = np.nan_to_num(rows)
    for axis in np.linalg.eigh(filled.T @ filled)[1].T[::-1][:_AXES] if len(linear) > 1 else []:
        views.append(("a combination of columns", rows @ axis))
    for name, values in views:
        if share := _valley(values):
            yield Finding(
                "separated modes",
                f"The data have well separated modes along {name}, with {share:.0%} of the rows on "
                "one side. The score says almost nothing of their weights. Use Likelihood().",
            )
            return


def _valley(values: np.ndarray) -> float | None:
    """The share of the values below a place that has far fewer than a peak on each side."""
    values = values[~np.isnan(values)]
    if len(np.unique(values)) < 3 * _BINS:  # Rounding leaves bins empty too.
        return None
    low, high = np.quantile(values, [_OUTLYING, 1 - _OUTLYING])
    edges = np.linspace(low, high, _BINS + 1)
    counts = np.histogram(values, edges)[0]
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    centres = (edges[1:] + edges[:-1]) / 2
    shares = np.searchsorted(np.sort(values), centres) / len(values)
    depth = (counts + 2 * np.sqrt(counts + 1)) / np.maximum(peaks, 1)
    depth[np.abs(shares - 0.5) > 0.5 - _MATERIAL] = np.inf
    best = depth.argmin()
    return shares[best] if depth[best] < _DEEP else None
