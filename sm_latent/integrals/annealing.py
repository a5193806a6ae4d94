"""Sequential Monte Carlo from a mixture to each row's integrand (Del Moral et al. 2006).

Where the mixture is near enough this is plain importance sampling. Pilot runs refit the mixture,
and only a last, fresh run gives the answer, as those that chose the mixture look too good.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_latent._progress import counted
from sm_latent.integrals.hints import hints
from sm_latent.integrals.integrand import NUMBERS, Integrands, take
from sm_latent.integrals.mixture import Mixture, resample
from sm_latent.integrals.transitions import transition

_PILOT, _FEW_ROWS = (512, 4096), 4  # Particles of a row, if there are many rows and if few.
_PILOTS, _PLAIN = 12, 3  # The most, and the first ones, which are plain importance sampling.
# A mixture is left alone once its weights have this variance for each pilot so far, or once a
# pilot that anneals improves them by less than this share.
_GOOD = 0.3
# Particles still spread if the range between these quantiles grows by so much, over √particles.
_TAIL, _SPREAD = 0.02, 4
_BASINS = 4  # The components that are added for discrete cells, each of which slows every move.
_CLUSTERS, _PER_CLUSTER = 8, 32  # The most components that are added, and particles a coordinate.
# The share of the effective sample size that a change of temperature keeps, and the last one.
_KEPT, _LAST = 0.6, 0.25
_MOST_STAGES, _BISECTIONS = 200, 10
_ACCEPTANCE, _MOST_MOVES = 0.8, 16
# Moves end at this correlation of the particles with their start: on the way, and at the end.
_PARTED = 0.4, 0.1
_WORK = 2e10  # A last run computes at most about this many numbers, over all rows.
_MOST_THINNING = 8


class Cloud(NamedTuple):
    """Each row's particles, whose weights add up to its integral, and log(integrand / base) there.

    `variance` is their number times the squared error of its logarithm. `stuck` is the correlation
    that the last moves left, and `moves` counts them all.
    """

    points: np.ndarray
    ratios: np.ndarray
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
    hopeless: np.ndarray | bool = False,
) -> Iterator[tuple[np.ndarray, Cloud]]:
    """Clouds for some of the rows at a time, with their places. `total` rows share the work.

    A row that is to give `draws` gets at least so many particles, of equal weight and nearly
    independent. Any other gets enough for an error of about `tolerance`. One that is `hopeless`
    gets a few that are not even moved.
    """
    few = total <= _FEW_ROWS and not rows.integrand.shape.discrete  # Those make every move dear.
    least, hopeless = _PILOT[int(few)], np.broadcast_to(hopeless, len(rows))
    base, (variance, stuck, moves) = _piloted(rng, rows, base, least, np.flatnonzero(~hopeless))
    work = (1 + moves * (rows.integrand.shape.discrete + _MOST_MOVES)) * rows.integrand.cost
    wanted = np.fmin(variance / tolerance**2, np.minimum(_WORK / total / work, NUMBERS / base.size))
    # Copies that the moves do not part are worth fewer draws, so more particles are made.
    thinned = draws * np.fmin(1 + stuck**2 * variance, _MOST_THINNING).round()
    multiples = np.ceil(np.fmax(np.where(draws > 0, thinned, wanted) / least, 1))
    sizes = least * multiples.astype(int) * ~hopeless
    for size in np.unique(sizes):
        same = np.flatnonzero(sizes == size)
        parts = np.clip(len(same) * size * base.means[0].size // NUMBERS, 1, len(same))
        for own in np.array_split(same, parts):
            settings = (size, _LAST, draws.any()) if size else (least, 0, False)
            yield own, _temper(rng, rows[own], take(base, own), *settings)


def _piloted(
    rng: np.random.Generator, rows: Integrands, base: Mixture, count: int, waiting: np.ndarray
) -> tuple[Mixture, np.ndarray]:
    """The refitted mixtures, and the `variance`, `stuck` and `moves` of each row's last pilot."""
    if rows.integrand.shape.discrete:
        base = _quenched(rng, rows, base, count)
    seen, modes = np.zeros((3, len(rows))), base.means.shape[1]
    reach, smooth = np.full((len(rows), base.size), np.nan), not rows.integrand.shape.discrete
    # Of many discrete cells, plain importance sampling learns nothing.
    for attempt in counted(range(0 if smooth else _PLAIN, _PILOTS), "pilot"):
        if not len(waiting):
            break
        own, tempered = take(base, waiting), attempt >= _PLAIN
        cloud = _temper(rng, rows[waiting], own, count, _LAST * tempered, tempered)
        improved = (attempt <= _PLAIN) | (cloud.variance < (1 - _GOOD) * seen[0, waiting])
        again = improved & (cloud.variance > _GOOD * (1 + attempt))
        if tempered and smooth:
            # No weight shows mass that the particles have not reached, but their spreading does.
            ranges = np.ptp(np.quantile(cloud.points, [_TAIL, 1 - _TAIL], 1), 0)
            again |= (ranges > (1 + _SPREAD / count**0.5) * reach[waiting]).any(1)
            reach[waiting] = np.fmax(ranges, reach[waiting])
            # The refit leans towards the particles that the mixture covers least.
            cloud = cloud._replace(log_weights=2 * np.log1p(cloud.ratios.argsort().argsort()))
        seen[:, waiting], waiting = (cloud.variance, cloud.stuck, cloud.moves), waiting[again]
        if len(waiting):
            clusters = min(count // (_PER_CLUSTER * base.size), _CLUSTERS) * (
                smooth and attempt > 0
            )
            base = base.put(waiting, _refit(rng, *take((own, cloud), again), modes, clusters))
    return base, seen


