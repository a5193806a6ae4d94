"""A search that takes most of its steps on a rough loss, and a few careful ones at the end.

L-BFGS first finds the rough loss's minimum. With few parameters, the trust region goes on from
there. With many, each careful gradient tilts the rough loss so that the two gradients agree, and
L-BFGS finds the new minimum nearby (Nash 2000). Where that stops moving, the true gradient is zero.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status
from sm_latent.solvers.check import AIM, MOST_VISITS, even
from sm_latent.solvers.distance import measure_distance
from sm_latent.solvers.second_order import LimitedMemory, claim
from sm_latent.solvers.trust_region import TrustRegion

_FIRST_STEPS = 1000  # The most in the first descent, which may start far away,
_ROUGH_STEPS = 100  # and in each later one. So many cost about as much as a careful measurement.
_DESCENTS = 20
_ROWS_PER_ENTRY = 100  # The trust region adds rows by itself, so its start needs no more.
_LEASH = 4.0  # A constrained entry that moves further shows that the rough loss is running off.
# A tilt is noisy, and would carry θ far along flat directions. So θ is held to where the tilt was
# measured, by this share of each entry's own curvature.
_SPRING = 0.3


class _Stage(IntEnum):
    ROUGH = 0
    TUNING = 1  # The chains of one batch find the settings with which all others start.
    MEASURING = 2
    CAREFUL = 3


class _Memory(NamedTuple):
    rough: Search
    careful: Search
    anchor: np.ndarray  # Where this descent began,
    tilt: np.ndarray  # what it adds to the rough gradient there,
    spring: np.ndarray  # and what it adds to the curvature.
    stage: int = _Stage.ROUGH
    loss: float = np.nan  # The anchor's, which is rough at first.
    descents: int = 0  # That have been tilted.
    left: float = np.inf  # The anchor's squared distance from the minimum.


@dataclass(frozen=True)
class Guided(Solver):
    """`careful` is the search that serves with no rough loss, and takes over if that misleads."""

    careful: Solver
    columns: int
    allowed_steps: int | None = None  # The first descent leaves three quarters of them.

    @cached_property
    def final(self) -> Solver:
        return replace(self.careful, task=self.task)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.final.name if self._dense else "guided L-BFGS"

    @property
    def max_steps(self) -> int:  # type: ignore[override]
        return self.final.max_steps + _FIRST_STEPS + (not self._dense) * _ROUGH_STEPS * _DESCENTS

    def init(self, theta: np.ndarray) -> Search:
        searches = self._rough.init(theta), self.final.init(theta)
        return _asking(
            Search(theta, Request(theta, 0), _Memory(*searches, theta, *[0 * theta] * 2))
        )

    def step(self, search: Search, stats: Stats) -> Search:
        search, memory = search._replace(steps=search.steps + 1, accepted=True), search.memory
        if memory.stage == _Stage.CAREFUL:
            return _following(search, self.final.step(memory.careful, stats))
        if memory.stage == _Stage.ROUGH:
            return self._descend(search, stats)
        if not stats.finite:
            return self._go_back(search)
        if memory.stage == _Stage.TUNING:
            # It is no step, so its one batch's loss stays out of the history.
            search = search._replace(steps=search.steps - 1)
            return _measuring(search, _Stage.MEASURING, self._rough.task.rows)
        return self._judge(search, stats, may_claim=True)

    def resume(self, search: Search, stats: Stats) -> Search:
        if search.memory.stage == _Stage.CAREFUL:
            return _following(search, self.final.resume(search.memory.careful, stats))
        return self._judge(search._replace(status=Status.RUNNING), stats, may_claim=False)

    @property
    def _dense(self) -> bool:
        return isinstance(self.careful, TrustRegion)

    @cached_property
    def _rough(self) -> LimitedMemory:
        rows = _ROWS_PER_ENTRY * len(self.task.floor)
        rows = rows if self._dense and 2 * rows <= self.task.rows else self.task.rows
        return LimitedMemory(replace(self.task, exact=True, rows=rows), AIM / 2)

    def _descend(self, search: Search, stats: Stats) -> Search:
        memory, theta = search.memory, search.request.theta
        moved = theta - memory.anchor
        if not (memory.descents or memory.rough.steps):
            memory = memory._replace(loss=self._total(theta, stats))
        pull = memory.spring * moved
        stats = stats._replace(
            loss=stats.loss + (memory.tilt + pull / 2) @ moved,
            gradient=stats.gradient + memory.tilt + pull,
        )
        rough = self._rough.step(memory.rough, stats)
        search = search._replace(theta=rough.theta, memory=memory._replace(rough=rough))
        ran_off = (np.abs(rough.theta - memory.anchor)[self.task.bounded] > _LEASH).any()
        if ran_off or rough.status == Status.NOT_FINITE:
            return self._go_back(search)
        search = search._replace(accepted=np.array_equal(rough.theta, theta))
        first = min(_FIRST_STEPS, (self.allowed_steps or np.inf) / 4)
        limit = _ROUGH_STEPS if memory.descents else first
        if rough.status == Status.RUNNING and rough.steps < limit:
            return _asking(search)
        if not memory.descents:
            return _measuring(search, _Stage.TUNING, min(self.task.batch, self.task.rows))
        return self._claim(search)

    def _total(self, theta: np.ndarray, stats: Stats) -> float:
        return stats.loss + self.task.penalty.absolute(theta)

    def _judge(self, search: Search, stats: Stats, may_claim: bool) -> Search:
        """A rough minimum is kept unless its true loss is clearly above the anchor's."""
        theta, error = search.theta, np.sqrt(stats.loss_variance / stats.rows)
        if not (stats.finite and self._total(theta, stats) <= search.memory.loss + error):
            return self._go_back(search)
        if not self._dense:
            return self._weigh(search, stats, may_claim)
        careful = self.final.init(theta)._replace(request=search.request)
        return _following(search, self.final.step(careful, stats))

    def _weigh(self, search: Search, stats: Stats, may_claim: bool) -> Search:
        """After a careful measurement on all rows: a claim, more draws, or a new descent."""
        memory, theta, task = search.memory, search.theta, self.task
        if stats.loss >= 0 or memory.descents == _DESCENTS:
            return self._go_back(search)
        gradient = task.gradient(theta, stats)
        distance = measure_distance(stats, gradient, ~task.held(theta, gradient), exact=False)
        noise, allowed = distance.noise.sum(), distance.size * AIM**2
        search = search._replace(averaged=search.averaged or stats.rows * stats.visits)
        if may_claim and distance.excess < allowed:
            return self._claim(search)
        if distance.excess > memory.left + noise:
            return self._go_back(search)
        # The next minimum errs by this measurement's noise, which must be less than the gain.
        share = noise / max(distance.excess / 2, 2 * allowed)
        if share > 1 and stats.visits < MOST_VISITS:
            return _measuring(search, _Stage.MEASURING, task.rows, even(2 * share * stats.visits))
        memory = self._tilted(memory, theta, stats)._replace(left=distance.excess + noise)
        return _asking(search._replace(memory=memory, averaged=stats.rows * stats.visits))

    def _tilted(self, memory: _Memory, theta: np.ndarray, stats: Stats) -> _Memory:
        seen = memory.rough.memory.seen
        plain = seen.gradient - memory.tilt - memory.spring * (theta - memory.anchor)
        # For normal rows, a gradient's variance is its curvature times their precision, -2J/d.
        curvature = seen.variance * self.columns / (-2 * stats.loss)
        return memory._replace(
            rough=self._rough.init(theta),
            anchor=theta,
            loss=self._total(theta, stats),
            tilt=stats.gradient - plain,
            spring=_SPRING * curvature,
            stage=_Stage.ROUGH,
            descents=memory.descents + 1,
        )

    def _claim(self, search: Search) -> Search:
        return _measuring(search, _Stage.MEASURING, self.task.rows)._replace(status=Status.ARRIVED)

    def _go_back(self, search: Search) -> Search:
        return _following(search, self.final.init(search.memory.anchor)._replace(accepted=False))


def _asking(search: Search) -> Search:
    """The search with its rough one's request, for which no row is visited."""
    return search._replace(request=search.memory.rough.request._replace(visits=0))


def _measuring(search: Search, stage: _Stage, rows: int, visits: int = 2) -> Search:
    request = claim(search.theta, rows, visits)
    return search._replace(request=request, memory=search.memory._replace(stage=stage))


def _following(search: Search, careful: Search) -> Search:
    """The careful search, with the whole one's memory and count of steps."""
    memory = search.memory._replace(careful=careful, stage=_Stage.CAREFUL)
    return careful._replace(memory=memory, steps=search.steps)
