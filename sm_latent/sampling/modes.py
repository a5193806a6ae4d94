"""The modes of each row's posterior, found by Newton's method from many starts.

For a row with no x, that posterior is the model itself at the row's covariates.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp, ndtri

from sm_latent._jax import compiled, inlined
from sm_latent._numbers import as_float
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.model import Joint, Params
from sm_latent.posterior.bend import choose_bend
from sm_latent.posterior.frame import Frame, usable
from sm_latent.posterior.refinement import refine, unit_frame
from sm_latent.sampling.reference import student_kernel

MOST_MODES = 15
_STARTS = 6  # In a round, at random. As many again are the hints that are least explained.
_QUIET, _ROUNDS = 3, 48  # A search ends after so many rounds a mode have found nothing new.
_WIDEST = 10  # Starts reach this many times as far as the data or the first mode's width.
_NARROW = 0.01  # The first frame of a start, so that it can fit a narrow mode.
# Frames are fitted to this power of the density. Under heavy tails they would widen for ever.
_POWER = 4
_UPDATES, _BEND_UPDATES = 48, 8  # A frame at most triples in one, so it can reach 10¹⁵.
_FITS = 0.05  # The misfit at which a frame is left alone.
_NEW = 1.0  # A mode is new if it stands this many nats above what the others explain,
_NEGLIGIBLE = 1e-4  # and has more than this share of the largest one's mass.
_UNSEEN = 0.01  # The share of mass that a quiet round may add, or that may be left out.
_NUMBERS = 1 << 23  # About the most that one compiled call computes in an update.


class Modes(NamedTuple):
    """Gaussians with the axes (rows, modes, …), heaviest first. Unused ones have no mass.

    Only the coordinates that are integrated along a line count: elsewhere they are standard.
    """

    log_mass: np.ndarray
    log_peak: np.ndarray
    centres: np.ndarray
    roots: np.ndarray


class Search(NamedTuple):
    """`unfinished` marks rows that may have more modes than were found."""

    modes: Modes
    bend: np.ndarray
    unfinished: np.ndarray


class _Climbed(Joint):
    """A joint whose frames go to its very modes, and keep correlations wherever they can."""

    @classmethod
    def of(cls, joint: Joint) -> "_Climbed":
        return replace(cls(**vars(joint)), smooth=False, band=None)

    @property
    def full_frame(self) -> bool:
        affordable = self.size * (self.cost + self.size) <= 8 * _NUMBERS
        return super().full_frame or (affordable and not self.separable)


def find_modes(
    rng: np.random.Generator,
    joint: Joint,
    params: Params,
    rows: Row,
    line: np.ndarray,
    hints: np.ndarray,
) -> Search:
    """`line` marks each row's coordinates that count. `hints` are values of u, or NaN in part."""
    count, size = line.shape
    climb = partial(_climb_all, joint, params)
    bend = np.ones((count, size))
    start = np.nan_to_num(hints[:, 0]) if hints.size else 0 * bend
    first, log_peak, bend = climb(rows, start, 1.0, bend, True)
    widths = first.root if first.root.ndim == 2 else np.linalg.norm(first.root, axis=2)
    lowest = np.where(joint.bent, first.mean - 2 * widths, -np.inf)  # Below lies underflow.
    modes, dropped = _distinct(
        Modes(*(a[:, None] for a in _gaussians(first, log_peak, line))), line
    )
    if not (joint.separable or _Climbed.of(joint).full_frame):
        # Without correlations no climb gets near enough to tell one mode from another.
        return Search(modes, bend, dropped)
    if hints.size:  # A narrow mode on the flank of a wide one shows only from close by.
        around = first.mean[:, None] + 2 * widths[:, None] * rng.standard_normal(hints.shape)
        hints = np.hstack([np.where(np.isnan(hints), first.mean[:, None], hints), around])
        at_hints = _batched(partial(_evaluate, joint, params), 16, *rows, hints, bend)

    waiting, quiet = np.arange(count), np.zeros(count)
    for _ in counted(range(_ROUNDS), "seeking modes", at_most=True):
        known, shape = Modes(*(a[waiting] for a in modes)), (len(waiting), _STARTS, size)
        levels = rng.permuted(np.indices(shape)[1] + rng.random(shape), axis=1) / _STARTS
        offsets = np.sinh(ndtri(levels) * np.arcsinh(_WIDEST) / 2)
        starts = first.mean[waiting, None] + np.maximum(widths[waiting, None], 1) * offsets
        starts = np.maximum(starts, lowest[waiting, None])
        if hints.size:
            excess = at_hints[waiting] - _explained(known, hints[waiting], line[waiting])
            best = waiting[:, None], np.argsort(-excess, axis=1)[:, :_STARTS]
            starts, at_hints[best] = np.hstack([starts, hints[best]]), -np.inf
        own = np.repeat(waiting, starts.shape[1])
        some = Row(rows.x[own], rows.c[own])
        frame, log_peak, _ = climb(some, starts.reshape(-1, size), _NARROW, bend[own], False)
        pairs = zip(known, _gaussians(frame, log_peak, line[own]), strict=True)
        both = (np.hstack([a, b.reshape(len(a), -1, *a.shape[2:])]) for a, b in pairs)
        merged, dropped[waiting] = _distinct(Modes(*both), line[waiting])
        for whole, part in zip(modes, merged, strict=True):
            whole[waiting] = part
        found = np.isfinite(merged.log_mass).sum(1)
        gained = logsumexp(merged.log_mass, 1) - logsumexp(known.log_mass, 1) > _UNSEEN
        quiet[waiting] = np.where(gained & (found > 1), 0, quiet[waiting] + 1)
        waiting = waiting[(quiet[waiting] < _QUIET * (found - 1)) & ~dropped[waiting]]
        if not len(waiting):
            break
    return Search(modes, bend, dropped | np.isin(np.arange(count), waiting))


