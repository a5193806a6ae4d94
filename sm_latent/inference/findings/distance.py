"""Whether a fitted density lies far from the rows, by a test that needs no draws from it.

Score matching weighs a direction by the inverse of its variance, so it neglects the widest most.
Along that, under the model, the score has mean zero and its product with the coordinate has mean
-1 (Stein 1972). Near a boundary both take the objective's own weight.
"""

from dataclasses import replace

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.estimating import Request, Sweep
from sm_latent.inference.findings.regression import unexplained

_ROWS = 512  # They measure a Gaussian's shift to a twentieth of a deviation.
# A density is far off by this shift, in deviations, or by this ratio of variances,
_SHIFT, _RATIO = 0.5, 2.5
_SIGMAS = 3  # beyond so many standard errors.


def is_far_from_rows(sweep: Sweep, theta: np.ndarray) -> bool:
    """`sweep` has plain score matching, so that its residuals are the scores."""
    bound, columns = sweep.bound, sweep.bound.columns
    if bound.grouped or not columns.support.linear.any():
        return False
    left = np.nan_to_num(unexplained(bound))
    # Along their own widest direction, any rows look too wide. So it is that of other rows.
    others, chosen = np.array_split(np.random.default_rng(0).permutation(len(left))[: 2 * _ROWS], 2)
    axis = np.linalg.svd(left[others], full_matrices=False)[2][0]
    table, along = bound.sample.take(chosen), left[chosen] @ axis
    x = bound.rows(table).x
    h, slope = (
        ~np.isnan(x) * one for one in columns.weight(columns.interior(bound.padded(x), xp=np))
    )

    signs = np.zeros((len(x), sweep.general.directions))
    signs[:, : (~columns.discrete).sum()] = (axis * np.sqrt(h))[:, ~columns.discrete]
    own, drift = replace(sweep.on(table), signs=signs), slope @ axis
    request = Request(theta, len(x), by_row=True)
    for batch in own.halves(request, own.new_state().chains, random_key(0)):
        drift[batch.rows] += batch.scores[0, :, 0]

    shares = table.dependence.shares(len(x))
    terms = shares * np.array([drift * along.std(), -drift * along]) / (h @ axis**2).mean()
    (shift, ratio), doubt = terms.mean(1), _SIGMAS * terms.std(1) / np.sqrt(len(x))
    return bool(
        abs(shift) - doubt[0] > _SHIFT or not 1 / _RATIO - doubt[1] < ratio < _RATIO + doubt[1]
    )
