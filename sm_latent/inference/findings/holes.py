"""Cells that are not missing completely at random, given the covariates."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from sm_latent.errors import Finding
from sm_latent.frontends import BoundModel
from sm_latent.inference._shared import (
    FALSE_ALARMS,
    MOST_CELLS,
    ROUNDING,
    ROWS_PER_TERM,
    WIDEST,
    thinned,
)
from sm_latent.inference.findings.regression import covariate_basis, residuals
from sm_latent.inference.held_out import centred_ranks

_LEAST_ROWS = 2000  # So many are read, however wide the table.


def informative_holes(bound: BoundModel) -> Iterator[Finding]:
    """Whether one column's level or spread differs between rows with and without another.

    Holes that depend on covariates alone do no harm, so what those explain is taken from both
    sides, as in the generalised covariance measure (Shah and Peters 2020).
    """
    if not bound.sample.incomplete:
        return
    rows = bound.units.encode(bound.sample.rows())
    kept = thinned(np.arange(len(rows)), max(MOST_CELLS // rows.shape[1], _LEAST_ROWS))
    rows = rows[kept, :WIDEST]
    holes = np.isnan(rows)
    scores = np.zeros((rows.shape[1],) * 2)
    for other in np.flatnonzero((~holes).sum(0) > ROWS_PER_TERM):
        seen = ~holes[:, other]
        basis = covariate_basis(bound.sample.take(kept[seen]))
        ranks = centred_ranks(residuals(basis, rows[seen, other]))
        features = residuals(basis, np.column_stack([ranks, np.abs(ranks)]))
        lacking = residuals(basis, 1.0 * holes[seen])
        # The larger of the variances under independence and as observed, and of one row at least.
        squares = features**2
        pooled = np.outer(np.maximum((lacking**2).sum(0), 1), squares.mean(0))
        variance = np.maximum(pooled, lacking.T**2 @ squares)
        scores[:, other] = (np.abs(lacking.T @ features) / np.sqrt(variance + ROUNDING)).max(1)
    # Each pair of columns has two features, and each feature two tails.
    if scores.max() > -ndtri(FALSE_ALARMS / (4 * scores.size)):
        lost, other = np.unravel_index(scores.argmax(), scores.shape)
        yield Finding(
            "missing entries",
            f"Entries are not missing completely at random: whether {bound.layout.describe(lost)} "
            f"is missing depends on {bound.layout.describe(other)}. Marginalising them then biases "
            "score matching. Use Likelihood(), which needs them only to be missing at random.",
        )
