"""Whether a fitted density lies far from the rows.

Score matching weighs a direction by the inverse of its variance, so it neglects the widest most.
A Gaussian joint is cheap to draw from, and its draws are compared with the rows. Any other gets a
test that needs none. Along the widest direction, under the model, the score has mean zero and its
product with the coordinate has mean -1 (Stein 1972). Near a boundary both take the objective's own
weight.
"""

from dataclasses import replace

import numpy as np

from sm_latent._numbers import random_key
from sm_latent.data.units import mean_and_spread
from sm_latent.estimating import Request, Sweep
from sm_latent.frontends import BoundModel
from sm_latent.inference.findings.regression import unexplained
from sm_latent.integrals import completed
from sm_latent.integrals.rule import MOST_AXES

_ROWS = 512  # They measure a Gaussian's shift to a twentieth of a deviation.
# A density is far off by this shift, in deviations, or by this ratio of variances,
_SHIFT, _RATIO = 0.5, 2.5
_SIGMAS = 3  # beyond so many standard errors.
_DRAWS, _GAP = 2000, 0.2  # With their own noise, this keeps both within a quarter of a deviation.


def is_far_from_rows(sweep: Sweep, theta: np.ndarray, penalised: bool) -> bool:
    """`sweep` has plain score matching, so that its residuals are the scores.

    A `penalised` fit is meant to lie off the rows, so it gets only the coarser test.
    """
    bound, columns = sweep.bound, sweep.bound.columns
    if bound.grouped or not columns.support.linear.any():
        return False
    drawable = not (bound.layout.given or penalised)
    if drawable and sweep.problem.joint.size > MOST_AXES and bound.gaussian:
        return _draws_differ(bound, theta)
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
    # With few latents, draws would take longer to compile than the fit to run. So they need a sign.
    if drawable and (abs(shift) > doubt[0] or abs(ratio - 1) > doubt[1]) and bound.gaussian:
        return _draws_differ(bound, theta)
    return bool(
        abs(shift) - doubt[0] > _SHIFT or not 1 / _RATIO - doubt[1] < ratio < _RATIO + doubt[1]
    )


def _draws_differ(bound: BoundModel, theta: np.ndarray) -> bool:
    """Whether any column's mean or spread does. An improper model has no draws, and so is far."""
    rows, empty = bound.rows(bound.sample).x, bound.empty(np.zeros((1, 0)))
    drawn = completed(bound, bound.space.params(theta), empty, np.full(1, _DRAWS), 0).x
    mean, spread = mean_and_spread(rows)
    gaps = np.abs([drawn.mean(0) - mean, drawn.std(0) - spread]) / spread
    return not (gaps < np.maximum(_GAP, _SIGMAS / np.sqrt(np.isfinite(rows).sum(0)))).all()
