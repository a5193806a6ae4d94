"""The sandwich covariance H⁻¹VH⁻¹, within the span of some columns of θ-space.

H is the Hessian of the objective, which is known only by its products with those columns. V is the
covariance of the sum of the rows' gradients, which allows for their dependence. Both are taken on
every row, a piece of the table at a time.

Anything that is sampled is measured twice, on independent chains. The product of one *replicate*
with the other is free of Monte Carlo noise, and their difference measures it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import eigh

from sm_latent._linear import root_of, triangle
from sm_latent._numbers import random_key, resolution
from sm_latent._progress import counted
from sm_latent.errors import Finding
from sm_latent.estimating import Stats, Sweep
from sm_latent.inference._shared import TINY
from sm_latent.inference.lone import lone_directions
from sm_latent.inference.serial import serial_findings

ROUGH = 0.1  # A relative Monte Carlo error of a standard error that is worth a note,
_TARGET = 0.025  # and the one that is aimed for, from each of V and H.
ROW_VISITS = 100_000  # The budget for each of them, which is four times this while it is rough,
_MOST_REPEATS = 64  # and likewise the most passes over a small table.
_POSTERIOR_PAIRS = 2  # Of sampled Hessians. They leave a deviation uncertain by a few per cent.
_UNCURVED_SHARE = 0.01  # Of a quantity's slopes, that may lie along directions with no curvature.
_LONE_SHARE = 0.1  # Likewise along those that rest on one cluster. That is 1% of its variance.
_PIECE_CELLS, _PIECE_ROWS = 1 << 23, 5000  # The gradients held at once, and their fewest rows.
_BLOCK = 512  # Quantities whose errors are taken at a time.
_NONE = np.zeros((0, 0))


class Sandwich(NamedTuple):
    """The covariance of the `free` entries of an estimate `theta`, and where it does not hold.

    A quantity with the slopes j in them has the standard error |j·root|, which keeps its digits
    however collinear they are. It fails if |j·flat| > |j·flat_tolerance|, and likewise for the
    `uncurved` and the `lone` directions. Matrices that are not needed are empty.
    """

    theta: np.ndarray
    free: np.ndarray
    root: np.ndarray
    step: np.ndarray  # Newton's, towards the minimum of the objective without its penalty.
    noise_root: np.ndarray = _NONE  # Likewise for the error that Monte Carlo noise adds.
    error: np.ndarray | float = 0.0  # The relative Monte Carlo error of each standard error.
    flat: np.ndarray = _NONE
    flat_tolerance: np.ndarray = _NONE
    uncurved: np.ndarray = _NONE
    uncurved_tolerance: np.ndarray = _NONE
    lone: np.ndarray = _NONE
    lone_tolerance: np.ndarray = _NONE
    df: float = np.inf
    lags: int | None = None
    visits: int = 1  # To a row, of those behind `step`.
    debiased: bool = False  # Whether `theta` is a penalised estimate after its Newton step.
    findings: tuple[Finding, ...] = ()

    @property
    def variances(self) -> np.ndarray:
        """Those of the free entries. None is quite zero, so that they can serve as weights."""
        return np.einsum("ij,ij->i", self.root, self.root).clip(TINY)

    def failures(self, slopes: sparse.csr_array) -> dict[str, np.ndarray]:
        """Which quantities lean on directions in which it does not hold."""
        kinds = {
            "not identified": (self.flat, self.flat_tolerance),
            "no clear curvature": (self.uncurved, self.uncurved_tolerance),
            "one cluster or row": (self.lone, self.lone_tolerance),
        }
        return {note: lengths(slopes, a) > lengths(slopes, b) for note, (a, b) in kinds.items()}

    def scaled(self, variance: float, noise: float) -> "Sandwich":
        return self._replace(
            root=self.root * variance**0.5, noise_root=self.noise_root * noise**0.5
        )


class NotFinite(ArithmeticError):
    """The objective's derivatives are not finite at the estimate."""


