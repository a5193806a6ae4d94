"""`integrate`: weighted points for what each row lacks, by the first method that applies.

What the model has peeled is gone before this begins. Few states are summed, one or two continuous
unknowns take the trapezoid rule, and all else is annealed, as is a row whose rule's error stays
too large.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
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
from sm_latent.integrals.integrand import (
    TILE,
    Integrand,
    Integrands,
    Nodes,
    batch_size,
    shapes,
    take,
)
from sm_latent.integrals.modes import Modes, find_modes
from sm_latent.integrals.rule import MOST_AXES, apply_rule
from sm_latent.integrals.tails import is_infinite
from sm_latent.model import Params

ERROR = 0.05  # In nats: what annealing aims at by default. The weights are then worth 400 draws.
RULE_ERROR = 2e-3  # The largest bound on a rule's error at which it is used.
# A row may have this many states and nodes, which is about what annealing it costs. A few rows may
# share the second number.
_ROW_NODES, _ALL_NODES = 1 << 14, 1 << 19
_DEGENERATE = 0.25  # The error at which a row's weights are worth about 15 draws.
_HIDDEN = 0.003  # The share of mass within rounding of a boundary that an error would conceal.
_FAR_END, _UNSEEN = 0.75, 1e-6  # The last part of a count's list, and the most mass in it.
_STRETCH = 4  # The factor by which a list that is too short grows.
_PARTICLES = 2048  # About the most that a row has, by which a batch is sized.


class Status(IntEnum):
    SOUND = 0
    IN_DOUBT = 1
    INFINITE = 2  # Or it has no mass.


class Integral(NamedTuple):
    """For the rows at `places`: points whose weights add up to the integral, its error in nats,
    and its status. The points are `drawn` if they have equal weights."""

    places: np.ndarray
    rows: Integrands
    points: np.ndarray
    log_weights: np.ndarray
    errors: np.ndarray
    status: np.ndarray
    drawn: bool = False

    @property
    def log_mass(self) -> np.ndarray:
        return logsumexp(self.log_weights, 1)

    def __getitem__(self, own: np.ndarray) -> "Integral":  # type: ignore[override]
        places, rows, *arrays, drawn = self
        return Integral(places[own], rows[own], *take(arrays, own), drawn)

    def nodes(self) -> Nodes:
        """The points with their volumes, which serve at nearby parameters and rows too."""
        weights = softmax(self.log_weights, 1)
        best = self.points[np.arange(len(weights)), weights.argmax(1), None]
        points = np.where(weights[..., None] > np.finfo(float).eps, self.points, best)
        volumes = self.log_weights - self.rows.values(points)
        return Nodes(
            self.rows.chart, points, np.where(weights > np.finfo(float).eps, volumes, -np.inf)
        )

    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With a point for each state of the sum: the shares, the completed rows, the latents."""
        terms, x, u = self.rows.cells(self.points)
        shares = softmax(self.log_weights, 1)[..., None] * softmax(
            np.nan_to_num(terms, nan=-np.inf), 2
        )
        flat = len(x), terms[0].size
        return np.nan_to_num(shares).reshape(flat), x.reshape(*flat, -1), u.repeat(x.shape[2], 1)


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
    job = _Job(bound, as_float(params), as_float(rows), np.random.default_rng(random_key(seed)))
    axes = len(bound.flattened.blank[0]) + (np.isnan(rows.x) & bound.filled).sum(1)
    room = max(_ROW_NODES, _ALL_NODES // max(len(axes), 1))
    places, left, stretch = np.arange(len(axes)), [], 1
    while len(places):
        states = bound.gaps(stretch=stretch).count(rows.x[places])
        ruled = exact & (axes[places] <= MOST_AXES * (draws is None))
        ruled &= states * TILE ** axes[places].clip(max=MOST_AXES) <= room
        ruled |= (states == 1) & (axes[places] == 0)
        left.append(places[~ruled])
        short = [places[:0]]
        for own, some in job.batches(places[ruled], True, stretch):
            unresolved, too_short = yield from job.by_rule(
                own, some, min(tolerance, RULE_ERROR), room
            )
            left, short = [*left, unresolved], [*short, too_short]
        places, stretch = np.concatenate(short), _STRETCH * stretch
    places, wanted = (
        np.concatenate([places, *left]),
        np.zeros(len(axes)) if draws is None else draws,
    )
    for own, some in job.batches(places[: annealed * len(places)], False, 1):
        yield from job.by_annealing(own, some, len(places), tolerance, wanted[own])


@dataclass(frozen=True)
class _Job:
    bound: BoundModel
    params: Params
    rows: Row
    rng: np.random.Generator

    def batches(
        self, places: np.ndarray, summed: bool, stretch: int
    ) -> Iterator[tuple[np.ndarray, Integrands]]:
        """Rows of one shape at a time, so that each costs what its own holes call for."""
        found, kinds = shapes(self.bound, self.rows.x[places], summed, stretch)
        for kind, shape in enumerate(found):
            integrand, same = Integrand.of(self.bound, shape, stretch), places[kinds == kind]
            each = integrand.size * (_PARTICLES + TILE * integrand.size)
            size = batch_size(each + shape.states * self.rows.x.shape[1], len(same))
            for own in counted(np.split(same, range(size, len(same), size)), "batch"):
                yield own, Integrands.of(self.bound, integrand, self.params, take(self.rows, own))

    def by_rule(
        self, places: np.ndarray, rows: Integrands, tolerance: float, room: int
    ) -> Generator[Integral, None, tuple[np.ndarray, np.ndarray]]:
        """Returns the rows that the rule does not resolve, and those whose lists are too short."""
        with np.errstate(all="ignore"):
            modes, infinite = self._surveyed(rows, len(self.rows.x))
            if (np.isnan(rows.chart.x) & self._counts).any():  # No list shows what lies beyond it.
                for own, some in self.batches(places, False, 1):
                    infinite[np.isin(places, own)] |= self._surveyed(some, len(places))[1]
        shape, short = rows.integrand.shape, [places[:0]]
        waiting, count = np.flatnonzero(~modes.crowded), TILE
        while len(waiting) and (nodes := count**shape.continuous * shape.states) <= room:
            unresolved, size = (
                [],
                batch_size(nodes * modes.mixture.means[0].size ** 2 + nodes, len(waiting)),
            )
            for own in np.split(waiting, range(size, len(waiting), size)):
                with np.errstate(all="ignore"):
                    found = self._ruled(places[own], modes, own, count, infinite[own])
                    done = ~(found.errors >= tolerance) | infinite[own]
                    found, complete = self._judged(found[done]) if done.any() else (found, done)
                if complete.any():
                    yield found[complete]
                unresolved.append(own[~done])
                short.append(found.places[~complete & done.any()])
            waiting, count = np.concatenate(unresolved), 2 * count
        return np.append(places[waiting], places[modes.crowded]), np.concatenate(short)

    def by_annealing(
        self, places: np.ndarray, rows: Integrands, total: int, tolerance: float, draws: np.ndarray
    ) -> Iterator[Integral]:
        with np.errstate(all="ignore"):
            modes, infinite = self._surveyed(rows, total)
            base, own = modes.base(), np.flatnonzero(~infinite)
            nothing = np.full((len(places), 1), np.nan)
            status = np.full(len(places), Status.INFINITE)
            found = [
                Integral(places, modes.rows, base.means[:, :1], nothing, nothing[:, 0], status)[
                    infinite
                ]
            ]
            settings = modes.rows[own], take(base, own), total, tolerance, draws[own]
            for some, cloud in anneal(self.rng, *settings) if len(own) else ():
                errors, some = np.sqrt(cloud.variance / cloud.points.shape[1]), own[some]
                status = np.where(errors < _DEGENERATE, Status.SOUND, Status.IN_DOUBT)
                whole = Integral(
                    places[some], modes.rows[some], *cloud[:2], errors, status, draws.any()
                )
                found.append(self._judged(whole)[0])
        return (one for one in found if len(one.places))

    @property
    def _counts(self) -> np.ndarray:
        return self.bound.unpeeled & self.bound.columns.discrete & ~self.bound.columns.categories

    def _surveyed(self, rows: Integrands, total: int) -> tuple[Modes, np.ndarray]:
        """The modes, and which integrals are infinite. Only one over cells is suspected of that."""
        modes, holes = find_modes(self.rng, sheared(rows), total), np.isnan(rows.chart.x)
        suspects = holes.all(1) | (holes & self.bound.unpeeled).any(1)
        if not (suspects.any() and rows.integrand.size):
            return modes, suspects & False
        first = modes._replace(mixture=modes.mixture.padded(1), crowded=suspects & False).base()
        return modes, suspects & is_infinite(self.rng, modes.rows, first)

    def _ruled(
        self, places: np.ndarray, modes: Modes, own: np.ndarray, count: int, infinite: np.ndarray
    ) -> Integral:
        rows, mixture = modes.rows[own], take(modes.mixture, own)
        if mixture.size:
            used = max(np.isfinite(mixture.log_weights).sum(1).max(), 1)
            nodes, log_weights, errors = apply_rule(rows, mixture.padded(used), count)
            points = nodes.points
        else:
            points, errors = mixture.means, np.zeros(len(own))
            log_weights = rows.values(points)
        log_weights = np.where(infinite[:, None], np.nan, log_weights)
        return Integral(places, rows, points, log_weights, errors, infinite * Status.INFINITE)

    def _judged(self, found: Integral) -> tuple[Integral, np.ndarray]:
        """With the status that its points show, and which rows' lists of counts are long enough."""
        columns, integrand = self.bound.columns, found.rows.integrand
        holes, mass = np.isnan(found.rows.chart.x), found.log_mass
        open_lists = (integrand.shape.states > 1) & self._counts
        open_lists &= integrand.gaps.lower + integrand.gaps.lengths <= columns.support.upper
        bounded, (hidden, unseen) = (
            self.bound.filled & columns.support.bounded,
            np.zeros((2, len(mass))),
        )
        if (holes & (open_lists | bounded)).any():
            shares, x, _ = found.cells()
            far = x >= integrand.gaps.lower + _FAR_END * integrand.gaps.lengths
            hidden, unseen = (
                ((shares[:, None] @ marked)[:, 0] * holes).max(1)
                for marked in (columns.unresolved(columns.natural(x)) & bounded, far & open_lists)
            )
        lost = (hidden > 0.5) | (~np.isfinite(mass) & (holes.any(1) | bool(integrand.size)))
        status = np.select(
            [lost, hidden > _HIDDEN], [Status.INFINITE, Status.IN_DOUBT], found.status
        )
        # A list that has no mass at all may end before the mass begins.
        short = (unseen > _UNSEEN) | np.isneginf(mass) & (holes & open_lists).any(1)
        return found._replace(status=status), ~short
