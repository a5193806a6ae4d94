"""Several modes, of the data or of the objective."""

from collections.abc import Iterator

import numpy as np
from scipy.special import bdtr

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import FALSE_ALARMS, WIDEST
from sm_latent.inference.findings.regression import unexplained

_APART = 0.05  # Optima differ by this in mean log-likelihood, or by this share of the objective.
_AXES = 4  # The leading principal axes that are searched for a gap.
_BINS = 24  # Of a histogram, which leaves out
_OUTLYING = 0.01  # this share of the values at each end.
_MATERIAL = 0.05  # The least weight of a mode that matters.
_STRETCH, _DEEP = 3, 0.2  # A valley is so many bins that hold under this share of the lower peak.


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
        if share := _valley(values, FALSE_ALARMS / len(views)):
            yield Finding(
                "separated modes",
                f"The data have well separated modes along {name}, with {share:.0%} of the rows on "
                "one side. The score says almost nothing of their weights. Use Likelihood().",
            )
            return


def _valley(values: np.ndarray, level: float) -> float | None:
    """The share of the values below a place that has far fewer than a peak on each side.

    With one mode, it would be at least as likely as the lower peak. That is tested at `level`.
    """
    values = values[~np.isnan(values)]
    if len(distinct := np.unique(values)) < _BINS:
        return None
    # Rounding would leave bins empty too.
    step = np.median(np.diff(distinct))
    values = np.sort(values + step * np.random.default_rng(0).uniform(-0.5, 0.5, len(values)))
    low, high = np.quantile(values, [_OUTLYING, 1 - _OUTLYING])
    edges = np.linspace(low, high, _BINS + 1)
    counts = np.convolve(np.histogram(values, edges)[0], np.ones(_STRETCH, int), "same")
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    shares = np.searchsorted(values, (edges[1:] + edges[:-1]) / 2) / len(values)
    deep = (counts < _DEEP * peaks) & (np.abs(shares - 0.5) < 0.5 - _MATERIAL)
    chances = np.where(deep, bdtr(counts, counts + peaks, 0.5), 1)
    return shares[chances.argmin()] if chances.min() < level / _BINS else None
