"""All the modes of each row's integrand, by climbing from many starts."""

import numpy as np
from scipy.special import ndtri, softmax

from sm_latent._progress import counted
from sm_latent.integrals.climbing import DENSE, climb, first_mode
from sm_latent.integrals.hints import hints
from sm_latent.integrals.integrand import BENT, NUMBERS, TILE, Integrands, take
from sm_latent.integrals.mixture import Mixture

_MOST_MODES, _MODE_CELLS = 64, 1 << 16  # That a row may have, and the most numbers in their roots.
_STARTS = 2, 32  # Of each of three kinds in a round: for each of many rows, and for each of a few.
_ALL_STARTS = 128  # Likewise, for all rows together.
_HINTS = 16  # For each start that is taken from them.
_QUIET = 4  # A search ends when so many climbs for each mode have found nothing new.
_WIDEST = 10  # Random starts reach this many units, or this many widths of the first mode.
_NARROW = 0.01  # The first frame of a start, in units, so that it can fit a narrow mode.
_NEGLIGIBLE = 1e-6  # A mode with less than this share of the heaviest one's mass is left out.
_COVER = 0.1  # The weight of a component that covers all modes, and what lies between them.


@np.errstate(all="ignore")
def find_modes(
    rng: np.random.Generator, rows: Integrands, total: int = _ALL_STARTS
) -> tuple[Integrands, Mixture]:
    """The rows with charts that suit them, and their modes, with the heaviest first.

    `total` rows share the work, so that a few are searched more thoroughly than many. Starts are of
    three kinds: the hints that the known modes explain least, and random points about the first
    mode and about the data.
    """
    centres, units = rows.chart.origin[:, None], rows.chart.bend[:, None]
    if not rows.integrand.shape.continuous:
        roots = np.eye(units.shape[2]) * units[..., None]
        return rows, Mixture.of(np.zeros((len(rows), 1)), centres, roots)
    rows, modes = first_mode(rows)
    if modes.size > DENSE:  # Without correlations, no climb gets near enough to tell modes apart.
        return rows, modes
    affordable = min(NUMBERS / modes.size / rows.integrand.cost, _ALL_STARTS)
    count = int(np.clip(affordable / total, *_STARTS))
    mean, widths = modes.means, np.linalg.norm(modes.roots, axis=3)
    # A narrow mode on the flank of a wide one shows only from close by.
    near = rng.normal(mean, 2 * widths, (len(rows), TILE, modes.size))
    candidates = np.hstack([hints(rng, rows, _HINTS * count), near])
    candidates = np.where(np.isfinite(candidates), candidates, mean)
    lowest = np.where(rows.kinds == BENT, mean - 2 * widths, -np.inf)  # Below lies underflow.
    heights, waiting, quiet = rows.values(candidates), np.arange(len(rows)), np.zeros(len(rows))
    for _ in counted(range(_QUIET * _MOST_MODES), "seeking modes", at_most=True):
        known, shape = take(modes, waiting), (2, len(waiting), count, modes.size)
        excess = heights[waiting] - _envelope(known, candidates[waiting])
        best = waiting[:, None], np.argsort(-excess, axis=1)[:, :count]
        levels = rng.permuted(np.indices(shape)[2] + rng.random(shape), axis=2) / count
        offsets = np.sinh(ndtri(levels) * np.arcsinh(_WIDEST) / 2)
        scattered = offsets * np.maximum(widths, units)[waiting] + [mean[waiting], centres[waiting]]
        starts = np.hstack([candidates[best], *np.maximum(scattered, lowest[waiting])])
        heights[best] = -np.inf
        new = climb(rows[waiting.repeat(3 * count)], starts.reshape(-1, modes.size), _NARROW)[1]
        new = Mixture(*(part.reshape(len(waiting), -1, *part.shape[2:]) for part in new))
        merged = _distinct(known.join(new))
        modes = modes.put(waiting, merged)
        quiet[waiting] = (merged.counts <= known.counts) * (quiet[waiting] + 3 * count)
        waiting = waiting[(quiet[waiting] < _QUIET * merged.counts) & ~_crowded(merged)]
        if not len(waiting):
            break
    return rows, modes


@np.errstate(all="ignore")
def covering(rows: Integrands, modes: Mixture) -> Mixture:
    """A normalised mixture from which to anneal. Several modes get one more that covers them."""
    # Laplace's masses are rough, so light modes get more than their share.
    log_masses = np.nan_to_num(modes.log_weights)
    weights = (softmax(log_masses, 1) + softmax(log_masses / 2, 1)) / 2
    if (modes.counts <= 1).all():
        return modes._replace(log_weights=np.log(weights))
    first, shares = modes.padded(1), np.isfinite(modes.log_weights) / modes.counts[:, None].clip(1)
    points, roots = first.whitened(modes.means), first.inverses @ modes.roots
    mean = shares[:, None, None] @ points
    offsets = (points - mean)[:, 0, ..., None]
    scatter = ((offsets * offsets.mT + roots @ roots.mT) * shares[..., None, None]).sum(1)
    cover = first.moved(0 * weights[:, :1], mean[:, 0], scatter[:, None] + np.eye(modes.size))
    # Where more modes exist than are held, particles bound for them would die out beside the rest.
    # So it is beside discrete cells, each state of which has modes of its own.
    crowded = _crowded(modes) | bool(rows.integrand.shape.discrete)
    share = np.where(crowded, 1, (modes.counts > 1) * _COVER)[:, None]
    log_weights = np.log(np.hstack([share, (1 - share) * weights]))
    return cover if (share == 1).all() else cover.join(modes)._replace(log_weights=log_weights)


def _crowded(modes: Mixture) -> np.ndarray:
    return modes.counts >= np.clip(_MODE_CELLS // modes.size**2, 2, _MOST_MODES)


def _envelope(modes: Mixture, points: np.ndarray) -> np.ndarray:
    """The log integrand at each row's points, if each mode were a Student t with its own peak."""
    return modes.log_density(points) - modes.log_peak


def _distinct(found: Mixture) -> Mixture:
    """The heaviest modes that stand a nat above what heavier ones explain."""
    rows, left = np.arange(len(found.means))[:, None], found.log_weights.copy()
    peaks, least = left - found.log_volumes, left.max(1, keepdims=True) + np.log(_NEGLIGIBLE)
    kept = found.padded(0)
    while not kept.means.size or (np.isfinite(left).any() and not _crowded(kept).any()):
        best = rows, left.argmax(1)[:, None]
        kept = kept.join(take(found, best)._replace(log_weights=left[best]))
        left[(peaks < _envelope(kept, found.means) + 1) | (left < least)] = left[best] = -np.inf
    return kept
