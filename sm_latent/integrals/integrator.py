"""`integrate`: weighted points for what each row lacks, by the first method that applies.

What the model has peeled is gone before this begins. Few states are summed, and one or two
continuous unknowns take the trapezoid rule. The nodes, and the lists of counts, grow until the
error is small. A Gaussian joint that needs more gets weighted points in its orthant. A row for
which nodes or points would grow too many is annealed, as are all the others.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_latent._numbers import as_float, random_key
from sm_latent._progress import counted
from sm_latent.data import Row
from sm_latent.frontends import BoundModel
from sm_latent.integrals.annealing import anneal
from sm_latent.integrals.climbing import sheared
from sm_latent.integrals.integrand import TILE, Integrand, Integrands, batch_size, shapes, take
from sm_latent.integrals.mixture import Mixture, resample
from sm_latent.integrals.modes import covering, find_modes
from sm_latent.integrals.orthant import weighted_points
from sm_latent.integrals.rule import MOST_AXES, apply_rule
from sm_latent.integrals.tails import is_infinite
from sm_latent.model import Params

ERROR = 0.05  # In nats: what annealing aims at by default. The weights are then worth 400 draws.
RULE_ERROR = 2e-3  # The largest bound on a rule's error at which it is used.
# A row may have this many states and nodes, which is about what annealing it costs. A few rows may
# share the second number.
_ROW_NODES, _ALL_NODES = 1 << 14, 1 << 18
_LEVELS = 5  # The doublings of the nodes for which a batch has room.
_SHIFT = 0.05  # In widths. It is about the spacing of nodes that resolve a kink.
_DEGENERATE = 0.25  # The error at which a row's weights are worth about 15 draws.
_HIDDEN = 0.003  # The share of mass within rounding of a boundary that an error would conceal.
_UNSEEN = 1e-6  # The most mass in the last quarter of a count's list,
_STRETCH = 4  # which otherwise grows by this factor.
# In an orthant, a few rows share so many points, and each draw is picked from so many at least.
_ALL_POINTS, _SURPLUS = 1 << 13, 4
_MORE_POINTS = np.array([1, 4, 16])  # The multiples of those that are tried,
_POINT_NUMBERS = 1 << 25  # while they hold no more numbers than these.


class Status(IntEnum):
    SOUND = 0
    IN_DOUBT = 1
    INFINITE = 2  # Or it has no mass.


class Integral(NamedTuple):
    """For the rows at `places`: points whose weights add up to the integral, its error in nats,
    and its status. The nodes of a rule have `log_volumes` and `modes`, and particles do not."""

    places: np.ndarray
    rows: Integrands
    points: np.ndarray
    log_weights: np.ndarray
    errors: np.ndarray
    status: np.ndarray
    log_volumes: np.ndarray | None = None
    modes: Mixture | None = None

    @property
    def log_mass(self) -> np.ndarray:
        return logsumexp(self.log_weights, 1)

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """With a point for each state of the sum: its share of the mass, and its completed row."""
        terms, x, _ = self.rows.cells(self.points)
        within = softmax(np.nan_to_num(terms, nan=-np.inf), 2)
        shares = np.nan_to_num(softmax(self.log_weights, 1)[..., None] * within)
        return shares.reshape(len(x), -1), x.reshape(len(x), -1, x.shape[-1])


@np.errstate(all="ignore")
def _judged(found: Integral, infinite: np.ndarray) -> Integral:
    """With the status that its points show. A list of counts that ends too soon has no bound."""
    bound, gaps, mass = found.rows.bound, found.rows.integrand.gaps, found.log_mass
    holes, columns = np.isnan(found.rows.chart.x), bound.columns
    listed = holes & (gaps.lengths > 1) & (gaps.lower + gaps.lengths <= columns.support.upper)
    listed, bounded = listed & (gaps.states > 1), holes & bound.filled & columns.support.bounded
    hidden = unseen = np.zeros(len(mass))
    if (listed | bounded).any():
        shares, x = found.cells()
        rounded = columns.unresolved(columns.natural(x)) & bounded[:, None]
        far = (x - gaps.lower >= 0.75 * gaps.lengths) & listed[:, None]
        hidden, unseen = ((shares[:, None] @ marked).max((1, 2)) for marked in (rounded, far))
    # A list that has no mass at all may end before the mass begins.
    short = (unseen > _UNSEEN) | np.isneginf(mass) & listed.any(1)
    # A row that lacks nothing may have any density.
    lost = ~np.isfinite(mass) & (holes.any(1) | bool(found.rows.integrand.size))
    doubtful = (hidden > _HIDDEN) | ~(found.errors < _DEGENERATE)
    tests = [infinite | lost | (hidden > 0.5), doubtful]
    return found._replace(
        errors=np.select([infinite, short], [0, np.inf], np.nan_to_num(found.errors)),
        status=np.select(tests, [Status.INFINITE, Status.IN_DOUBT], Status.SOUND),
    )


class Placement(NamedTuple):
    """All that it takes to lay an exact integral's nodes again, in far less memory than they."""

    places: np.ndarray
    rows: Integrands
    modes: Mixture
    nodes: int  # Along each axis.

    @classmethod
    def of(cls, found: Integral) -> "Placement":
        assert found.modes
        each = found.points.shape[1] / found.modes.means.shape[1]
        return cls(
            found.places, found.rows, found.modes, round(each ** (1 / max(found.modes.size, 1)))
        )

    def shifted(self, rng: np.random.Generator) -> "Placement":
        """So that no node lies at a mode, which may be a kink, in every row alike."""
        offsets = self.modes.roots @ rng.normal(0, _SHIFT, (*self.modes.means.shape, 1))
        return self._replace(modes=self.modes._replace(means=self.modes.means + offsets[..., 0]))

    def at(self, params: Params, infinite: np.ndarray | None = None) -> Integral:
        rows = replace(self.rows, params=as_float(params))
        (_, points, log_volumes), *terms = apply_rule(rows, self.modes, self.nodes)
        found = Integral(
            self.places, rows, points, terms[0], terms[1], self.places, log_volumes, self.modes
        )
        return _judged(found, self.places < 0 if infinite is None else infinite)


