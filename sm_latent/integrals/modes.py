"""All the modes of each row's integrand, by climbing from many starts."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from sm_latent._progress import counted
from sm_latent.integrals.climbing import DENSE, climb, first_mode
from sm_latent.integrals.hints import hints
from sm_latent.integrals.integrand import BENT, NUMBERS, TILE, Integrands, take
from sm_latent.integrals.mixture import Mixture

_MOST_MODES, _MODE_CELLS = 64, 1 << 16  # That a row may have, and the most numbers in their roots.
_STARTS = 2, 32  # Of each of three kinds in a round: for each of many rows, and for a single one.
_HINTS = 16  # For each start that is taken from them.
_QUIET = 4  # A search ends when so many climbs for each mode have found nothing new.
_WIDEST = 10  # Random starts reach this many units, or this many widths of the first mode.
_NARROW = 0.01  # The first frame of a start, in units, so that it can fit a narrow mode.
_NEGLIGIBLE = 1e-6  # A mode with less than this share of the heaviest one's mass is left out.
_COVER = 0.1  # The weight of a component that covers all modes, and what lies between them.


class Modes(NamedTuple):
    """The charts of some rows, and each row's modes in its continuous coordinates.

    The heaviest comes first. Rows that are `crowded` have more than can be held, and `hints` show
    where the others may be.
    """

    rows: Integrands
    mixture: Mixture
    crowded: np.ndarray
    hints: np.ndarray

    def base(self) -> Mixture:
        """A normalised mixture that covers all coordinates, from which to anneal."""
        modes, chart = self.mixture, self.rows.chart
        found, first = np.isfinite(modes.log_weights), modes.padded(1)
        several = self.crowded | (found.sum(1) > 1)
        # Laplace's masses are rough, so light modes get more than their share.
        weights = sum(softmax(np.nan_to_num(modes.log_weights) / power, 1) for power in (1, 2)) / 2
        if several.any():
            shares = np.hstack([found, self.crowded[:, None] & np.ones(self.hints.shape[1], bool)])
            points = first.whitened(np.hstack([modes.means, self.hints]))
            shares = (shares / shares.sum(1, keepdims=True).clip(1))[:, None, :, None]
            mean, roots = (shares * points).sum(2), first.inverses @ modes.roots
            offsets = np.sqrt(shares) * (points - mean[:, :, None])
            within = (roots @ roots.mT * weights[..., None, None]).sum(1, keepdims=True)
            cover = first.moved(0 * weights[:, :1], mean, offsets.mT @ offsets + within)
            # Beside the modes that were found, particles bound for the others would die out.
            share = np.where(self.crowded, 1, several * _COVER)[:, None]
            modes, weights = cover.join(modes), np.hstack([share, (1 - share) * weights])
        size, count = modes.size, self.rows.integrand.shape.discrete
        discrete = np.broadcast_to(chart.origin[:, None, size:], (*weights.shape, count))
        roots = np.pad(modes.roots, [(0, 0), (0, 0), (0, count), (0, count)])
        roots += np.diag(np.arange(size + count) >= size)
        whole = Mixture.of(np.log(weights), np.dstack([modes.means, discrete]), roots)
        return whole.padded(1 if self.crowded.all() else weights.shape[1])


def find_modes(rng: np.random.Generator, rows: Integrands, total: int) -> Modes:
    """`total` rows share the work, so that a few are searched more thoroughly than many."""
    size, crowded = rows.integrand.shape.continuous, np.zeros(len(rows), bool)
    if not size:
        none = np.zeros((len(rows), 1, 0))
        return Modes(
            rows, Mixture.of(none.sum(2), none, none[..., None] * none[:, None]), crowded, none
        )
    centres, units = rows.chart.origin[:, None], rows.chart.bend[:, None]
    rows, modes = first_mode(rows)
    if size > DENSE:  # Without correlations, no climb gets near enough to tell modes apart.
        return Modes(rows, modes, crowded, modes.means)
    count = int(
        np.clip(min(NUMBERS / size / rows.integrand.cost, _STARTS[1] * 4) / total, *_STARTS)
    )
    mean, widths = centres.copy(), units.copy()
    mean[..., :size], widths[..., :size] = modes.means, np.linalg.norm(modes.roots, axis=3)
    hinted = hints(rng, rows, _HINTS * count)
    hinted = np.where(np.isfinite(hinted), hinted, mean)
    # A narrow mode on the flank of a wide one shows only from close by.
    candidates = np.hstack([hinted, rng.normal(mean, 2 * widths, (len(rows), TILE, mean.shape[2]))])
    heights, most = rows.values(candidates), int(np.clip(_MODE_CELLS // size**2, 2, _MOST_MODES))
    lowest = np.where(rows.kinds == BENT, mean - 2 * widths, -np.inf)  # Below lies underflow.
    waiting, quiet = np.arange(len(rows)), np.zeros(len(rows))
    for _ in counted(range(_QUIET * most), "seeking modes", at_most=True):
        known, shape = take(modes, waiting), (2, len(waiting), count, mean.shape[2])
        excess = heights[waiting] - _envelope(known, candidates[waiting, :, :size])
        best = waiting[:, None], np.argsort(-excess, axis=1)[:, :count]
        levels = rng.permuted(np.indices(shape)[2] + rng.random(shape), axis=2) / count
        offsets = (
            np.sinh(ndtri(levels) * np.arcsinh(_WIDEST) / 2) * np.maximum(widths, units)[waiting]
        )
        scattered = np.stack([mean, centres])[:, waiting] + offsets
        starts = np.hstack([candidates[best], *np.maximum(scattered, lowest[waiting])])
        heights[best], own = -np.inf, rows[waiting.repeat(3 * count)]
        new = climb(own, starts.reshape(len(own), -1), _NARROW)[2]
        new = Mixture(*(part.reshape(len(waiting), -1, *part.shape[2:]) for part in new))
        merged, crowded[waiting] = _distinct(known.join(new), most)
        modes = modes.put(waiting, merged)
        before, found = (np.isfinite(one.log_weights).sum(1) for one in (known, merged))
        quiet[waiting] = (found <= before) * (quiet[waiting] + 3 * count)
        waiting = waiting[(quiet[waiting] < _QUIET * found) & ~crowded[waiting]]
        if not len(waiting):
            break
    return Modes(rows, modes, crowded, hinted[..., :size])


def _envelope(modes: Mixture, points: np.ndarray) -> np.ndarray:
    """The log integrand at each row's points, if each mode were a Student t with its own peak."""
    standard = Mixture.of(np.zeros(1), np.zeros((1, modes.size)), np.eye(modes.size)[None])
    return modes.log_density(points) - standard.log_parts(standard.means)


def _distinct(found: Mixture, most: int) -> tuple[Mixture, np.ndarray]:
    """The heaviest modes that stand a nat above what heavier ones explain, and if more are left."""
    rows, left = np.arange(len(found.means))[:, None], found.log_weights.copy()
    peaks, least = left - found.log_volumes, left.max(1, keepdims=True) + np.log(_NEGLIGIBLE)
    explained, kept = np.full(left.shape, -np.inf), []
    while len(kept) < most and not (kept and np.isneginf(left).all()):
        best = rows, left.argmax(1)[:, None]
        kept.append(take(found, best)._replace(log_weights=left[best]))
        explained = np.logaddexp(explained, _envelope(kept[-1], found.means))
        left[(peaks < explained + 1) | (left < least)] = left[best] = -np.inf
    return Mixture(*map(np.hstack, zip(*kept, strict=True))), np.isfinite(left).any(1)
