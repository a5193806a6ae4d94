"""A search that takes most of its steps on a rough loss, and a few careful ones at the end.

L-BFGS first finds the rough loss's minimum. With few parameters, the trust region goes on from
there. With many, each careful gradient tilts the rough loss so that the two gradients agree, and
L-BFGS finds the new minimum (Nash 2000). Where that stops moving, the true gradient is zero.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status
from sm_latent.solvers.check import AIM, even, visits_to_check
from sm_latent.solvers.distance import measure_distance
from sm_latent.solvers.second_order import LimitedMemory, claim
from sm_latent.solvers.trust_region import TrustRegion

_ROUGH_STEPS = 200  # The most in one descent. They cost about as much as one careful measurement.
_DESCENTS = 8
_ROUGH_AIM = AIM / 4  # Standard errors from the rough minimum.
_GAIN = 4  # The least factor by which a tilt should cut the squared distance that is left.


class _Stage(IntEnum):
    ROUGH = 0
    TILTING = 1  # A careful measurement is due.
    CAREFUL = 2


class _Memory(NamedTuple):
    rough: Search
    careful: Search
    start: np.ndarray
    tilt: np.ndarray
    stage: int = _Stage.ROUGH
    first_loss: float = np.nan
    descents: int = 0
    left: float = np.inf  # The squared distance from the minimum, at the last tilt.
    visits: int = 2  # For the next careful measurement.
    last: bool = False  # Whether this descent ends with a claim.


@dataclass(frozen=True)
class Guided(Solver):
    """`careful` is the search that would serve with no rough loss. It takes over if that misleads."""

    careful: Solver

    @cached_property
    def final(self) -> Solver:
        return replace(self.careful, task=self.task)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.final.name if self._dense else "guided L-BFGS"

    @property
    def max_steps(self) -> int:  # type: ignore[override]
        return self.final.max_steps + _ROUGH_STEPS * (1 if self._dense else _DESCENTS)

    def init(self, theta: np.ndarray) -> Search:
        memory = _Memory(self._rough.init(theta), self.final.init(theta), theta, 0 * theta)
        return _asking(Search(theta, Request(theta, 0), memory))

    def step(self, search: Search, stats: Stats) -> Search:
        search = search._replace(steps=search.steps + 1, accepted=True)
        if search.memory.stage == _Stage.CAREFUL:
            return _following(search, self.final.step(search.memory.careful, stats))
        if search.memory.stage == _Stage.ROUGH:
            return self._descend(search, stats)
        return self._judge(search, stats)

    def resume(self, search: Search, stats: Stats) -> Search:
        if search.memory.stage == _Stage.CAREFUL:
            return _following(search, self.final.resume(search.memory.careful, stats))
        return self._retilt(search._replace(status=Status.RUNNING), stats)

    @property
    def _dense(self) -> bool:
        return isinstance(self.careful, TrustRegion)

    @cached_property
    def _rough(self) -> LimitedMemory:
        return LimitedMemory(replace(self.task, exact=True), _ROUGH_AIM)

    def _descend(self, search: Search, stats: Stats) -> Search:
        memory, theta = search.memory, search.request.theta
        if search.steps == 1:
            memory = memory._replace(first_loss=stats.loss + self.task.penalty.absolute(theta))
        loss = stats.loss + memory.tilt @ (theta - memory.start)
        tilted = stats._replace(loss=loss, gradient=stats.gradient + memory.tilt)
        rough = self._rough.step(memory.rough, tilted)
        search = search._replace(theta=rough.theta, memory=memory._replace(rough=rough))
        if rough.status == Status.NOT_FINITE:
            return self._hand_over(search, rough.theta)
        if rough.status == Status.RUNNING and rough.steps < _ROUGH_STEPS:
            return _asking(search._replace(accepted=np.array_equal(rough.theta, theta)))
        return search._replace(
            request=claim(rough.theta, self.task.rows, memory.visits),
            memory=search.memory._replace(stage=_Stage.TILTING),
            status=Status.SETTLED if memory.last else Status.RUNNING,
        )

    def _judge(self, search: Search, stats: Stats) -> Search:
        """The rough minimum is kept only if its true loss is below that of the start."""
        memory, theta = search.memory, search.theta
        loss = stats.loss + self.task.penalty.absolute(theta)
        if not (stats.finite and (memory.descents or loss < memory.first_loss)):
            return self._hand_over(search._replace(accepted=False), memory.start)
        if self._dense:
            careful = self.final.init(theta)._replace(request=search.request)
            return _following(search, self.final.step(careful, stats))
        return self._retilt(search, stats)

    def _retilt(self, search: Search, stats: Stats) -> Search:
        memory, theta, task = search.memory, search.theta, self.task
        if not stats.finite or memory.descents + 1 == _DESCENTS:
            return self._hand_over(search, theta)
        gradient = task.gradient(theta, stats)
        distance = measure_distance(stats, gradient, ~task.held(theta, gradient), exact=False)
        noise, allowed = distance.noise.sum(), distance.size * AIM**2
        # The next minimum errs by this measurement's noise, and by a share of the step to it.
        near = distance.excess < _GAIN * (noise + allowed)
        if not (near or distance.excess < memory.left / _GAIN):
            return self._hand_over(search, theta)
        last = near and noise < allowed
        visits = visits_to_check(distance, 1.2 * stats.visits) if last else stats.visits
        if not last and distance.excess < _GAIN**3 * (noise + allowed):
            visits = 1.2 * stats.visits * noise / allowed
        seen = memory.rough.memory
        memory = memory._replace(
            rough=self._rough.init(theta)._replace(memory=seen._replace(losses=seen.losses[:0])),
            tilt=memory.tilt + stats.gradient - seen.seen.gradient,
            stage=_Stage.ROUGH,
            descents=memory.descents + 1,
            left=distance.excess,
            visits=even(visits),
            last=last,
        )
        return _asking(search._replace(memory=memory, averaged=stats.rows * stats.visits))

    def _hand_over(self, search: Search, theta: np.ndarray) -> Search:
        return _following(search, self.final.init(theta)._replace(accepted=search.accepted))


def _asking(search: Search) -> Search:
    """The search with its rough one's request, for which no row is visited."""
    return search._replace(request=search.memory.rough.request._replace(visits=0))


def _following(search: Search, careful: Search) -> Search:
    """The careful search, with the whole one's memory and count of steps."""
    memory = search.memory._replace(careful=careful, stage=_Stage.CAREFUL)
    return careful._replace(memory=memory, steps=search.steps)
