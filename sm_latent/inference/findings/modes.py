"""Several modes, of the data or of the objective."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings._shared import WIDEST
from sm_latent.objectives import Objective

_BINS = 24


def local_optima(restarts: np.ndarray) -> Iterator[Finding]:
    """From each run's objective and log-likelihood. A run that failed is no optimum."""
    objective, likelihood = restarts[np.isfinite(restarts).all(1)].T
    if len(objective):
        worse = likelihood < likelihood.max() - 0.05
    else:
        objective = restarts[np.isfinite(restarts[:, 0]), 0]
        lowest = objective.min(initial=np.inf)
        worse = objective - lowest > 0.05 * abs(lowest)
    if worse.any():
        yield Finding(
            "local optima",
            f"The objective has local optima: {worse.sum()} of {len(worse)} starts ended worse "
            f"than the best, with objectives from {objective.min():.4g} to {objective.max():.4g}. "
            "The best was kept, but a better one may exist. Raise `restarts=`, or start from the "
            "data with `init=`.",
        )


def separated_modes(
    bound: BoundModel, objective: Objective, rows: np.ndarray, draws: np.ndarray
) -> Iterator[Finding]:
    """A gap along a column or a principal axis. Under added noise, only if the weights are off."""
    columns = bound.columns
    linear = np.flatnonzero(columns.support.linear)[:WIDEST]
    rows, draws = (((x - columns.centre) / columns.spread)[:, linear] for x in (rows, draws))
    views = [(bound.layout.describe(c), rows[:, i], draws[:, i]) for i, c in enumerate(linear)]
    filled = np.nan_to_num(rows)
    for axis in np.linalg.eigh(filled.T @ filled)[1].T[::-1][:4] if len(linear) > 1 else []:
        views.append(("a combination of columns", rows @ axis, draws @ axis))
    for name, seen, drawn in views:
        if valley := _valley(seen):
            modelled = np.nan if np.isnan(drawn).any() else (drawn < valley.place).mean()
            if objective._noisy and abs(modelled - valley.share) < 0.05 + 1.5 / np.sqrt(len(seen)):
                continue
            weight = "" if np.isnan(modelled) else f" and {modelled:.0%} of the model's draws"
            yield Finding(
                "separated modes",
                f"The data have well separated modes along {name}, with {valley.share:.0%} of the "
                f"rows{weight} on one side. The score says almost nothing of their weights. Use "
                "Likelihood(), or Denoising with several `levels`, the largest as wide as the gap.",
            )
            return


class _Valley(NamedTuple):
    place: float
    share: float  # Of the rows below it.


def _valley(values: np.ndarray) -> _Valley | None:
    """A place with a twentieth of the values on each side, and far fewer than either peak."""
    values = values[~np.isnan(values)]
    if len(np.unique(values)) < 3 * _BINS:  # Rounding leaves bins empty too.
        return None
    counts, edges = np.histogram(values, _BINS, tuple(np.quantile(values, [0.01, 0.99])))
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    centres = (edges[1:] + edges[:-1]) / 2
    shares = np.searchsorted(np.sort(values), centres) / len(values)
    depth = (counts + 2 * np.sqrt(counts + 1)) / np.maximum(peaks, 1)
    depth[np.abs(shares - 0.5) > 0.45] = np.inf
    best = depth.argmin()
    return _Valley(centres[best], shares[best]) if depth[best] < 0.2 else None