@np.errstate(all="ignore")
def _quenched(rng: np.random.Generator, rows: Integrands, base: Mixture, count: int) -> Mixture:
    """With components for the basins of the discrete cells, which no gradient can climb.

    Particles and hints fall straight into them. Tempering alone would lose a basin that is narrow.
    """
    cloud, hinted = _temper(rng, rows, base, count, 0, False), hints(rng, rows, count // 4)
    points = cloud.points[:, : hinted.shape[1]]
    points[:], cloud.log_weights[:] = np.where(np.isfinite(hinted), hinted, points), 0
    cloud.ratios[:] = rows.values(cloud.points) - base.log_density(cloud.points)
    _renew(rng, rows, base, cloud, np.arange(len(rows)), np.ones(len(rows)))
    return _refit(rng, base, cloud, base.means.shape[1], _BASINS)


@np.errstate(all="ignore")
def _refit(
    rng: np.random.Generator, whole: Mixture, cloud: Cloud, modes: int, clusters: int
) -> Mixture:
    """Steps of EM, after adding components for so many clusters, as a funnel or a bend needs."""
    points, log_weights = cloud.points, np.nan_to_num(cloud.log_weights)
    base = whole.padded(modes)
    # The heaviest particles count alike, so that even a poor mixture moves by many of them.
    ceiling = np.sort(log_weights, 1)[:, -int(points.shape[1] ** 0.5), None]
    weights = softmax(np.minimum(log_weights, ceiling), 1)[:, None]
    if clusters > 1:
        # They gather about random particles, by place and by the integrand's height.
        heights = np.nan_to_num(cloud.ratios + whole.log_density(points), neginf=0)[..., None]
        features = _standardised(np.dstack([points, *[heights] * base.size]))
        seeds = _chosen(features, resample(rng, np.log(weights[:, 0]), clusters))
        nearest = (seeds @ features.mT - (seeds**2).sum(2, keepdims=True) / 2).argmax(1)[:, None]
        copies = take(base, (slice(None), [0] * clusters))
        base = base.join(copies.refit(points, weights * (nearest == np.arange(clusters)[:, None])))
    for _ in range(1 + 2 * (base.means.shape[1] > 1)):
        base = base.refit(points, weights * softmax(base.log_parts(base.whitened(points)), 1))
    return base


@np.errstate(all="ignore")
def _temper(
    rng: np.random.Generator, rows: Integrands, base: Mixture, count: int, last: float, even: bool
) -> Cloud:
    """One run. A row takes its last step once that keeps the share `last` of its particles.

    If the weights are to be `even`, the particles are then resampled and moved once more.
    """
    points, (variance, stuck, moves) = base.draw(rng, count), np.zeros((3, len(rows)))
    densities = base.log_density(points)
    ratios, ancestors = rows.values(points) - densities, np.indices(points.shape[:2])[1]
    # A control variate (Owen and Zhou 2000) makes importance sampling exact for Gaussian modes.
    control = np.expm1(base.log_density(points, gaussian=True) - densities)
    step_size = np.full(len(rows), base.size**-0.25)
    cloud = Cloud(points, ratios, 0 * densities, variance, stuck, moves, step_size)
    beta, own = np.zeros(len(rows)), np.arange(len(rows))
    for _ in counted(range(_MOST_STAGES), "temperature", at_most=True):
        if not len(own := own[effective_share((1 - beta[own, None]) * ratios[own]) < last]):
            break
        change = _next_change(ratios[own], 1 - beta[own])
        cloud.log_weights[own] += change[:, None] * ratios[own]
        beta[own], control[own] = beta[own] + change, 0
        ancestors[own] = _chosen(ancestors[own], _renew(rng, rows, base, cloud, own, beta))
    cloud.log_weights[:] += (1 - beta[:, None]) * ratios
    # The error follows from how the weight is spread over the first particles' descendants (Chan
    # and Lai 2013). So it shows poor mixing too.
    families, everyone = np.zeros(ratios.shape), np.arange(len(rows))
    np.add.at(families, (everyone[:, None], ancestors), count * softmax(cloud.log_weights, 1))
    centred = control - control.mean(1, keepdims=True)
    families -= np.nan_to_num((families * centred).sum(1) / (centred**2).sum(1))[:, None] * control
    factor = np.fmax(families.mean(1), 1 / count)
    cloud.log_weights[:] += np.log(factor / count)[:, None]
    if even:
        _renew(rng, rows, base, cloud, everyone, np.ones(len(rows)))
    return cloud._replace(variance=families.var(1) / factor**2)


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


def _renew(
    rng: np.random.Generator,
    rows: Integrands,
    base: Mixture,
    cloud: Cloud,
    own: np.ndarray,
    beta: np.ndarray,
) -> np.ndarray:
    """Resample these rows of the cloud in place, and move them until their copies have parted.

    Returns the places that were chosen.
    """
    points, ratios, log_weights, _, stuck, moves, step_size = cloud
    chosen = resample(rng, log_weights[own], points.shape[1])
    points[own], ratios[own] = _chosen(points[own], chosen), _chosen(ratios[own], chosen)
    log_weights[own] = logsumexp(log_weights[own], 1, b=1 / points.shape[1], keepdims=True)
    start, ended = _standardised(points[own]), bool(beta.min() == 1)
    parted, stuck[own] = _PARTED[ended], 1
    for number in range(_MOST_MOVES):
        state = take((base, points, ratios, beta, step_size), own)
        points[own], ratios[own], chances = transition(rng, rows[own], *state)
        surplus, before = chances.mean(1) - _ACCEPTANCE, stuck[own]
        step_size[own] = np.minimum(step_size[own] * np.exp(2 * surplus), 1)
        correlations = (start * _standardised(points[own])).mean(1)
        stuck[own] = np.maximum(correlations.mean(1), correlations.max(1) - parted)
        moves[own] += 1
        # What no longer falls, at a fair step size, is which mode a particle is in.
        falling = (before - stuck[own] > parted**2 / 4) | (surplus < -parted)
        again = (stuck[own] > parted) & falling | (number < ended)
        if not again.any():
            break
        own, start = own[again], start[again]
    return chosen


def _standardised(points: np.ndarray) -> np.ndarray:
    """With each coordinate's tails drawn in, its mean 0 and its variance 1."""
    low, middle, high = np.quantile(points[:, : _PILOT[0]], [0.25, 0.5, 0.75], 1, keepdims=True)
    bounded = (points - middle) / (np.abs(points - middle) + high - low)
    return np.nan_to_num((bounded - bounded.mean(1, keepdims=True)) / bounded.std(1, keepdims=True))


def _chosen(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return values[np.arange(len(values))[:, None], places]
