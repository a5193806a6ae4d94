"""Searches that take most of their steps cheaply, and leave the last ones to the trust region."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sm_latent.estimating import Request, Stats
from sm_latent.solvers.base import Search, Solver, Status
from sm_latent.solvers.trust_region import TrustRegion

_ROWS_PER_ENTRY = 100  # The trust region adds rows by itself, so its start needs no more.
_LEASH = 4.0  # A constrained entry that moves further shows that the rough loss is running off.
_LEADING, _TUNING, _MEASURING, _FINAL = range(4)


class _Memory(NamedTuple):
    first: Search
    final: Search
    stage: int = _LEADING
    loss: float = np.nan  # At the start.


@dataclass(frozen=True)
class Relay(Solver):
    """`leader` searches until it makes a claim. If that fails, the trust region goes on."""

    leader: Solver

    @cached_property
    def first(self) -> Solver:
        return replace(self.leader, task=self.task)

    @cached_property
    def final(self) -> Solver:
        return TrustRegion(self.task)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.first.name}, then {self.final.name}"

    @property
    def max_steps(self) -> int:  # type: ignore[override]
        return self.first.max_steps + self.final.max_steps

    def init(self, theta: np.ndarray) -> Search:
        memory = _Memory(self.first.init(theta), self.final.init(theta))
        return memory.first._replace(memory=memory)

    def step(self, search: Search, stats: Stats) -> Search:
        search, memory = search._replace(steps=search.steps + 1), search.memory
        if memory.stage == _FINAL:
            return _following(search, self.final.step(memory.final, stats))
        return self._lead(search, stats)

    def resume(self, search: Search, stats: Stats) -> Search:
        if search.memory.stage == _FINAL:
            return _following(search, self.final.resume(search.memory.final, stats))
        return self._hand_over(search, stats)

    def _lead(self, search: Search, stats: Stats) -> Search:
        first = self.first.step(search.memory.first, stats)
        return first._replace(memory=search.memory._replace(first=first), steps=search.steps)

    def _hand_over(self, search: Search, stats: Stats) -> Search:
        """The trust region's first step, from `stats` on all rows."""
        final = self.final.init(search.theta)._replace(request=search.request)
        return _following(search, self.final.step(final, stats))


@dataclass(frozen=True)
class Guided(Relay):
    """L-BFGS finds the minimum of a rough loss. If that misleads, the trust region starts anew."""

    allowed_steps: int | None = None  # The descent leaves three quarters of them.

    name = TrustRegion.name

    @cached_property
    def first(self) -> Solver:
        rows = _ROWS_PER_ENTRY * len(self.task.floor)
        rows = rows if 2 * rows <= self.task.rows else self.task.rows
        return replace(self.leader, task=replace(self.task, rows=rows))

    def _lead(self, search: Search, stats: Stats) -> Search:
        memory, task, start = search.memory, self.task, search.memory.final.theta
        loss = stats.loss + task.penalty.absolute(search.request.theta)
        anew = _following(search, memory.final._replace(accepted=False))
        if memory.stage == _LEADING:
            first = memory if memory.first.steps else memory._replace(loss=loss)
            search = super()._lead(search._replace(memory=first), stats)
            ran_off = (np.abs(search.theta - start)[task.bounded] > _LEASH).any()
            if ran_off or search.status == Status.NOT_FINITE:
                return anew
            if search.status == Status.RUNNING and 4 * search.steps < (
                self.allowed_steps or np.inf
            ):
                return search
            # The chains of one batch find the settings with which all others start.
            return _measuring(search, _TUNING, min(task.batch, task.rows))
        if not stats.finite:
            return anew
        if memory.stage == _TUNING:  # It is no step, so its batch's loss stays out of the history.
            return _measuring(
                search._replace(steps=search.steps - 1), _MEASURING, self.first.task.rows
            )
        # The rough minimum is kept unless its true loss is clearly above the start's.
        risen = loss > memory.loss + np.sqrt(stats.loss_variance / stats.rows)
        return anew if risen else self._hand_over(search, stats)


def _measuring(search: Search, stage: int, rows: int) -> Search:
    request, memory = Request(search.theta, rows, 2, True), search.memory._replace(stage=stage)
    return search._replace(request=request, memory=memory, status=Status.RUNNING, accepted=True)


def _following(search: Search, final: Search) -> Search:
    """The trust region's search, with the whole one's memory and count of steps."""
    memory = search.memory._replace(final=final, stage=_FINAL)
    return final._replace(memory=memory, steps=search.steps)