def _explained(modes: Modes, points: np.ndarray, line: np.ndarray) -> np.ndarray:
    """The log density at each row's points, if each mode were a Student t with its peak."""
    total = np.full(points.shape[:2], -np.inf)
    for place in np.flatnonzero(np.isfinite(modes.log_mass).any(0)):
        log_mass, log_peak, centre, root = (part[:, place, None] for part in modes)
        white = (points * line[:, None] - centre) @ np.linalg.inv(root[:, 0]).mT
        kernel = student_kernel((white**2).sum(2), line.sum(1, keepdims=True), np)
        total = np.logaddexp(total, np.where(np.isfinite(log_mass), log_peak + kernel, -np.inf))
    return total


def square_root(factor: np.ndarray) -> np.ndarray:
    """A square L with LLᵀ = factor · factorᵀ, found without squaring the condition number."""
    return np.linalg.qr(factor.mT).R.mT


def _gaussians(frame: Frame, log_peak: np.ndarray, line: np.ndarray) -> Modes:
    eye = np.eye(line.shape[1])
    whole = frame.root[:, None] * eye if frame.root.ndim == 2 else frame.root
    root = square_root(np.concatenate([whole * line[..., None], eye * ~line[..., None]], axis=2))
    log_volume = np.linalg.slogdet(root)[1]
    valid = np.isfinite(log_volume + log_peak) & np.isfinite(frame.mean).all(1)
    return Modes(
        np.where(valid, log_peak + log_volume, -np.inf),
        np.where(valid, log_peak, -np.inf),
        np.where(valid[:, None] & line, frame.mean, 0),
        np.where(valid[:, None, None], root, eye),
    )


def _distinct(found: Modes, line: np.ndarray) -> tuple[Modes, np.ndarray]:
    """The heaviest modes that heavier ones do not explain, and which rows have too many."""
    rows, left = np.arange(len(line)), found.log_mass.copy()
    explained, picks = np.full(left.shape, -np.inf), np.zeros((len(line), MOST_MODES), int)
    log_mass, heaviest = np.full(picks.shape, -np.inf), left.max(1, keepdims=True)
    for place in range(MOST_MODES):
        best = picks[:, place] = left.argmax(1)
        log_mass[:, place] = left[rows, best]
        picked = Modes(*(part[rows, best, None] for part in found))
        explained = np.logaddexp(explained, _explained(picked, found.centres, line))
        left[
            (found.log_peak < explained + _NEW) | (left < heaviest + np.log(_NEGLIGIBLE))
        ] = -np.inf
        left[rows, best] = -np.inf
        if np.isneginf(left).all():
            break
    kept = Modes(log_mass, *(part[rows[:, None], picks] for part in found[1:]))
    return kept, left.max(1) > logsumexp(log_mass, 1) + np.log(_UNSEEN)


def _climb_all(
    joint: Joint, params: Params, rows: Row, starts: Any, scale: float, bend: Any, adapt: bool
) -> tuple[Frame, np.ndarray, np.ndarray]:
    each = (joint.cost + joint.size**2) * (
        2 * joint.size + 8 if _Climbed.of(joint).full_frame else 16
    )
    size = min(256, 1 << max(_NUMBERS // each, 1).bit_length() - 1)
    climb = partial(_climb, joint, params, np.bool_(adapt), as_float(scale))
    return _batched(climb, size, *rows, starts, bend)


def _batched(function: Any, size: int, *arrays: np.ndarray) -> Any:
    """`function` in batches of one size, with its results in double precision."""
    count, results = len(arrays[0]), []
    for start in range(0, count, size):
        own = np.resize(np.arange(start, min(start + size, count)), size)
        results.append(function(*as_float([array[own] for array in arrays])))
    return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float)[:count], *results)


@compiled
def _evaluate(joint: Joint, params: Params, *batch: Array) -> Array:
    def row(x: Array, c: Array, u: Array, bend: Array) -> Array:
        return jax.vmap(lambda u: usable(joint.given(c)(params, x, u, bend)))(u)

    return jax.vmap(row)(*batch)


@compiled
def _climb(
    joint: Joint, params: Params, adapt: Array, scale: Array, *batch: Array
) -> tuple[Frame, Array, Array]:
    """Each start's frame, the log joint at its centre, and its bend, which may `adapt`."""
    joint = _Climbed.of(joint)

    def one(x: Array, c: Array, start: Array, bend: Array) -> Any:
        log_joint = partial(joint.given(c), params, x)

        @inlined
        def update(state: Any) -> Any:
            count, frame, bend, _ = state
            bending = adapt & any(joint.bent) & (count < _BEND_UPDATES)
            if any(joint.bent):
                change = jnp.log(choose_bend(joint, log_joint, frame.mean, bend) / bend)
                bend *= jnp.exp((bending & (count > 0)) * jnp.nan_to_num(change).clip(-2, 2))
            damping = jnp.where(count % 3 == 2, 0.5, 1)  # Full steps alone can cycle.
            frame, misfit = refine(joint, lambda u: _POWER * log_joint(u, bend), frame, damping)
            return count + 1, frame, bend, bending | (misfit > _FITS)

        frame = Frame(start, scale * unit_frame(joint).root)
        state = jnp.array(0), frame, bend, jnp.array(True)
        _, frame, bend, _ = jax.lax.while_loop(lambda s: s[3] & (s[0] < _UPDATES), update, state)
        return (
            frame._replace(root=frame.root * _POWER**0.5),
            usable(log_joint(frame.mean, bend)),
            bend,
        )

    return jax.vmap(one)(*batch)
