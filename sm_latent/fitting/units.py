"""A start that knows nothing of the data, carried into the data's units.

Most models can follow a shift or a stretch of x by a change of θ. Least squares on their scores
finds that change, without being told which parameter is a location and which a scale. The start
then suits the table as well as it would suit the standardised one.
"""

import numpy as np

from sm_latent._numbers import as_float, random_key
from sm_latent.estimating import Request, Sweep
from sm_latent.estimating.batch import evaluate
from sm_latent.frontends import BoundModel

_ORDINARY = 4.0  # Sizes and offsets within this factor of 1 need no carrying.
_STEP = 0.05  # Of the central differences, in standard deviations.
_POINTS = 3  # Values of θ at which they are taken, to tell a factor from a term.
_SUITS = 0.01, 1000.0  # The size of J, over that for independent Gaussians, at a fair start.


def bulk(bound: BoundModel) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation or, where a few rows set those, the same from quartiles."""
    columns, rows = bound.columns, bound.typical_rows(np.arange(len(bound.sample)))
    lower, median, upper = np.quantile(rows, [0.25, 0.5, 0.75], axis=0)
    heavy = (upper > lower) & (columns.spread > _ORDINARY * (upper - lower))
    return np.where(heavy, median, columns.centre), np.where(heavy, upper - lower, columns.spread)


def carry_start(sweep: Sweep, theta: np.ndarray, unit_loss: float) -> np.ndarray:
    """θ as it is if it already suits the table, or if the carried one does not."""
    columns, bounded = sweep.bound.columns, sweep.bound.space.bounded
    free = columns.support.real
    centre, spread = bulk(sweep.bound)
    shift, log_scale = free * centre, free * np.log(spread)
    ordinary = (np.abs(log_scale) < np.log(_ORDINARY)) & (np.abs(shift) < _ORDINARY * spread)
    if ordinary.all() or sweep.problem.noisy:
        return theta

    def loss(theta: np.ndarray) -> float:
        request = Request(theta, sweep.size, 1, by_row=True)
        return sweep.measure(request, sweep.new_state(), random_key(0))[0].loss / unit_loss

    if loss(theta) < -_SUITS[0]:
        return theta
    with np.errstate(all="ignore"):
        term, factor, moved = _follow(sweep, theta, free, shift, log_scale)
        additive = bounded | (np.abs(term) > np.abs(factor))
        # A location follows one column's offset exactly, and an error of 1% would leave it far off.
        offsets = np.concatenate([[0], shift, -shift])
        nearest = offsets[np.abs(moved[:, None] - offsets).argmin(1)]
        moved = np.where(np.abs(moved - nearest) < 0.1 * np.abs(shift).max(), nearest, moved)
        carried = np.where(additive, theta + term, theta * np.exp(factor)) + ~bounded * moved
        fair = np.isfinite(carried).all() and _SUITS[0] < abs(loss(carried)) < _SUITS[1]
    return carried if fair else theta


def _follow(
    sweep: Sweep, theta: np.ndarray, free: np.ndarray, shift: np.ndarray, log_scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What the stretch adds to θ or to its logarithm, and what the shift adds to θ."""
    rng, part = np.random.default_rng(0), sweep.parts[0]
    places = np.arange(len(part.order))[: part.size]
    batch, chains = part.batch(places, sweep.new_state().chains[0], by_row=True)
    signs, x = np.asarray(batch.signs), np.asarray(batch.rows.x)
    x = np.where(free & ~np.isnan(x), rng.normal(size=x.shape), x)
    sizes = [np.abs(one).max() / _STEP or 1.0 for one in (log_scale, shift)]

    def terms(theta: np.ndarray, stretch: float = 0, offset: float = 0) -> tuple[np.ndarray, ...]:
        """The scores of the density after a small stretch or shift, and their slopes in θ."""
        scale = np.exp(-stretch * log_scale / sizes[0])
        each = np.append(scale[list(sweep.problem.continuous)], np.ones(sweep.problem.neighbours))
        own = as_float((scale * x - offset * shift / sizes[1], each * signs))
        rows, directions = sweep.devices.place((batch.rows._replace(x=own[0]), own[1]))
        changed = batch._replace(rows=rows, signs=directions)
        found = evaluate(sweep.problem, as_float(theta), changed, chains, random_key(0))[0]
        return np.ravel(found.scores), np.reshape(found.responses, (-1, len(theta)))

    lines = []
    for point in theta + rng.normal(0, 0.3, (_POINTS, len(theta))) * np.where(
        sweep.bound.space.bounded, 1, 3
    ):
        responses = terms(point)[1]
        stretched = sizes[0] * (terms(point, 1)[0] - terms(point, -1)[0]) / 2
        shifted = sizes[1] * (terms(point, 0, 1)[0] - terms(point, 0, -1)[0]) / 2
        factors = responses * point * ~sweep.bound.space.bounded
        lines.append(np.column_stack([responses, factors, stretched, shifted]))
    table = np.nan_to_num(sweep.devices.join(np.concatenate(lines)), posinf=0, neginf=0)
    term, factor = np.split(np.linalg.lstsq(table[:, :-2], table[:, -2], 1e-4)[0], 2)
    return term, factor, np.linalg.lstsq(table[:, : len(theta)], table[:, -1], 1e-4)[0]