class Span(NamedTuple):
    """Columns of θ-space along which H is about I, and what a step along each does."""

    basis: np.ndarray
    entries: np.ndarray  # To the entries whose covariance is wanted.
    penalty: np.ndarray | float  # The Hessian of a penalty between the columns.


def sandwich(
    sweep: Sweep, theta: np.ndarray, stats: Stats, span: Span, key: np.ndarray
) -> Sandwich:
    """With the noise of one visit to one row. `stats` are those of all rows, with no penalty.

    Visits and Hessians are doubled until their noise hardly moves a standard error.
    """
    rows, size, dependence = sweep.count, span.basis.shape[1], sweep.table.unit_dependence
    pieces = dependence.pieces(rows, max(_PIECE_CELLS // max(size, 1), _PIECE_ROWS))

    @lru_cache(1)
    def gradients(piece: int, visits: int) -> np.ndarray:
        """With the axes (row, replicate, column), and about their mean."""
        own, sizes = sweep.on_rows(pieces[piece]), sweep.shares.size[pieces[piece], None, None]
        keys = [random_key(*key, piece, visits, number) for number in range(2 - sweep.exact)]
        found = [own.row_gradients(theta, visits, one, span.basis).mean(0) for one in keys]
        # `dependence` gives each its share, but for a factor that makes the mean one over rows.
        centred = finite(np.stack(found, 1)) - sizes * (stats.gradient @ span.basis)
        return sweep.shares.share.mean() * centred

    passes = min(ROW_VISITS / (2 * rows), _MOST_REPEATS)
    pairs = min(ROW_VISITS / (2 * sweep.hessian_cost(size + 1)), passes)
    hessians: list[np.ndarray] = []
    more, visits = 1, 2 - sweep.exact
    while True:
        for _ in counted(range(more), "Hessian"):
            own = random_key(*key, len(hessians))
            found = sweep.hessians(theta, span.basis, own, not np.any(span.penalty))
            hessians += [finite(one + one.T) / 2 + span.penalty for one in found]
        axes, uncurved = _inverse_root(hessians)
        slopes = span.entries @ axes
        influence, first = slopes @ axes.T / rows, gradients(0, visits).mean(1)  # Of a gradient.
        settled = dependence.settled(first @ influence.T) if dependence.lags else dependence
        serial = serial_findings(first) if dependence.independent and not dependence.counted else []
        terms = (gradients(piece, visits) for piece in counted(range(len(pieces)), "piece"))
        inner, meat = _meat(settled.streamed_sums(pieces, terms), influence, sweep.exact)
        root = influence @ inner.T
        variances = (root**2).sum(1).clip(TINY**0.5)
        # So many windows share each row's noise.
        meat = np.sqrt((1 + int(settled.lags or 0)) * meat) / (2 * variances)
        bread = 0 * meat
        if not sweep.exact:  # To first order, a change δH moves a variance by -2 H⁻¹ δH C.
            left, right = rows * influence, root @ inner @ axes @ axes.T / rows
            shifts = [(left @ one * right).sum(1) for one in hessians]
            bread = np.std(shifts, 0, ddof=1) / np.sqrt(len(hessians)) / variances

        worst = max(bread.max(initial=0), ROUGH * bool(uncurved.size))
        more = len(hessians) // 2 * _is_worth_doubling(worst, len(hessians) / 2 / pairs)
        if len(hessians) == 2 and worst > _TARGET / 5:  # Two can agree roughly by chance.
            more = 1
        doubled = _is_worth_doubling(meat.max(initial=0), visits / passes)
        if sweep.exact or not (more or doubled):
            break
        visits *= 1 + doubled

    lone = lone_directions(
        lambda piece: gradients(piece, visits).mean(1) @ axes, pieces, dependence
    )
    noise = stats.roots.noise[: (not sweep.exact) * len(stats.roots.noise)] @ span.basis
    return Sandwich(
        theta,
        np.ones(len(root), bool),
        root,
        step=-rows * influence @ (stats.gradient @ span.basis),
        noise_root=rows * np.sqrt(stats.visits) * influence @ noise.T,
        error=np.hypot(meat, bread),
        uncurved=span.entries @ uncurved,
        uncurved_tolerance=_UNCURVED_SHARE * slopes if uncurved.size else _NONE,
        lone=slopes @ lone,
        lone_tolerance=_LONE_SHARE * slopes if lone.size else _NONE,
        df=float(settled.degrees_of_freedom(rows)),
        lags=settled.lags,  # type: ignore[arg-type]
        visits=rows * stats.visits,
        findings=(*settled.findings(), *serial),
    )


def normal_approximation(
    sweep: Sweep, theta: np.ndarray, stats: Stats, span: Span, key: np.ndarray
) -> Sandwich:
    """The same for a posterior, whose covariance is the inverse of its own Hessian."""
    hessians = [
        finite(one + one.T) / 2 + span.penalty
        for number in counted(range(1 if sweep.exact else _POSTERIOR_PAIRS), "Hessian")
        for one in sweep.hessians(theta, span.basis, random_key(*key, number), False)
    ]
    axes, uncurved = _inverse_root(hessians)
    slopes = span.entries @ axes
    moves = slopes @ axes.T
    shifts = [(moves @ one * moves).sum(1) / (slopes**2).sum(1).clip(TINY) for one in hessians]
    noise = stats.roots.noise[: (not sweep.exact) * len(stats.roots.noise)] @ span.basis
    return Sandwich(
        theta,
        np.ones(len(slopes), bool),
        slopes / np.sqrt(sweep.table.total),
        step=np.zeros(len(slopes)),
        noise_root=np.sqrt(stats.visits) * moves @ noise.T,
        error=np.std(shifts, 0) / np.sqrt(4 * len(hessians)),
        uncurved=span.entries @ uncurved,
        uncurved_tolerance=_UNCURVED_SHARE * slopes if uncurved.size else _NONE,
    )


def lengths(slopes: sparse.csr_array, columns: np.ndarray) -> np.ndarray:
    """|j·columns| for each row j of `slopes`."""
    found = np.zeros(slopes.shape[0])
    for start in range(0, len(found) if columns.size else 0, _BLOCK):
        part = slice(start, start + _BLOCK)
        found[part] = np.linalg.norm(slopes[part] @ columns, axis=1)
    return found


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NotFinite
    return values


def _inverse_root(hessians: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Columns A with AAᵀ = H⁻¹ where H curves upwards beyond its noise, and the others."""
    count = len(hessians)
    values, turns = eigh(sum(hessians) / count, driver="evd")
    noise = 0.0
    if count > 1:
        noise = np.std([(one @ turns * turns).sum(0) for one in hessians], 0, ddof=1) / count**0.5
    curved = values > 3 * noise + np.sqrt(resolution())
    return turns[:, curved] / np.sqrt(values[curved]), turns[:, ~curved]


def _meat(
    sums: Iterator[np.ndarray], influence: np.ndarray, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The root of V, from the sums over blocks of rows with the axes (block, replicate, column),
    and the Monte Carlo variance that it leaves in each entry's variance."""
    total, doubt = np.zeros((influence.shape[1],) * 2), np.zeros(len(influence))
    for part in sums:
        if exact:
            total = triangle(total, part[:, 0])
            continue
        first, second = part.swapaxes(0, 1)
        total += (first.T @ second + second.T @ first) / 2
        doubt += (((first @ influence.T) ** 2 - (second @ influence.T) ** 2) ** 2).sum(0) / 4
    # A product of two replicates need not be positive.
    return total if exact else root_of(total), doubt


def _is_worth_doubling(error: float, spent: float) -> bool:
    return bool(error > _TARGET and 2 * spent <= (4 if error > ROUGH / np.sqrt(2) else 1))
