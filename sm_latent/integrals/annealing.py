"""Sequential Monte Carlo from a mixture to each row's integrand (Del Moral et al. 2006).

Where the mixture is near enough this is plain importance sampling. Pilot runs refit the mixture,
and only a last, fresh run gives the answer, as those that chose the mixture look too good.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_latent._progress import counted
from sm_latent.integrals.integrand import NUMBERS, Integrands, take
from sm_latent.integrals.mixture import Mixture, resample
from sm_latent.integrals.transitions import transition

_PILOT, _FEW_ROWS = (512, 2048), 8  # Particles of a row, if there are many rows and if few.
_PILOTS = 6  # The most. The first two are plain importance sampling, which costs the least.
_GOOD = (
    0.3  # A mixture is left alone once its weights have this variance, or fail to improve by it.
)
_SLICES = 4  # A lone component that stays poor is cut into so many, as a funnel needs.
# The share of the effective sample size that a change of temperature keeps, and the last one.
_KEPT, _LAST = 0.6, 0.25
_MOST_STAGES, _BISECTIONS = 200, 10
_ACCEPTANCE = 0.8
_MOST_MOVES = 16
# Moves end when the particles' correlation with their start is this low: on the way, and at the end.
_PARTED = 0.4, 0.1
_WORK = 2e10  # A last run computes at most about this many numbers, over all rows.
_MOST_THINNING = 8


class Cloud(NamedTuple):
    """Each row's particles, whose weights add up to its integral.

    `variance` is their number times the squared error of its logarithm. `stuck` is the correlation
    that the last moves left, and `moves` counts them.
    """

    points: np.ndarray
    log_weights: np.ndarray
    variance: np.ndarray
    stuck: np.ndarray
    moves: np.ndarray
    step_size: np.ndarray


def anneal(
    rng: np.random.Generator,
    rows: Integrands,
    base: Mixture,
    total: int,
    tolerance: float,
    draws: np.ndarray,
) -> Iterator[tuple[np.ndarray, Cloud]]:
    """Clouds for some of the rows at a time, with their places. `total` rows share the work.

    A row that is to give `draws` gets at least so many particles, of equal weight and nearly
    independent. Any other gets enough for an error of about `tolerance`.
    """
    least = _PILOT[total <= _FEW_ROWS]
    base, variance, stuck, moves = _piloted(rng, rows, base, least)
    work = (1 + moves * (rows.integrand.shape.discrete + _MOST_MOVES)) * rows.integrand.cost
    wanted = np.fmin(variance / tolerance**2, np.minimum(_WORK / total / work, NUMBERS / base.size))
    # Copies that the moves do not part are worth fewer draws, so more particles are made.
    thinned = draws * np.fmin(1 + stuck**2 * variance, _MOST_THINNING)
    needed = np.fmax(np.where(draws > 0, thinned, wanted) / least, 1)
    sizes = least * np.ceil(np.sqrt(2) ** np.ceil(2 * np.log2(needed))).astype(int)
    for size in np.unique(sizes):
        same = np.flatnonzero(sizes == size)
        parts = -(-len(same) * size * base.size * base.means.shape[1] // NUMBERS)
        for own in np.array_split(same, min(parts, len(same))):
            some, mixture = rows[own], take(base, own)
            cloud = _temper(rng, some, mixture, size, _LAST)
            if draws[own].any():
                points = _chosen(cloud.points, resample(rng, cloud.log_weights, size))
                ones, mass = np.ones(len(own)), logsumexp(cloud.log_weights, 1, keepdims=True)
                points = _move(rng, some, mixture, points, ones, cloud.step_size, _PARTED[1])[0]
                cloud = cloud._replace(
                    points=points, log_weights=mass - np.full(size, np.log(size))
                )
            yield own, cloud


def _piloted(
    rng: np.random.Generator, rows: Integrands, base: Mixture, count: int
) -> tuple[Mixture, np.ndarray, np.ndarray, np.ndarray]:
    """The refitted mixtures, and the `variance`, `stuck` and `moves` of each row's last pilot."""
    waiting, seen = np.arange(len(rows)), np.full((3, len(rows)), np.inf)
    for attempt in counted(range(_PILOTS), "pilot", at_most=True):
        plain = attempt < 2 and not rows.integrand.shape.discrete
        own = take(base, waiting)
        cloud = _temper(rng, rows[waiting], own, count, 0 if plain else _LAST)
        improved = (attempt < 3) | (cloud.variance < (1 - _GOOD) * seen[0, waiting])
        again = (cloud.variance > _GOOD * (1 + attempt)) & improved
        seen[:, waiting], waiting = cloud[2:5], waiting[again]
        if not len(waiting) or attempt == _PILOTS - 1:
            break
        base = base.put(waiting, _refit(rows[waiting], *take((own, cloud), again), attempt == 1))
    return base, *seen


def _refit(rows: Integrands, base: Mixture, cloud: Cloud, may_split: bool) -> Mixture:
    """A step of EM. The heaviest particles count alike, so that even a poor mixture moves by many."""
    points, log_weights = cloud.points, np.nan_to_num(cloud.log_weights)
    count, lone = points.shape[1], base.means.shape[1] == 1
    ceiling = np.sort(log_weights, 1)[:, -int(count**0.5), None]
    weights = softmax(np.minimum(log_weights, ceiling), 1)[:, None]
    if may_split and lone and not rows.integrand.shape.discrete and base.size**3 < count:
        # Slices of equal weight by the integrand's height part a neck from a mouth, or a core from tails.
        order = np.argsort(rows.values(points), 1)
        levels = np.take_along_axis(
            np.take_along_axis(weights[:, 0], order, 1).cumsum(1), order.argsort(1), 1
        )
        slices = (levels * _SLICES).astype(int).clip(max=_SLICES - 1)[:, None]
        base = base.padded(_SLICES)._replace(log_weights=np.zeros((len(points), _SLICES)))
        base = base.refit(points, weights * (slices == np.arange(_SLICES)[:, None]))
    return base.refit(points, weights * softmax(base.log_parts(points), 1))


