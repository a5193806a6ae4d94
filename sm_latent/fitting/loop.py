"""The loop around the step: its checks, its history, and the reasons to stop it early."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from sm_latent._numbers import random_key, resolution
from sm_latent.estimating import Carried, Info, Method, Request, Stats, Sweep
from sm_latent.estimating.normaliser import Pool
from sm_latent.fitting.state import FitState, step
from sm_latent.posterior.agreement import R_HAT
from sm_latent.solvers import MANY, Solver, Status, TrustRegion
from sm_latent.solvers.base import claim
from sm_latent.solvers.check import Measure, Outcome, Verdict, check, even
from sm_latent.solvers.plateaus import dead_entries, way_off, weighs_modes

HISTORY_COLUMNS = ["objective", "held_out", "acceptance", "divergences", "r_hat"]
_HELD_OUT_ROWS = 4096  # The history's held-out objective is taken on this many at most.
_OVERFITTED = 0.1  # The share by which it must rise, in three measurements, to end a large fit.
_MIXED_BY = 128  # Visits to a row, after which chains that still disagree are stuck.
_NAMED = 0.1  # An entry is named as part of a plateau if it has this share of the way off it.
# The outcomes of a check after which no solver can go on.
_ENDINGS = {
    Outcome.PLATEAU: Status.STALLED,
    Outcome.UNBOUNDED: Status.STALLED,
    Outcome.SPIKE: Status.COLLAPSED,
}


class Stage(NamedTuple):
    """The `number` of an objective in a plan, the `attempt` at starting it, and its integrals."""

    number: int
    attempt: int
    method: Method


class Progress(NamedTuple):
    """A fit's state, with what the loop has noted on the way. A checkpoint is this tree."""

    stage: Stage  # It comes first, as it decides the structure of the rest.
    state: FitState
    verdict: Verdict  # Of the last check.
    history: np.ndarray  # Of this stage,
    earlier: np.ndarray  # and of those before it, with one more column for their numbers.
    origins: np.ndarray  # The θ at which any leading stage ended, and the starts to try after it.
    held_out: Carried | None
    best: np.ndarray  # The θ with the lowest held-out objective.
    revived: bool = False  # Whether θ has been moved off a plateau or a ridge, which is done once.

    @property
    def steps(self) -> int:
        return len(self.earlier) + len(self.history)

    @property
    def whole_history(self) -> np.ndarray:
        own = np.pad(self.history, [(0, 0), (0, 1)], constant_values=self.stage.number)
        return np.vstack([self.earlier, own])

    @property
    def status(self) -> Status:
        return Status(self.state.search.status)

    def with_search(self, **changes: object) -> "Progress":
        return self._replace(
            state=self.state._replace(search=self.state.search._replace(**changes))
        )


