"""Kinks and jumps along lines, found from the numbers alone.

Across a panel of a line, the slopes must account for the change in value, and the curvatures for
the change in slope. Each round cuts the worst panel of each line into smaller ones. What a smooth
function leaves unexplained then vanishes quickly, and a break stays as large as it was.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

PANELS = 8
# The rounding of the model's own code is measured over panels this wide, this far from a break.
_CONTROL, _ASIDE = 1e-6, 2e-3
_MARGIN = 100  # By this factor a break must exceed what that rounding adds up to over a line.
_PERSISTS = 1 / 4  # A kink holds this share of the slope's change over the last panel but one.

# From some of the lines, and `PANELS` + 1 places on each: the value, the slope and the curvature of
# each term of a log density, with the axes (3, lines, places, terms).
Probe = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Break(IntEnum):
    NONE = 0
    KINK = 1
    JUMP = 2


@np.errstate(all="ignore")
def find_breaks(probe: Probe, remote: np.ndarray, rounds: int, least: float) -> np.ndarray:
    """For each term, its worst `Break` that is larger than `least`, on lines from 0 to 1.

    Along a `remote` line a break counts in proportion to the density there. The end of the density
    always does, since underflow makes such ends too.
    """
    lines, ends = np.arange(len(remote)), np.tile([0.0, 1.0], (len(remote), 1))
    top = np.full(len(remote), -np.inf)
    for _ in range(rounds):
        t = np.linspace(ends[:, 0], ends[:, 1], PANELS + 1, axis=1)
        terms = probe(lines, t)
        top = np.fmax(top, np.nan_to_num(terms[0].sum(2), nan=-np.inf, posinf=-np.inf).max(1))
        gaps, breaks = _gaps(t, terms.sum(3), top, remote[lines])
        worst = gaps.sum(0).argmax(1)
        own = np.flatnonzero(gaps.sum(0).max(1) > least)
        if not len(own):
            return np.zeros(terms.shape[3], int)
        pair = own[:, None], worst[own, None] + [0, 1]
        lines, top, ends = lines[own], top[own], t[pair]

    sides, slopes = terms[:2, *pair], terms[1, own].sum(2)
    whole = np.nan_to_num(np.abs(slopes[:, -1] - slopes[:, 0]), posinf=0)
    real = breaks[:, own, worst[own]] > least
    real[1] &= breaks[1, own, worst[own]] > _PERSISTS * whole
    # The end of the density counts as a step of one nat.
    steps = np.nan_to_num(np.abs(np.diff(sides.sum(3))[..., 0]), posinf=1)
    real &= steps > _MARGIN * _rounding(probe, lines, ends)
    changes = np.nan_to_num(np.abs(sides[:, :, 1] - sides[:, :, 0]))
    found = np.zeros(terms.shape[3], int)
    for order, kind in ((1, Break.KINK), (0, Break.JUMP)):
        found[changes[order, real[order]].argmax(1)] = kind
    return found


def _unexplained(t: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
    """What Hermite's rule leaves of the change in value and in slope, over each panel."""
    h, (values, slopes, curvatures) = np.diff(t), np.diff(derivatives)
    means = (derivatives[1:, :, 1:] + derivatives[1:, :, :-1]) / 2
    left = values - h * means[0] + h**2 * curvatures / 12, slopes - h * means[1]
    return np.nan_to_num(np.abs(left), posinf=0)


def _gaps(
    t: np.ndarray, derivatives: np.ndarray, top: np.ndarray, remote: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Those amounts, weighted by where they lie, and then the sizes of a jump and of a kink."""
    values, slopes = (np.stack([one[:, 1:], one[:, :-1]]) for one in derivatives[:2])
    walls = np.isneginf(values).any(0)
    level = np.where(remote[:, None] | walls, top[:, None], values.max(0))
    densities = np.nan_to_num(np.exp(values - level), posinf=0)
    gaps = densities.max(0) * _unexplained(t, derivatives)
    gaps[0] += walls * densities.max(0)
    # A kink or a pole changes the density too, but by no more than the slopes at the ends allow.
    steepest = np.nan_to_num(np.abs(densities * slopes), posinf=0).max(0)
    jumps = np.ptp(densities, axis=0) - 2 * np.diff(t) * steepest
    return gaps, np.stack([np.minimum(gaps[0], jumps), gaps[1]])


def _rounding(probe: Probe, lines: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """What is unexplained beside each line's panel, as a rate. Rounding makes steps everywhere."""
    sides = np.add.outer(ends + np.array([-_ASIDE, _ASIDE]), [0, _CONTROL])
    t = np.tile(sides.reshape(-1, 4), PANELS)[:, : PANELS + 1]
    return _unexplained(t, probe(lines, t).sum(3))[..., [0, 2]].max(2) / _CONTROL