def _temper(
    rng: np.random.Generator, rows: Integrands, base: Mixture, count: int, last: float
) -> Cloud:
    """One run. A row takes its last step once that keeps the share `last` of its particles."""
    points = base.draw(rng, count)
    densities = base.log_density(points)
    ratios, ancestors = rows.values(points) - densities, np.indices(points.shape[:2])[1]
    beta, log_mass, stuck, moves = np.zeros((4, len(rows)))
    step_size, own = np.full(len(rows), base.size**-0.25), np.arange(len(rows))
    for _ in counted(range(_MOST_STAGES), "temperature", at_most=True):
        own = own[effective_share((1 - beta[own, None]) * ratios[own]) < last]
        if not len(own):
            break
        change = _next_change(ratios[own], 1 - beta[own])
        log_weights = change[:, None] * ratios[own]
        log_mass[own] += logsumexp(log_weights, 1) - np.log(count)
        chosen, beta[own] = resample(rng, log_weights, count), beta[own] + change
        ancestors[own], some = _chosen(ancestors[own], chosen), (rows[own], take(base, own))
        points[own], ratios[own], step_size[own], stuck[own], made = _move(
            rng, *some, _chosen(points[own], chosen), beta[own], step_size[own], _PARTED[0]
        )
        moves[own] += made
    log_weights = (1 - beta[:, None]) * ratios
    # The error follows from how the weight is spread over the first particles' descendants (Chan
    # and Lai 2013). So it shows poor mixing too.
    families = np.zeros(ratios.shape)
    np.add.at(families, (np.arange(len(rows))[:, None], ancestors), count * softmax(log_weights, 1))
    # A control variate (Owen and Zhou 2000) makes importance sampling exact for Gaussian modes.
    control = (beta == 0)[:, None] * np.expm1(base.log_density(points, gaussian=True) - densities)
    centred = control - control.mean(1, keepdims=True)
    families -= np.nan_to_num((families * centred).sum(1) / (centred**2).sum(1))[:, None] * control
    factor = np.fmax(families.mean(1), 1 / count)
    log_weights += (log_mass + np.log(factor / count))[:, None]
    return Cloud(points, log_weights, families.var(1) / factor**2, stuck, moves, step_size)


def effective_share(log_weights: np.ndarray) -> np.ndarray:
    """The effective sample size, as a share of the particles that have any weight."""
    return 1 / (softmax(log_weights, 1) ** 2).sum(1) / np.isfinite(log_weights).sum(1)


def _next_change(ratios: np.ndarray, room: np.ndarray) -> np.ndarray:
    """The largest change of β that keeps enough of the particles, by bisecting its logarithm."""
    low, high = np.log(room * np.finfo(float).eps ** 2), np.log(room)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enough = effective_share(np.exp(middle)[:, None] * ratios) >= _KEPT
        low, high = np.where(enough, middle, low), np.where(enough, high, middle)
    return np.exp(low)


def _move(
    rng: np.random.Generator,
    rows: Integrands,
    base: Mixture,
    points: np.ndarray,
    beta: np.ndarray,
    step_size: np.ndarray,
    parted: float,
) -> tuple[np.ndarray, ...]:
    """The points after enough transitions, their log ratios, and the `step_size`, `stuck` and
    `moves` of a `Cloud`."""
    start, own = _standardised(points), np.arange(len(rows))
    ratios, stuck, moves = np.empty(points.shape[:2]), np.ones(len(rows)), np.zeros(len(rows))
    for number in range(_MOST_MOVES):
        settings = points[own], beta[own], step_size[own]
        points[own], ratios[own], chances = transition(rng, rows[own], take(base, own), *settings)
        surplus = chances.mean(1) - _ACCEPTANCE
        step_size[own] = np.minimum(step_size[own] * np.exp(2 * surplus), 1)
        before, moves[own] = stuck[own], number + 1
        correlations = (start[own] * _standardised(points[own])).mean(1)
        stuck[own] = np.maximum(correlations.mean(1), correlations.max(1) - parted)
        # What no longer falls, at a fair step size, is which mode a particle is in.
        falling = (before - stuck[own] > parted**2 / 4) | (surplus < -parted) | (number < 2)
        own = own[(stuck[own] > parted) & falling | (number == 0) & (parted < _PARTED[0])]
        if not len(own):
            break
    return points, ratios, step_size, stuck, moves


def _standardised(points: np.ndarray) -> np.ndarray:
    """With each coordinate's tails drawn in, its mean 0 and its variance 1."""
    offsets = points - np.median(points[:, : _PILOT[0]], 1, keepdims=True)
    sizes = np.abs(offsets)
    bounded = offsets / (sizes + np.median(sizes[:, : _PILOT[0]], 1, keepdims=True))
    return np.nan_to_num((bounded - bounded.mean(1, keepdims=True)) / bounded.std(1, keepdims=True))


def _chosen(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return values[np.arange(len(values))[:, None], places]