@dataclass(frozen=True)
class Run:
    """All that stays the same in a fit."""

    sweep: Sweep
    solver: Solver
    max_steps: int
    held_out: Sweep | None = None
    checked: bool = True  # Trial runs end at the solver's own claim.
    title: str = ""

    def start(self, theta: np.ndarray, key: np.ndarray, stage: Stage) -> Progress:
        state = FitState(self.solver.init(theta), self.sweep.new_state(), key)
        verdict = Verdict(Outcome.UNCHECKED, np.nan, *np.zeros((2, len(theta)), bool))
        lines, beside = (
            np.zeros((0, len(HISTORY_COLUMNS) + 1)),
            self.held_out and self.held_out.new_state(),
        )
        return Progress(
            stage, state, verdict, lines[:, 1:], lines, np.stack([theta] * 2), beside, theta
        )

    def ended(self, progress: Progress) -> bool:
        return progress.status != Status.RUNNING or len(progress.history) >= self.max_steps

    def finish(
        self,
        progress: Progress,
        show: bool,
        after_step: Callable[[Progress], None] = lambda _: None,
    ) -> tuple[Progress, bool]:
        """Go on until the search ends, or until Ctrl-C, and say whether it was that."""
        bar = tqdm(
            desc="Likelihood" if self.sweep.general.likelihood else self.solver.name,
            initial=progress.steps,
            unit=" steps",
            disable=not show,
        )
        # The matrices are small, and BLAS threads waiting for work would starve the compiled code.
        with threadpool_limits(1, "blas"), bar:
            try:
                while not self.ended(progress):
                    before, progress = len(progress.history), self._advance(progress)
                    if len(progress.history) > before:
                        bar.set_postfix_str(
                            f"objective {progress.history[-1, 0]:.5g}", refresh=False
                        )
                        bar.update()
                        after_step(progress)
            except KeyboardInterrupt:
                return progress, True
        return progress, False

    def confirm(self, progress: Progress) -> Progress:
        """The end of a search in single precision, once it has been checked in this run's own."""
        (search, _, key), before = progress.state, progress.verdict
        if progress.status not in (Status.CONVERGED, Status.STALLED):
            return progress
        search = claim(search, self.sweep.count, even(search.request.visits))
        verdict = check(self.solver.task, self._afresh(self.sweep.new_state(), key), search)[0]
        if not verdict.passed:
            verdict = verdict._replace(outcome=Outcome.ROUNDED)
            return progress.with_search(status=Status.STALLED)._replace(verdict=verdict)
        if before.passed or before.outcome == Outcome.PLATEAU:
            return progress
        return progress.with_search(status=Status.CONVERGED)._replace(verdict=verdict)

    def sharpness(self, progress: Progress) -> float:
        return self.solver.task.sharpness(progress.history[-1, 0]) if len(progress.history) else 0.0

    def _advance(self, progress: Progress) -> Progress:
        state, info = step(self.solver.step, self._measure, progress.state)
        visits, progress = progress.state.search.request.visits, progress._replace(state=state)
        if visits >= _MIXED_BY and info.r_hat > R_HAT:  # More visits would not mend stuck chains.
            progress = progress.with_search(status=Status.NOISY)
        if not state.search.accepted and len(progress.history):
            info = info._replace(objective=progress.history[-1, 0])
        while self.checked and progress.status == Status.ARRIVED:
            progress = self._check(progress)
        if state.search.steps == len(progress.history):
            return progress
        line = [info.objective, np.nan, *info[1:]]
        progress = progress._replace(history=np.vstack([progress.history, line]))
        # Past this, the widths of the density are lost in the rounding of the data.
        if self.sharpness(progress) > resolution() ** -2:
            return progress.with_search(status=Status.COLLAPSED)
        return self._watch(progress, rough=not visits)

    def _measure(
        self, request: Request, carried: Carried, key: np.ndarray
    ) -> tuple[Stats, Callable[[], Carried], Info]:
        stats, commit, info = self.sweep.measure(request, carried, key)
        if stats.finite:
            stats = self.solver.task.penalty.add_to(stats, request.theta, self.sweep.dense)
        return stats, commit, info

    def _afresh(self, carried: Carried, key: np.ndarray) -> Measure:
        """Measurements on new draws. Those of one check share them, so that they can be paired."""
        carried = carried._replace(pool=Pool.empty())
        return lambda request: self._measure(request, carried, random_key(*key, request.visits))[0]

    def _check(self, progress: Progress) -> Progress:
        """Put a solver's claim to the test. If it fails, the solver goes on from what was seen."""
        search, carried, key = progress.state
        measure, elsewhere = self._afresh(carried, key), None
        verdict, local = check(self.solver.task, measure, search)
        search, status = search._replace(request=local.request), Status.CONVERGED
        if verdict.outcome == Outcome.MINIMUM:
            dead = dead_entries(local)
            # The weights of modes that no row lies between are unseen, not stuck.
            unseen = dead & weighs_modes(self.sweep.bound, search.theta) if dead.any() else dead
            elsewhere = way_off(local, measure, local.free & ~unseen)
            verdict = verdict._replace(dead=unseen)
        if elsewhere is not None:
            moved = np.abs(elsewhere - search.theta)
            verdict = verdict._replace(outcome=Outcome.PLATEAU, dead=moved > _NAMED * moved.max())
        if not verdict.passed:
            status = _ENDINGS.get(Outcome(verdict.outcome), Status.RUNNING)
        search = (
            search._replace(status=status) if status else self.solver.resume(search, local.stats)
        )
        if (
            elsewhere is not None
            and isinstance(self.solver.final, TrustRegion)
            and not progress.revived
        ):
            search = self.solver.init(elsewhere)._replace(steps=search.steps)
            progress = progress._replace(revived=True)
        state = FitState(search, carried._replace(pool=Pool.empty()), random_key(*key))
        return progress._replace(state=state, verdict=verdict)

    def _watch(self, progress: Progress, rough: bool) -> Progress:
        """Note the held-out objective, and end a large fit that has begun to overfit."""
        (search, _, key), history, steps = progress.state, progress.history, len(progress.history)
        due = steps % 2 ** max(steps.bit_length() - 3, 0) == 0  # Four times as the steps double.
        if self.held_out is None or not (due or self.ended(progress)):
            return progress
        # By the solver's own kind of measurement, which is compiled already.
        visits = int(not rough or self.ended(progress))
        request = Request(search.theta, _HELD_OUT_ROWS, visits, search.request.by_row and not rough)
        assert progress.held_out
        stats, commit, _ = self.held_out.measure(request, progress.held_out, random_key(*key, 1))
        history[-1, 1] = stats.loss
        progress = progress._replace(held_out=commit())
        # A rough loss compares only with other rough ones, whose steps have no acceptance rate.
        drawn = np.isfinite(history[:, HISTORY_COLUMNS.index("acceptance")])
        measured = history[np.isfinite(history[:, 1]) & (drawn == drawn[-1]), 1]
        if not len(measured) or stats.loss == measured.min():
            return progress._replace(best=search.theta)
        rise = measured[-3:].min() - measured.min()
        # The first steps may rise and fall before the model fits at all.
        if (
            len(search.theta) > MANY
            and measured.argmin() > 8
            and rise > _OVERFITTED * abs(measured.min())
        ):
            return progress.with_search(theta=progress.best, status=Status.OVERFITTED)
        return progress