def is_within_reach(bound: BoundModel, level: int = 0) -> bool:
    """Whether the integral over all that is left of an empty row needs no annealing.

    Each `level` doubles its nodes, and the length of each list of counts.
    """
    axes = len(bound.flattened.blank[0]) + bound.filled.sum()
    nodes = bound.gaps(stretch=2**level).count(np.full(bound.layout.width, np.nan))
    nodes *= float(TILE) ** axes * 2 ** (level * bool(axes))
    return bool(axes <= MOST_AXES and nodes <= (_ROW_NODES if bound.layout.given else _ALL_NODES))


def integrate(
    bound: BoundModel,
    params: Params,
    rows: Row,
    seed: int,
    tolerance: float = ERROR,
    *,
    exact: bool = True,
    annealed: bool = True,
    draws: np.ndarray | None = None,
) -> Iterator[Integral]:
    """Some of the rows at a time, in any order. Rows that neither method serves are left out.

    `exact` and `annealed` allow each method. A row that is to give so many `draws` is annealed
    unless it is a plain sum.
    """
    rng, (params, rows) = np.random.default_rng(random_key(seed)), as_float((params, rows))
    axes = len(bound.flattened.blank[0]) + (np.isnan(rows.x) & bound.filled).sum(1)
    waiting, room = np.ones(len(axes), bool), max(_ROW_NODES, _ALL_NODES // max(len(axes), 1))
    ruled = exact & (axes <= (MOST_AXES if draws is None else 0))

    def batches(chosen: np.ndarray, summed: bool, level: int = 0) -> Iterator[tuple]:
        """Rows of one shape at a time, so that each costs what its own holes call for."""
        places, stretch = np.flatnonzero(chosen), _STRETCH**level
        found, kinds = shapes(bound, rows.x[places], summed, stretch)
        for kind, shape in enumerate(found):
            integrand, same = Integrand.of(bound, shape, stretch), places[kinds == kind]
            points = (TILE << level) ** shape.continuous * shape.states if summed else TILE**2
            size = batch_size(points * (integrand.size + rows.x.shape[1]), len(same))
            for own in counted(np.split(same, range(size, len(same), size)), "batch"):
                yield own, Integrands.of(bound, integrand, params, take(rows, own))

    # No list shows what lies beyond its end, so counts get the annealer's look along their tails.
    infinite, columns = ~waiting, bound.columns
    counts = (np.isnan(rows.x) & bound.unpeeled & columns.discrete & ~columns.categories).any(1)
    for own, some in batches(ruled & counts, False):
        infinite[own] = _surveyed(rng, some, len(axes))[2]

    # Lists that grow change the integrand. Otherwise one search for modes serves several rules.
    levels = _LEVELS if axes.max(initial=0) == 1 and not counts.any() else 1
    for first in itertools.count(0, levels):
        nodes = bound.gaps(stretch=_STRETCH**first).count(rows.x) * float(TILE << first) ** axes
        if not (chosen := waiting & (ruled & (nodes <= room) | (nodes == 1))).any():
            break
        for own, some in batches(chosen, True, first + levels - 1):
            some, modes, escaped = _surveyed(rng, some, len(axes))
            infinite[own] |= escaped
            for level in range(first, first + levels):
                found = Placement(own, some, modes, TILE << level).at(params, infinite[own])
                if (done := found.errors < min(tolerance, RULE_ERROR)).any():
                    waiting[own[done]] = False
                    yield take(found, done)
                if not (left := ~done & (nodes[own] * 2 ** (level + 1 - first) <= room)).any():
                    break
                own, some, modes = take((own, some, modes), left)

    wanted = np.zeros(len(axes)) if draws is None else draws
    gaussian = exact and annealed and waiting.any() and bound.is_gaussian_at(rows.c)
    for own, some in batches(waiting & gaussian, False):
        least = max(_SURPLUS * wanted[own].max(), 1 / tolerance**2, _ALL_POINTS / len(axes))
        for count in (1 << int(least).bit_length()) * _MORE_POINTS:
            if len(own) and count * len(own) * some.integrand.size <= _POINT_NUMBERS:
                found = _in_orthant(rng, own, some, int(count), int(wanted[own].max()))
                if (done := found.errors < tolerance).any():
                    waiting[own[done]] = False
                    yield _judged(take(found, done), infinite[own[done]])
                own, some = take((own, some), ~done)

    total = waiting.sum()
    for own, some in batches(waiting & annealed, False):
        some, modes, escaped = _surveyed(rng, some, total)
        base = covering(some, modes)
        for part, cloud in anneal(rng, some, base, total, tolerance, wanted[own], escaped):
            errors = np.sqrt(cloud.variance / cloud.points.shape[1])
            found = Integral(own[part], some[part], cloud.points, cloud.log_weights, errors, part)
            yield _judged(found, escaped[part])


@np.errstate(all="ignore")
def _in_orthant(
    rng: np.random.Generator, places: np.ndarray, rows: Integrands, count: int, draws: int
) -> Integral:
    """Any `draws` are picked from points that are worth twice as many, so few are taken twice."""
    points, log_weights, variance = weighted_points(rng, rows, count)
    if draws:
        chosen = resample(rng, log_weights, draws)
        points = np.take_along_axis(points, chosen[..., None], 1)
        log_weights = logsumexp(log_weights, 1, 1 / draws, True) + 0 * chosen
        variance[count < 2 * draws * (1 + variance)] = np.inf
    return Integral(places, rows, points, log_weights, np.sqrt(variance / count), places)


@np.errstate(all="ignore")
def _surveyed(
    rng: np.random.Generator, rows: Integrands, total: int
) -> tuple[Integrands, Mixture, np.ndarray]:
    """The rows with their charts, their modes, and which integrals are infinite.

    Only an integral over cells, or that of an empty row, is suspected of that, and only if the
    model is not known to be normalised.
    """
    rows, modes = find_modes(rng, sheared(rows), total)
    holes, empty = np.isnan(rows.chart.x), rows.bound.is_empty(Row(*rows.chart[:2]))
    suspects = (empty | (holes & rows.bound.unpeeled).any(1)) & (modes.size > 0)
    suspects &= not rows.bound.known.normalised
    return rows, modes, suspects & (suspects.any() and is_infinite(rng, rows, modes))
